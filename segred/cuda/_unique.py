"""Groups by the ids that are present: a sort over all the bits of their type, and then a list of where they change.

Sorting fewer bits would take a second wait, for the largest id.
"""

import functools

from numba import uint32

from segred._dtypes import INT64, DType, position_type
from segred._engine.records import Grouping, Ids, Pointer
from segred.cuda import _sort
from segred.cuda._arrays import DeviceArray
from segred.cuda._intrinsics import WARP, WHOLE_WARP, add_to
from segred.cuda._jit import Kernel, kernel
from segred.cuda._numba import cuda
from segred.cuda._queue import Queue
from segred.cuda._survey import DISTINCT, FAULT

_THREADS = 256
_MOST_WARPS, _LEAST_STRETCH = 8192, 8 * WARP


def unique(queue: Queue, ids: Ids, report: DeviceArray) -> tuple[DeviceArray, Grouping, bool]:
    """Return the ids that are present, their grouping, and whether any id broke its rule."""
    ids = ids._replace(bound=min(ids.bound, 1 << (8 * ids.values.dtype.itemsize - 1)))
    keys, order = _sort.sort(queue, ids, report, None, keep=True)
    stretch = _LEAST_STRETCH * (ids.count // (_LEAST_STRETCH * _MOST_WARPS) + 1)
    warps, position = ids.count // stretch + 1, position_type(ids.count)
    counts, compiled = queue.empty((warps,), INT64), changes_kernel(keys.values.dtype, position)
    queue.cover(compiled, warps * WARP, keys, stretch, counts, report, False, None, None)
    words = queue.read(report)
    # The last change is to the dropped ids, or to the end.
    present, offsets = (
        queue.empty((words[DISTINCT],), keys.values.dtype),
        queue.empty((words[DISTINCT],), position, True),
    )
    queue.cover(compiled, warps * WARP, keys, stretch, counts, report, True, present, offsets)
    segments = words[DISTINCT] - 1
    return present._replace(shape=(segments,)), Grouping(offsets, order, segments), words[FAULT] != 0


@functools.cache
def changes_kernel(key_type: DType, position: DType) -> Kernel:
    @kernel(_THREADS, values=key_type, counts=INT64, present=key_type, offsets=position)
    def find_changes(
        keys: Ids, stretch: int, counts: Pointer, report: Pointer, lists: int, present: Pointer, offsets: Pointer
    ) -> None:
        """Count the changes in each warp's stretch of the keys; or, given those counts, list them."""
        warp, lane, found = cuda.grid(1) >> 5, cuda.threadIdx.x & (WARP - 1), 0
        start, stop = warp * stretch, min((warp + 1) * stretch, keys.count + 1)
        if start >= stop:
            return
        if lists:
            for earlier in range(lane, warp, WARP):
                found += counts[earlier]
            for distance in (16, 8, 4, 2, 1):
                found += cuda.shfl_xor_sync(WHOLE_WARP, found, distance)
        while start < stop:
            at, start = start + lane, start + WARP
            key = keys.values[at] if at < keys.count else keys.bound
            is_new = at < stop and (at == 0 or key != keys.values[at - 1])
            news = uint32(cuda.ballot_sync(WHOLE_WARP, is_new))
            if lists and is_new:
                place = found + cuda.popc(uint32(news & ((1 << lane) - 1)))
                present[place], offsets[place] = key, at
            found += cuda.popc(news)
        if not lists and lane == 0:
            counts[warp] = found
            add_to(report, DISTINCT, found)

    return find_changes
