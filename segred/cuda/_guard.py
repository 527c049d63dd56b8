"""Makes a grouping from outside safe to fold by, without waiting for the device."""

import functools

from segred._dtypes import INT64, DType
from segred._engine.records import Grouping, Pointer, grouping_rules
from segred.cuda import _survey
from segred.cuda._jit import Kernel, kernel
from segred.cuda._numba import cuda
from segred.cuda._queue import Queue
from segred.cuda._survey import FAULT

_THREADS = 256


def guarded(queue: Queue, grouping: Grouping, count: int) -> Grouping:
    report, offsets = queue.zeros((_survey.REPORT_WORDS,), INT64), grouping.offsets
    for ids in grouping_rules(grouping, count):
        _survey.enqueue(queue, ids, report.address)
    safe = queue.empty(offsets.shape, offsets.dtype)
    queue.cover(guard_kernel(offsets.dtype), offsets.size, safe, offsets, offsets.size, report)
    return grouping._replace(offsets=safe)


@functools.cache
def guard_kernel(position: DType) -> Kernel:
    @kernel(_THREADS, safe=position, offsets=position, report=INT64)
    def guard_offsets(safe: Pointer, offsets: Pointer, size: int, report: Pointer) -> None:
        if cuda.grid(1) < size:
            safe[cuda.grid(1)] = 0 if report[FAULT] else offsets[cuda.grid(1)]

    return guard_offsets
