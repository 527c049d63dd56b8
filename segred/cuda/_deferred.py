"""Checks that do not wait. A kernel writes its fault to mapped host memory, where a later call finds it.

Each rule, which names a function and an argument, has a flag and a record there. Those never move, so a check also
works in a CUDA graph.
"""

import ctypes
import functools

from segred._core.device import Check, DeferredRule
from segred._core.dtypes import INT64, DType
from segred._core.records import Ids, Pointer
from segred.cuda._check import FROM_FAULT, STATS_WORDS, launch_id_stats
from segred.cuda._driver import Gpu, checked, opened
from segred.cuda._jit import Kernel, kernel
from segred.cuda._launch import Launcher
from segred.cuda._numba import driver
from segred.cuda._queue import is_capturing

_MOST_RULES = 1024  # several times the rules of all public functions
_POSITION, _VALUE, _PREVIOUS, _BOUND, _RECORD_WORDS = range(5)
_RECORDED = 2  # a flag that comes with a record, and so says more than a bare 1


class _FaultLog:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._rules: list[DeferredRule] = []
        self._flags, self._records = gpu.mapped_words(_MOST_RULES), gpu.mapped_words(_MOST_RULES * _RECORD_WORDS)

    def addresses(self, rule: DeferredRule) -> tuple[int, int]:
        """Return where a rule's flag and its record lie."""
        if rule not in self._rules:
            self._rules.append(rule)
        number = self._rules.index(rule)
        assert number < _MOST_RULES
        return ctypes.addressof(self._flags) + 8 * number, ctypes.addressof(self._records) + 8 * number * _RECORD_WORDS

    def poll(self, stream: int = 0) -> None:
        """Raise the error of a fault that has been found, and forget the others, which it may have caused."""
        if not any(self._flags[: len(self._rules)]) or is_capturing(stream):
            return
        self.wait()  # until the record is whole
        flags, records = self._flags[: len(self._rules)], self._records[: len(self._rules) * _RECORD_WORDS]
        ctypes.memset(self._flags, 0, ctypes.sizeof(self._flags))
        if any(flags):  # unless another thread has raised it
            number = flags.index(max(flags))
            raise self._rules[number].deferred_error(*records[number * _RECORD_WORDS :][:_RECORD_WORDS])

    def wait(self) -> None:
        with self._gpu.current():
            checked(driver.cuCtxSynchronize())


_logs: dict[Gpu, _FaultLog] = {}


def _log_of(gpu: Gpu) -> _FaultLog:
    log = _logs[gpu] if gpu in _logs else _logs.setdefault(gpu, _FaultLog(gpu))
    gpu.poll_faults = log.poll
    return log


def flag_for(device: Launcher, check: Check | None) -> Check | int | None:
    """Return what a kernel that makes a check by itself takes as the flag."""
    return _log_of(device.hardware).addresses(check.deferred)[0] if check and check.deferred else check


def check_ids(device: Launcher, ids: Ids, rule: DeferredRule) -> None:
    stats, (flag, record) = device.zeros((STATS_WORDS,), INT64), _log_of(device.hardware).addresses(rule)
    launch_id_stats(device, ids, stats)
    device.launch(record_kernel(ids.values.dtype), 1, ids, stats, flag, record)


def synchronize() -> None:
    for gpu in [gpu for gpu in list(opened.values()) if gpu.is_open()]:
        _log_of(gpu).wait()
        _log_of(gpu).poll()


@functools.cache
def record_kernel(id_type: DType) -> Kernel:
    @kernel(1, values=id_type, stats=INT64, flag=INT64, record=INT64)
    def record_fault(ids: Ids, stats: Pointer, flag: Pointer, record: Pointer) -> None:
        if stats[FROM_FAULT] and not flag[0]:
            at = ids.count - stats[FROM_FAULT]
            record[_POSITION], record[_BOUND] = at, ids.bound
            record[_VALUE], record[_PREVIOUS] = ids.values[at], ids.values[max(at - 1, 0)]
            flag[0] = _RECORDED

    return record_fault
