"""The steps of var and std, which are the same for arrays in memory and for Dask's."""

from typing import Any, NamedTuple, Protocol

from segred._core.dtypes import BOOL, FLOAT16, FLOAT64, DType, component, is_integral


class Steps(Protocol):
    """Each array is the terms, or holds a value for each segment, as its steps hold those."""

    accumulator: DType

    def integer(self, value: int) -> Any: ...

    def ones(self, dtype: DType) -> Any: ...

    def fold(self, combine: str, terms: Any, weights: Any = None) -> Any: ...

    def counts(self, present: Any = None) -> Any: ...

    def firsts(self, terms: Any) -> Any:
        """Return each segment's first term that is not NaN, or if there is none any value."""

    def each(self, rule: str, terms: Any, values: Any, dtype: DType) -> Any:
        """Apply an elementwise rule to each term and its segment's value."""

    def map(self, rule: str, dtype: DType, *operands: Any) -> Any:
        """Apply an elementwise rule to terms, or to values of segments."""

    def filled(self, results: Any, counts: Any, fill: int) -> Any: ...


class Deviations(NamedTuple):
    """Terms less their segment's first, times a power of two for each segment.

    Measuring from the first term keeps the digits that a large mean would cancel. The scale keeps sums and squares
    from overflowing or underflowing, and changes no bit where they would not.
    """

    offsets: Any  # 0 for a term that is missing
    scales: Any
    means: Any  # of the offsets
    counts: Any


def only_present(steps: Steps, terms: Any, present: Any) -> Any:
    return terms if present is None else steps.map("keep", terms.dtype, terms, present)


def deviations(steps: Steps, x: Any, present: Any) -> Deviations:
    wide, real, firsts = steps.accumulator, component(steps.accumulator), steps.firsts(x)
    offsets, counts = only_present(steps, steps.each("difference", x, firsts, wide), present), steps.counts(present)
    if is_integral(x.dtype) or x.dtype == FLOAT16:  # their range is too small to need a scale
        scales = steps.ones(real)
    else:
        conjugates = steps.map("conjugate", wide, offsets) if wide.kind == "c" else offsets
        scales = steps.map("safe scale", real, steps.fold("add", offsets, conjugates))
        offsets, scales = steps.each("scale", offsets, scales, wide), steps.map("halving", real, firsts, scales)
    return Deviations(offsets, scales, steps.map("mean", wide, steps.fold("add", offsets), counts), counts)


def variance(steps: Steps, operation: str, x: Any, skipna: bool, ddof: int, fill: int, dtype: DType) -> Any:
    """Return "var" or "std"."""
    present = steps.map("present", BOOL, x) if skipna else None
    offsets, scales, means, counts = deviations(steps, x, present)
    totals = steps.fold("add", only_present(steps, steps.each("squared distance", offsets, means, FLOAT64), present))
    results = steps.map(operation, dtype, steps.map("variance", FLOAT64, totals, counts, steps.integer(ddof)), scales)
    return steps.filled(results, counts, fill) if fill else results
