"""Times the CUDA kernels with other values of their tuning constants, one constant at a time."""

import contextlib
import dataclasses
import functools
import re
import statistics
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tqdm import tqdm

import segred
from segred._runtime import plans
from segred.cuda._tuning import tuning

from . import catalogue, peers
from .cases import Case, Reduction, Softmax
from .clocks import CLOCKS


class Family(NamedTuple):
    cases: Sequence[Case]
    values: dict[str, Sequence[int]]  # to try, for each constant
    contestant: str = peers.OURS


_SCALARS, _TRIPLES, _ROWS = (catalogue.SUM_OF_WIDTH[width] for width in (1, 3, 64))
_GROUPED, _SORTED_SCALARS = dataclasses.replace(_ROWS, grouped=True), dataclasses.replace(_SCALARS, spread="sorted")
FAMILIES = [
    Family(
        [_GROUPED, _GROUPED.scaled(0.1), dataclasses.replace(_GROUPED, spread="one segment"), catalogue.MATMULS[0]],
        {
            "wide_threads": (64, 256),
            "wide_threads_per_sm": (192, 768, 1536),
            "wide_least_tile": (4, 16),
            "wide_most_tile": (64, 256),
            "wide_most_pieces": (1, 2),
            "partials_in_flight": (8, 32),
        },
    ),
    Family(
        [_SORTED_SCALARS, dataclasses.replace(_TRIPLES, spread="sorted")],
        {
            "narrow_threads": (128, 512),
            "narrow_staged_bytes": (16 << 10, 40 << 10),
            "most_windows": (7, 23),
            "group_threads": (128, 512),
            "group_ids_per_thread": (4, 16),
            "group_longest_gap": (8, 128),
        },
    ),
    Family(
        [Softmax(1_000_000, 8, 100_000, spread) for spread in ("uniform", "Zipf")],
        {
            "softmax_most_width": (0,),
            "softmax_mean_length": (4,),
            "softmax_threads": (128, 512),
            "softmax_staged_bytes": (16 << 10, 24 << 10),
            "softmax_long_threads": (32, 128),
            "softmax_long_blocks_per_sm": (4, 16),
            "gather_threads": (128, 512),
            "gather_batch": (2, 8),
            "map_threads": (128, 512),
        },
    ),
    Family(
        [_SCALARS, dataclasses.replace(_SCALARS, spread="Zipf"), _ROWS.scaled(0.1)],
        {
            "sort_threads": (256, 384),
            "sort_ids_per_thread": (8, 12),
            "sort_bucket_percent": (40, 95),
            "sort_most_unscanned": (1, 64),
            "sort_most_blocks": (256, 4096),
        },
    ),
    Family(
        [_SCALARS, dataclasses.replace(_SCALARS, segments=1000), _ROWS, _SORTED_SCALARS, catalogue.SORTED_SUM],
        {
            "atomic_threads": (128, 512),
            "atomic_batch": (2, 8),
            "atomic_blocks_per_sm": (2, 8),
            "atomic_cache_slots": (256, 1024),
            "atomic_narrow_strip": (4, 16),
            "atomic_wide_strip": (16, 64),
        },
        "segred, atomic",
    ),
    Family([dataclasses.replace(_ROWS, dtype="bfloat16")], {"sort_bytes_per_id": (20, 80)}, "segred, atomic"),
    Family(
        [Reduction(2_000_000, width, 200_000, operation="max") for width in (1, 4, 16)],
        {"orderless_row_bytes": (0, 8, 64)},
    ),
    Family(
        [dataclasses.replace(catalogue.PHOTO_CROP, operation="image gradient"), catalogue.FEATURE_CROP],
        {
            "walk_threads": (64, 256),
            "walk_rows": (2, 8),
            "walk_most_depth": (0,),
            "walk_most_boxes": (16,),
            "walk_tests_per_sample": (1, 64),
            "sample_threads": (64, 256),
        },
    ),
]


class Trial(NamedTuple):
    constant: str
    value: int
    case: str
    ratio: float  # of its time to that with the constant as it stands


def _forget_kernels() -> None:
    CLOCKS["cuda"]().wait()
    plans.forget()
    for name, module in list(sys.modules.items()):
        for each in vars(module).values() if name.startswith("segred.cuda.") else ():
            if isinstance(each, functools._lru_cache_wrapper) and each.__wrapped__.__module__ == name:
                each.cache_clear()


@contextlib.contextmanager
def _tuned(constant: str, value: int) -> Iterator[None]:
    standing = getattr(tuning, constant)
    setattr(tuning, constant, value)
    _forget_kernels()
    try:
        yield
    finally:
        setattr(tuning, constant, standing)
        _forget_kernels()


def _measure(call: peers.Call, rounds: int) -> tuple[float, list[str]]:
    result = call()
    prints = [segred.testing.fingerprint(each) for each in (result if isinstance(result, tuple) else [result])]
    return statistics.median(CLOCKS["cuda"]().time(call) for _ in range(rounds)), prints


def run(pattern: str, scale: float, rounds: int) -> Iterator[Trial]:
    """Try the constants that match. A value that changes a deterministic result is an error."""
    jobs = [
        (family, case, settings)
        for family in FAMILIES
        if (
            settings := [
                (name, v) for name, values in family.values.items() if re.search(pattern, name) for v in values
            ]
        )
        for case in family.cases
    ]
    for family, case, settings in tqdm(jobs, unit="case"):
        call = peers.prepare(case.scaled(scale), "cuda", family.contestant)
        for constant, value in settings:
            usual_seconds, usual_prints = _measure(call, rounds)  # anew, since the card's clock drifts
            with _tuned(constant, value):
                seconds, prints = _measure(call, rounds)
            if family.contestant == peers.OURS and prints != usual_prints:
                raise RuntimeError(f"{constant} = {value} changes the bits of {case.name}")
            yield Trial(constant, value, case.scaled(scale).name, seconds / usual_seconds)


def table(trials: Iterator[Trial]) -> Iterator[str]:
    yield "| Constant | Standing | Tried | Case | Time tried / standing |"
    yield "| --- | --- | --- | --- | --- |"
    for constant, value, case, ratio in trials:
        yield f"| {constant} | {getattr(tuning, constant)} | {value} | {case} | {ratio:.2f} |"
