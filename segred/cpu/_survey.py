"""Looks at the values of ids."""

from segred._dtypes import LARGEST_INT, unsigned
from segred._engine.records import Array, Ids, Survey

_SAMPLE, _WORTH_GUESSING = 64, 1 << 16


def survey(ids: Ids) -> Survey:
    values = ids.values.reshape(-1)
    if not ids.count:
        return Survey(0, -1, True, None)
    # The first few ids usually settle that they are not sorted.
    ascending = _all_ascend(values[:_SAMPLE], values)
    largest = int(values[-1] if ascending else values.max())
    negative = not ids.may_drop and (values[0] if ascending else values.min()) < 0
    first_fault = None
    too_large = not ids.may_exceed and largest >= ids.bound
    if too_large or negative or (ids.ascending and not ascending):
        faults = (values >= ids.bound) & too_large
        if negative:
            faults |= values < 0
        if ids.ascending:
            faults[1:] |= values[1:] < values[:-1]
        first_fault = int(faults.argmax())
    return Survey(int(values[0]), min(max(largest, -1), LARGEST_INT - 1), ascending, first_fault)


def has_fault(ids: Ids) -> bool:
    if ids.may_drop or ids.ascending or ids.may_exceed or not ids.count:
        return survey(ids).first_fault is not None
    # Without their sign, negative ids are the largest.
    return int(ids.values.view(unsigned(ids.values.dtype)).max()) >= min(ids.bound, 1 << (8 * ids.values.itemsize - 1))


def looks_ascending(ids: Ids) -> bool:
    """Guess from a sample, for ids that are many enough to repay it."""
    if ids.count < _WORTH_GUESSING:
        return False
    values = ids.values.reshape(-1)
    return _all_ascend(values[:_SAMPLE], values[:: ids.count // _SAMPLE])


def _all_ascend(*parts: Array) -> bool:
    return not any((part[1:] < part[:-1]).any() for part in parts)
