"""The public functions and classes. Each checks its arguments' shapes and types, and builds a call of a primitive."""
