"""Looks at the values of ids."""

from segred._dtypes import LARGEST_INT
from segred._engine import Ids, Survey


def survey(ids: Ids) -> Survey:
    values = ids.values.reshape(-1)
    if not ids.count:
        return Survey(0, -1, True, None)
    # The first few ids usually settle that they are not sorted.
    ascending = not any((part[1:] < part[:-1]).any() for part in (values[:64], values))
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
