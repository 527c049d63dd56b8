"""The settings that a call reads from its thread's context and from the environment."""

import os
from contextvars import ContextVar
from typing import Any, Final

# Kinds of function. Two variables reach only those with "segment" in their name.
SEGMENTS: Final = "segments"
OTHERS: Final = "others"
_TENSORFLOW_VARIABLES = {
    SEGMENTS: ("TF_DETERMINISTIC_OPS", "TF_USE_DETERMINISTIC_SEGMENT_REDUCTIONS"),
    OTHERS: ("TF_DETERMINISTIC_OPS",),
}
_ATOMIC_SEGMENTS = "TF_USE_ATOMIC_SEGMENT_REDUCTIONS"

mode: ContextVar[bool | None] = ContextVar("segred.deterministic_mode", default=None)
_WORDS = {"1": True, "true": True, "0": False, "false": False, "": None}

# `os.environ` takes a microsecond to find that a name is missing. This is the dict behind it.
_environment: dict[Any, Any] = vars(os.environ)["_data"]
_SWITCHES = {
    os.environ.encodekey(name) for name in ("SEGRED_DETERMINISTIC", _ATOMIC_SEGMENTS, *_TENSORFLOW_VARIABLES[SEGMENTS])
}
_THREADS = os.environ.encodekey("SEGRED_NUM_THREADS")


def is_deterministic_by_default(kind: str, by_library: bool = False) -> bool:
    """`by_library` says whether the array's library is asking for determinism."""
    return default_with_source(kind, by_library)[0]


def default_with_source(kind: str, by_library: bool = False) -> tuple[bool, str]:
    if (flag := mode.get()) is not None:
        return flag, "deterministic_mode"
    if _environment.keys().isdisjoint(_SWITCHES):
        return True, "the default"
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


def thread_limit() -> int:
    """Return SEGRED_NUM_THREADS, or 0 if it is not set."""
    text = _text(_THREADS)
    if text and (not text.isdecimal() or int(text) < 1):
        raise ValueError(f"SEGRED_NUM_THREADS must be a positive integer or empty, not {text!r}")
    return int(text) if text else 0


def _text(key: Any) -> str:
    return os.environ.decodevalue(_environment[key]) if key in _environment else ""


def _variable(name: str) -> bool | None:
    text = _text(os.environ.encodekey(name))
    try:
        return _WORDS[text.lower()]
    except KeyError:
        raise ValueError(f"{name} must be 1, 0, true, false or empty, not {text!r}") from None
