"""Looks at the values of ids, where no kernel does."""

from typing import Any

from numpy.typing import NDArray

from segred._core.device import Check, Device
from segred._core.dtypes import LARGEST_INT, unsigned
from segred._core.records import Ids, IdStats
from segred.cpu import _launch

_SAMPLE = 64


def id_stats(device: Device, *all_ids: Ids) -> list[IdStats]:
    steps = [_launch.numpy(device, _stats, ids.values, *_rule(ids)) for ids in all_ids]
    return [IdStats(*map(device.read(step).get, ("[0]", "[1]", "[2]", "[3]"))) for step in steps]


def check_ids(device: Device, check: Check) -> None:
    assert check.ids is not None
    _launch.numpy(device, _has_fault, check.ids.values, *_rule(check.ids), check=check)


def _rule(ids: Ids) -> tuple[int, ...]:
    return ids.bound, ids.may_drop, ids.ascending, ids.may_exceed


def looks_ascending(values: NDArray[Any]) -> bool:
    """Guess from a sample."""
    return _all_ascend(values[:_SAMPLE], values[:: len(values) // _SAMPLE])


def _stats(values: NDArray[Any], bound: int, may_drop: bool, should_ascend: bool, may_exceed: bool) -> IdStats:
    if not values.size:
        return IdStats(0, -1, True, -1)
    # The first few ids usually show that they are not sorted.
    ascending = _all_ascend(values[:_SAMPLE], values)
    largest = int(values[-1] if ascending else values.max())
    negative = not may_drop and (values[0] if ascending else values.min()) < 0
    first_fault, too_large = -1, not may_exceed and largest >= bound
    if too_large or negative or (should_ascend and not ascending):
        faults = (values >= bound) & too_large
        if negative:
            faults |= values < 0
        if should_ascend:
            faults[1:] |= values[1:] < values[:-1]
        first_fault = int(faults.argmax())
    return IdStats(int(values[0]), min(max(largest, -1), LARGEST_INT - 1), ascending, first_fault)


def _has_fault(values: NDArray[Any], bound: int, may_drop: bool, ascending: bool, may_exceed: bool) -> bool:
    if may_drop or ascending or may_exceed or not values.size:
        return _stats(values, bound, may_drop, ascending, may_exceed).first_fault >= 0
    # Without their sign, negative ids are the largest.
    return int(values.view(unsigned(values.dtype)).max()) >= min(bound, 1 << (8 * values.itemsize - 1))


def _all_ascend(*parts: NDArray[Any]) -> bool:
    return not any((part[1:] < part[:-1]).any() for part in parts)
