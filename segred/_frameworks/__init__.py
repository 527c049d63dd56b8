"""Adapters for array libraries. Each is imported only once the user has handed over one of that library's arrays."""
