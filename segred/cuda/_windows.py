"""Tiles whose terms a block stages in shared memory, so that each thread can then take one column of one run.

A tile is some windows of `RUN` run keys. Its last run may reach one window further.
"""

import functools
from typing import Any, NamedTuple

from numba import int64

from segred._codegen.binding import namespace
from segred._core.records import RUN, Grouping, Pointer
from segred.cuda._intrinsics import GPU, pointer
from segred.cuda._merge_partials import first_run
from segred.cuda._numba import cuda
from segred.cuda._tuning import tuning


class Tile(NamedTuple):
    first: int  # position
    stop: int
    runs: int  # at most
    first_whole: int  # the first segment that starts in it
    segments: Pointer  # of the first run in each window, as is the next
    starts: Pointer


def windows_in(staged_bytes: int, row_bytes: int) -> int:
    return min(staged_bytes // (RUN * row_bytes) - 1, tuning.most_windows)


def _padded(element: int) -> int:
    """Spread the starts of runs whose length is a power of two over all banks."""
    return element + (element >> 5) + (element >> 10)


padded = GPU.function(_padded)


def staged_elements(windows: int, width: int) -> int:
    return _padded((windows + 1) * RUN * width)


@functools.cache
def tiling(windows: int) -> Any:
    marks = windows + 1

    def find_tile(grouping: Grouping, number: int) -> Tile:
        """All of a block's threads call this together."""
        segments, starts = pointer(cuda.shared.array(marks, int64)), pointer(cuda.shared.array(marks, int64))
        offsets, thread = grouping.offsets, cuda.threadIdx.x
        if thread < marks:
            segments[thread], starts[thread] = first_run(offsets, grouping.segments, (number * windows + thread) * RUN)
        cuda.syncthreads()
        low = segments[0] + (starts[0] > offsets[segments[0]])
        high = segments[windows] + (starts[windows] > offsets[segments[windows]])
        return Tile(starts[0], starts[windows], windows + high - low, low, segments, starts)

    def find_run(grouping: Grouping, tile: Tile, run: int) -> tuple[int, int, int]:
        """Return a run's segment, where that starts, and where the run does; or for no run, -1."""
        # A run is a segment's first, or else the first in its window: the run before it took RUN keys.
        segment = tile.segments[run] if run < windows else tile.first_whole + run - windows
        origin = int64(grouping.offsets[segment])
        if run >= windows:
            return segment, origin, origin
        start = tile.starts[run]
        return segment, origin, -1 if start == origin or start == tile.starts[run + 1] else start

    return namespace(find_tile=GPU.function(find_tile), find_run=GPU.function(find_run))
