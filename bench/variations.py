"""Sets segred against itself, on a case that is changed in one way."""

from dataclasses import replace
from typing import Any

from . import peers
from .cases import Case, Matmul, Reduction

_CHANGES: dict[str, dict[str, Any]] = {
    **{name: {"dtype": name} for name in ("float16", "bfloat16")},
    **{name: {"spread": name} for name in ("Zipf", "one segment", "mostly empty")},
    "Segments": {"grouped": True},
}
_CLIFFS: dict[str, dict[str, Any]] = {
    **{name: {"layout": name} for name in ("column-major", "transposed")},
    **{name: {"values": name} for name in ("30% NaN", "cancelling")},
}
CLIFFS = "usual", *_CLIFFS
NAMES = "usual", *_CHANGES, "ten times the size"


def prepare(case: Case, device: str, name: str) -> peers.Call:
    is_uniform = getattr(case, "spread", None) == "uniform"
    if name in _CHANGES and is_uniform and all(hasattr(case, field) for field in _CHANGES[name]):
        case = replace(case, **_CHANGES[name])
    elif name == "ten times the size" and getattr(case, "width", 1) in (1, 64):  # two widths are enough
        case = replace(case, **{case.grows: 10 * getattr(case, case.grows)})
    elif name != "usual":
        raise NotImplementedError("the case does not vary that way")
    return peers.prepare(case, device, peers.OURS)


def prepare_cliff(case: Reduction, device: str, name: str) -> peers.Call:
    if name != "usual" and ("values" in _CLIFFS[name]) != case.exact:
        raise NotImplementedError("only an exact sum's time depends on the values")
    return peers.prepare(replace(case, **_CLIFFS.get(name, {})), device, peers.OURS)


def prepare_mode(case: Reduction | Matmul, device: str, name: str) -> peers.Call:
    return peers.prepare(replace(case, exact=name == "exact"), device, peers.OURS)
