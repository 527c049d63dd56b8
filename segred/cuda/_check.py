"""Looks at the values of ids, where no other kernel does."""

import functools

from segred._core.arrays import Array
from segred._core.device import Check
from segred._core.dtypes import INT64, LARGEST_INT, DType
from segred._core.records import Ids, IdStats, Pointer, Terms
from segred._core.tracing import ceil_div, minimum
from segred.cuda._atomics import raise_to
from segred.cuda._intrinsics import GPU, WARP, WHOLE_WARP, report_fault
from segred.cuda._jit import Kernel, kernel
from segred.cuda._launch import Launcher
from segred.cuda._numba import cuda
from segred.cuda._queue import Queue

# The stats of some ids are int64s that start at zero.
FROM_FAULT = 0  # how many ids there are from the first on that breaks the rule
DISORDER = 1
LARGEST = 2  # plus one, short of overflow
FIRST = 3
STATS_WORDS = 4

_THREADS, _IDS_PER_THREAD, _MOST_BLOCKS = 256, 8, 2048
_NARROW_BYTES = 32


def launch_id_stats(device: Launcher, ids: Ids, stats: Array | None, check: Check | None = None) -> None:
    blocks = minimum(ceil_div(ids.count, _THREADS * _IDS_PER_THREAD), _MOST_BLOCKS)
    device.launch(id_stats_kernel(ids.values.dtype), blocks, ids, stats, stats is not None, check)


def claim_if_narrow(device: Launcher, terms: Terms, rule: Ids) -> Check | None:
    """Let a kernel that moves narrow rows check their ids too. For wider ones the host should not wait so long."""
    is_narrow = terms.outer * terms.width * terms.data.dtype.itemsize <= _NARROW_BYTES
    return device.claim(rule) if is_narrow else None


def id_stats(device: Launcher, *all_ids: Ids) -> list[IdStats]:
    """Look at all the ids, and wait for the answers."""
    table = device.zeros((len(all_ids) * STATS_WORDS,), INT64)
    for i, ids in enumerate(all_ids):
        launch_id_stats(device, ids, table.along(-1, i * STATS_WORDS, STATS_WORDS))
    words, found = device.read(device.command(Queue.read, table, table.size)).items(), []
    for i, ids in enumerate(all_ids):
        from_fault, disorder, largest, first = words[i * STATS_WORDS : (i + 1) * STATS_WORDS]
        found.append(IdStats(first, largest - 1, 1 - disorder, ids.count - from_fault if from_fault else -1))
    return found


@GPU.function
def breaks_rule(ids: Ids, value: int, previous: int) -> bool:
    too_large = (value >= ids.bound) & (ids.may_exceed == 0)
    return too_large | ((value < 0) & (ids.may_drop == 0)) | ((value < previous) & (ids.ascending != 0))


@GPU.function
def _report_largest(stats: Pointer, slot: int, value: int) -> None:
    for distance in (16, 8, 4, 2, 1):
        value = max(value, cuda.shfl_xor_sync(WHOLE_WARP, value, distance))
    if value > 0 and cuda.threadIdx.x % WARP == 0:
        raise_to(stats, slot, value)


@functools.cache
def id_stats_kernel(id_type: DType) -> Kernel:
    @kernel(_THREADS, values=id_type, stats=INT64)
    def find_id_stats(ids: Ids, stats: Pointer, has_stats: int, flag: Pointer) -> None:
        from_fault, disorder, largest = 0, 0, -1
        for i in range(cuda.grid(1), ids.count, cuda.gridsize(1)):
            value, previous = ids.values[i], ids.values[max(i - 1, 0)]
            falls_short = (i == 0 and value != 0) or (i == ids.count - 1 and value != ids.bound - 1)
            is_fault = breaks_rule(ids, value, previous) or (falls_short and ids.spans != 0)
            from_fault = max(from_fault, (ids.count - i) * is_fault)
            disorder |= value < previous
            largest = max(largest, value)
        if from_fault:
            report_fault(flag)
        if has_stats:
            if cuda.grid(1) == 0:
                stats[FIRST] = ids.values[0]
            _report_largest(stats, FROM_FAULT, from_fault)
            _report_largest(stats, DISORDER, disorder)
            _report_largest(stats, LARGEST, min(largest, LARGEST_INT - 1) + 1)

    return find_id_stats
