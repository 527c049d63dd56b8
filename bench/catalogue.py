"""The cases that are measured."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .cases import Bags, Case, Crop, Matmul, Reduction, Softmax, Training

BY_WIDTH = {
    1: Reduction(10_000_000, 1, 1_000_000),
    3: Reduction(10_000_000, 3, 1_000_000),
    16: Reduction(2_000_000, 16, 200_000),
    64: Reduction(1_000_000, 64, 100_000),
    100: Reduction(500_000, 100, 50_000),
    512: Reduction(100_000, 512, 10_000),
}
SPREADS = "uniform", "Zipf", "sorted", "one segment", "mostly empty"
_SOME = [BY_WIDTH[width] for width in (1, 16, 64)]

REDUCTIONS = [
    *(replace(case, spread=spread) for case in BY_WIDTH.values() for spread in SPREADS),
    *(replace(BY_WIDTH[width], segments=1000) for width in (1, 3)),
    *(replace(case, operation=operation) for case in _SOME for operation in ("max", "mean")),
    *(replace(case, dtype=dtype) for case in _SOME for dtype in ("float64", "float16", "bfloat16")),
    *(replace(case, spread=spread, grouped=True) for case in _SOME for spread in SPREADS[:3]),
]
BAGS = [Bags(1_000_000, width, 1_000_000, 50_000, spread) for width in (16, 64) for spread in SPREADS[:2]]
_SQUARE = Matmul(100_000, 100_000, 64, 2_000_000, "Zipf")
_UNIFORM_SQUARE = replace(_SQUARE, spread="uniform")
MATMULS = [
    replace(case, adjoint=adjoint)
    for case in (
        Matmul(2430, 615, 857, 65_779, "2% of rows"),
        _UNIFORM_SQUARE,
        _SQUARE,
        Matmul(500_000, 500_000, 1, 10_000_000, "uniform"),
        Matmul(500_000, 500_000, 1, 10_000_000, "Zipf"),
    )
    for adjoint in (False, True)
]
CROPS = [
    Crop(operation, *sizes)
    for sizes in ((2, (100, 152, 256), 512, 14), (8, (480, 640, 3), 64, 112))
    for operation in ("crop", "image gradient", "box gradient")
]
_GRAPH = Training(1_000_000, 64, 100_000)
TRAINING = [_GRAPH, replace(_GRAPH, spread="Zipf"), replace(_GRAPH, operation="mean"), replace(_GRAPH, operation="max")]
SOFTMAXES = [Softmax(1_000_000, 8, 100_000, spread) for spread in SPREADS[:2]]
FOR_EXACT = [
    *(replace(BY_WIDTH[width], spread=spread) for width in (1, 3, 16, 64) for spread in SPREADS[:3]),
    *(replace(case, spread=spread, dtype="float64") for case in _SOME for spread in SPREADS[:3]),
    replace(BY_WIDTH[1], segments=1000),
    *(replace(BY_WIDTH[width], spread="one segment") for width in (1, 64)),
    _UNIFORM_SQUARE,
]

# One or two of each family.
TYPICAL = [BY_WIDTH[1], BY_WIDTH[64], replace(BY_WIDTH[64], spread="sorted"), BAGS[2], _SQUARE, *CROPS[:3]]
CHARTED = [*_SOME, replace(BY_WIDTH[64], spread="Zipf"), *TYPICAL[2:], _GRAPH]
FOR_FIRST_CALL = [case.scaled(0.01) for case in TYPICAL]
FOR_MEMORY = [
    *TYPICAL,
    BY_WIDTH[3],
    replace(BY_WIDTH[64], spread="Zipf"),
    Reduction(100_000, 2048, 1, dtype="float16"),
    *(replace(case, exact=True) for case in (*_SOME, BY_WIDTH[3], replace(BY_WIDTH[64], spread="sorted"))),
    replace(BY_WIDTH[64], spread="Zipf", dtype="float64", exact=True),
    CROPS[4],
    Crop("image gradient", 1, (2, 2, 1024), 1000, 7),
]


def _changed(case: Case, **changes: Any) -> Case:
    if not all(hasattr(case, field) for field in changes) or getattr(case, "spread", None) != "uniform":
        raise NotImplementedError("the case does not vary that way")
    return replace(case, **changes)


def _tenfold(case: Case) -> Case:
    """Ten times the rows, entries or boxes, in the same number of segments or the same images."""
    if getattr(case, "width", 1) not in (1, 64):
        raise NotImplementedError("one or two of each family are enough")
    return replace(case, **{case.grows: 10 * getattr(case, case.grows)})


VARIED = [*BY_WIDTH.values(), TYPICAL[2], BAGS[2], _UNIFORM_SQUARE, *CROPS[:3], _GRAPH]
VARIATIONS: dict[str, Callable[[Case], Case]] = {
    "usual": lambda case: case,
    **{name: functools.partial(_changed, dtype=name) for name in ("float16", "bfloat16")},
    **{name: functools.partial(_changed, spread=name) for name in ("Zipf", "one segment", "mostly empty")},
    "Segments": functools.partial(_changed, grouped=True),
    "ten times the size": _tenfold,
}
