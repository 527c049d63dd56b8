"""Numbers the ids that are present, through a hash table, so that only the distinct ones are sorted."""

import functools

import numpy as np
from numba import int64, uint64

from segred._codegen.binding import Function
from segred._dtypes import INT64, DType, position_type
from segred._engine.records import Array, Ids, Pointer
from segred.cpu import _threads
from segred.cpu._intrinsics import CPU, prefetch, share
from segred.cpu._jit import kernel

_IDS_AHEAD = 16
_IDS_PER_TASK = 1 << 22  # more would keep Ctrl-C waiting


def unique(ids: Ids) -> tuple[Array, Array, bool]:
    """Return the distinct ids in range, ascending; each id's rank among them, or -1; and whether any was too large."""
    position, bits = position_type(ids.count), (3 * ids.count // 2 + 1).bit_length()
    table, seen = np.zeros(1 << bits, position), np.empty(ids.count + 1, ids.values.dtype)
    numbers, tally = np.empty(ids.count, position), np.zeros(1, INT64)
    compiled, tasks = _number_kernel(ids.values.dtype, position), ids.count // _IDS_PER_TASK + 1
    faulty = _threads.run(compiled, tasks, 1, ids, bits, table, seen, numbers, tally)
    present = seen[1 : tally[0] + 1]
    order, ranks = np.argsort(present), np.full(tally[0] + 1, -1, position)
    ranks[1:][order] = np.arange(tally[0], dtype=position)
    return present[order], ranks.take(numbers), faulty


@CPU.function
def _home(key: int, bits: int) -> int:
    """Mix twice, so that ids in any arithmetic progression spread evenly."""
    mixed = uint64(key) * uint64(0x9E3779B97F4A7C15)
    return int64((mixed ^ (mixed >> uint64(32))) * uint64(0xD6E8FEB86659FD93) >> uint64(64 - bits))


@functools.cache
def _number_kernel(id_type: DType, position: DType) -> Function:
    slot_bytes = position.itemsize

    @kernel(values=id_type, table=position, seen=id_type, numbers=position, tally=INT64)
    def number_ids(
        task: int, tasks: int, ids: Ids, bits: int, table: Pointer, seen: Pointer, numbers: Pointer, tally: Pointer
    ) -> int:
        """Number ids from 1 as they first appear, and dropped ones 0. The tasks must run one after another."""
        distinct, faulty = tally[0], False
        for i in range(share(ids.count, task, tasks), share(ids.count, task + 1, tasks)):
            if i + _IDS_AHEAD < ids.count:
                prefetch(table, _home(ids.values[i + _IDS_AHEAD], bits) * slot_bytes)
            key, number = ids.values[i], 0
            if 0 <= key < ids.bound:
                slot = _home(key, bits)
                while table[slot] and seen[table[slot]] != key:
                    slot = (slot + 1) & ((1 << bits) - 1)
                if not table[slot]:
                    distinct += 1
                    table[slot], seen[distinct] = distinct, key
                number = table[slot]
            faulty |= key >= ids.bound
            numbers[i] = number
        tally[0] = distinct
        return faulty

    return number_ids
