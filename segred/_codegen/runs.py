"""How the runs of all segments are shared out and stored. Both backends compile these functions.

Run j of segment s has the key ``offsets[s] + s + RUN * j``, and an empty segment has one run. Equal ranges of keys
are then equal amounts of work, however skewed or empty the segments are.
"""

from numba import int64

from segred._core.records import RUN, Pointer
from segred._core.tracing import ceil_div, maximum, minimum


def first_run(offsets: Pointer, segments: int, key: int) -> tuple[int, int]:
    """Return the segment and first position of the earliest run whose key is at least `key`.

    Past the last run, that is `segments` and the end of the last segment.
    """
    low, high = 0, segments
    while low < high:
        middle = (low + high + 1) >> 1
        if offsets[middle] + middle <= key:
            low = middle
        else:
            high = middle - 1
    start = int64(offsets[low])
    if low == segments or start + low >= key:
        return low, start
    start += (key - low - start + RUN - 1) & -RUN
    end = int64(offsets[low + 1])
    return (low, start) if start < end else (low + 1, end)


def first_slot(segment: int, start: int) -> int:
    """Return where a segment of several runs keeps their results.

    Either bound alone leaves each segment a slot for each of its runs, and so does the lesser.
    """
    return min(start // (RUN // 2), start // RUN + segment)


def levels_above(count: int) -> int:
    """Return how many levels the tree of `count` terms has above the terms themselves."""
    return maximum(ceil_div(maximum(count - 1, 0).bit_length(), RUN.bit_length() - 1) - 1, 0)


def slot_count(segments: int, count: int) -> int:
    """Return how many slots the host must provide for `count` terms: `first_slot` of the end."""
    return minimum(count // (RUN // 2), count // RUN + segments) if count > RUN else 0
