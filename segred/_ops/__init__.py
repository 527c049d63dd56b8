"""The operations, by family. Each has its public functions, its primitives and their gradient rules together."""
