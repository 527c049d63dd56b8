"""Checks for code that uses segred."""

from segred.testing._grads import check_grads

__all__ = ["check_grads"]
