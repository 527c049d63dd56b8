"""Sparse matrices, and their products with dense ones."""
