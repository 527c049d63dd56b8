"""Checks for code that uses segred."""

from segred._check_grads import check_grads

__all__ = ["check_grads"]
