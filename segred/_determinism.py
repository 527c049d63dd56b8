"""Decides whether a call must be deterministic."""

import contextlib
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

# One variable reaches only the functions with "segment" in their name.
SEGMENTS, OTHERS = "segments", "others"
EXACT = "exact"  # a setting that is deterministic, and has sums rounded only once
_TENSORFLOW_VARIABLES = {
    SEGMENTS: ("TF_DETERMINISTIC_OPS", "TF_USE_DETERMINISTIC_SEGMENT_REDUCTIONS"),
    OTHERS: ("TF_DETERMINISTIC_OPS",),
}
_ATOMIC_SEGMENTS = "TF_USE_ATOMIC_SEGMENT_REDUCTIONS"

_mode: ContextVar[bool | None] = ContextVar("segred.deterministic_mode", default=None)
_WORDS = {"1": True, "true": True, "0": False, "false": False, "": None}


@contextlib.contextmanager
def deterministic_mode(flag: bool) -> Iterator[None]:
    """Set the default of `deterministic` within a ``with`` block, for this thread or asyncio task.

    Determinism is on unless something turns it off, which on a GPU selects the atomic kernels. The innermost block wins
    over the environment variables, and an argument wins over the block.

    >>> with segred.deterministic_mode(False):
    ...     segred.segment_sum([1.0, 2.0, 4.0], [0, 0, 1])
    array([3., 4.])
    """
    token = _mode.set(as_flag(flag, "flag"))
    try:
        with _keying_jax(bool(flag)):
            yield
    finally:
        _mode.reset(token)


def _keying_jax(flag: bool) -> contextlib.AbstractContextManager[object]:
    if "jax" not in sys.modules:
        return contextlib.nullcontext()
    from segred._frameworks.jax_library import MODE

    return MODE(flag)


def as_flag(value: object, name: str) -> bool:
    # A string such as "false" would otherwise count as true.
    if value is True or value is False or (isinstance(value, int | np.integer | np.bool_) and value in (0, 1)):
        return bool(value)
    raise TypeError(f"{name} must be True or False, not {value!r}")


def chosen_mode() -> bool | None:
    return _mode.get()


def is_exact(setting: Any) -> bool:
    return isinstance(setting, str) and setting == EXACT


def resolve_setting(setting: Any, by_library: bool = False) -> Any:
    """Return a flag as a bool, `EXACT` as it is, and for `SEGMENTS` or `OTHERS` the default of such functions."""
    if is_exact(setting):
        return setting
    return default_with_source(setting, by_library)[0] if isinstance(setting, str) else bool(setting)


def default_with_source(kind: str, by_library: bool = False) -> tuple[bool, str]:
    if (flag := _mode.get()) is not None:
        return flag, "deterministic_mode"
    if (flag := _variable("SEGRED_DETERMINISTIC")) is not None:
        return flag, "SEGRED_DETERMINISTIC"
    flags = {name: _variable(name) for name in _TENSORFLOW_VARIABLES[kind]}
    if by_library:
        flags["the array's library"] = True
    if kind == SEGMENTS and _variable(_ATOMIC_SEGMENTS):
        flags[_ATOMIC_SEGMENTS] = False
    # Any request for determinism wins over any against it.
    for wanted in (True, False):
        for source, flag in flags.items():
            if flag is wanted:
                return wanted, source
    return True, "the default"


def _variable(name: str) -> bool | None:
    text = os.environ.get(name, "")
    try:
        return _WORDS[text.lower()]
    except KeyError:
        raise ValueError(f"{name} must be 1, 0, true, false or empty, not {text!r}") from None
