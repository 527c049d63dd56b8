"""Adapters for array libraries. Each is loaded by name, once the user has handed over one of that library's arrays."""
