"""Checks for code that uses segred, and for any other that should repeat its results."""

from segred.testing._fingerprint import fingerprint
from segred.testing._grads import check_grads
from segred.testing._repeats import check_deterministic

__all__ = ["check_deterministic", "check_grads", "fingerprint"]
