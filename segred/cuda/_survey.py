"""Looks at the values of ids, and defines the report in which kernels tell the host what they saw."""

import functools

from segred._dtypes import INT64, LARGEST_INT, DType
from segred._engine.records import Ids, Pointer, Survey
from segred.cuda._intrinsics import GPU, WARP, WHOLE_WARP, raise_to
from segred.cuda._jit import Kernel, kernel
from segred.cuda._numba import cuda
from segred.cuda._queue import Queue

# A report is int64s that start at zero.
FAULT = 0  # nonzero if an id broke its rule; from a survey, how many ids there are from the first such on
DISORDER = 1
LARGEST = 2  # plus one, short of overflow
NEEDS_SEARCH = 3
DISTINCT = 4
FIRST = 5
REPORT_WORDS = 6

_THREADS, _IDS_PER_THREAD, _MOST_BLOCKS = 256, 8, 2048


def enqueue(queue: Queue, ids: Ids, report: int) -> None:
    blocks = min(-(-ids.count // (_THREADS * _IDS_PER_THREAD)), _MOST_BLOCKS)
    queue.launch(survey_kernel(ids.values.dtype), blocks, ids, report)


def survey(queue: Queue, all_ids: tuple[Ids, ...]) -> list[Survey]:
    reports = queue.zeros((len(all_ids), REPORT_WORDS), INT64)
    for i, ids in enumerate(all_ids):
        enqueue(queue, ids, reports.address + i * reports.strides[0])
    words = queue.read(reports)
    surveys = []
    for i, ids in enumerate(all_ids):
        fault, disorder, largest, first = (words[i * REPORT_WORDS + at] for at in (FAULT, DISORDER, LARGEST, FIRST))
        surveys.append(Survey(first, largest - 1, not disorder, ids.count - fault if fault else None))
    return surveys


@GPU.function
def breaks_rule(ids: Ids, value: int, previous: int) -> bool:
    too_large = (value >= ids.bound) & (ids.may_exceed == 0)
    return too_large | ((value < 0) & (ids.may_drop == 0)) | ((value < previous) & (ids.ascending != 0))


@GPU.function
def _report_largest(report: Pointer, slot: int, value: int) -> None:
    for distance in (16, 8, 4, 2, 1):
        value = max(value, cuda.shfl_xor_sync(WHOLE_WARP, value, distance))
    if value > 0 and cuda.threadIdx.x % WARP == 0:
        raise_to(report, slot, value)


@functools.cache
def survey_kernel(id_type: DType) -> Kernel:
    @kernel(_THREADS, values=id_type, report=INT64)
    def survey_ids(ids: Ids, report: Pointer) -> None:
        fault, disorder, largest = 0, 0, -1
        for i in range(cuda.grid(1), ids.count, cuda.gridsize(1)):
            value, previous = ids.values[i], ids.values[max(i - 1, 0)]
            fault = max(fault, (ids.count - i) * breaks_rule(ids, value, previous))
            disorder |= value < previous
            largest = max(largest, value)
        if cuda.grid(1) == 0:
            report[FIRST] = ids.values[0]
        _report_largest(report, FAULT, fault)
        _report_largest(report, DISORDER, disorder)
        _report_largest(report, LARGEST, min(largest, LARGEST_INT - 1) + 1)

    return survey_ids
