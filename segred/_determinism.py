"""Decides whether a call must be deterministic."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

_mode: ContextVar[bool | None] = ContextVar("segred.deterministic_mode", default=None)
_WORDS = {"1": True, "true": True, "0": False, "false": False, "": None}


@contextlib.contextmanager
def deterministic_mode(flag: bool) -> Iterator[None]:
    """Set the default of `deterministic` within a ``with`` block, for this thread or asyncio task.

    The innermost block wins over the environment variables, and an argument wins over the block.

    >>> with segred.deterministic_mode(True):
    ...     segred.segment_sum([1.0, 2.0, 4.0], [0, 0, 1])
    array([3., 4.])
    """
    token = _mode.set(as_flag(flag, "flag"))
    try:
        yield
    finally:
        _mode.reset(token)


def as_flag(value: object, name: str) -> bool:
    # A string such as "false" would otherwise count as true.
    if value is True or value is False or (isinstance(value, int | np.integer | np.bool_) and value in (0, 1)):
        return bool(value)
    raise TypeError(f"{name} must be True or False, not {value!r}")


def is_deterministic(argument: bool | None, of_segments: bool = False) -> bool:
    """Resolve the `deterministic` argument. One variable reaches only functions with "segment" in their name."""
    if argument is not None:
        return as_flag(argument, "deterministic")
    if (flag := _mode.get()) is not None or (flag := _variable("SEGRED_DETERMINISTIC")) is not None:
        return flag
    return bool(
        _variable("TF_DETERMINISTIC_OPS") or (of_segments and _variable("TF_USE_DETERMINISTIC_SEGMENT_REDUCTIONS"))
    )


def _variable(name: str) -> bool | None:
    text = os.environ.get(name, "")
    try:
        return _WORDS[text.lower()]
    except KeyError:
        raise ValueError(f"{name} must be 1, 0, true, false or empty, not {text!r}") from None
