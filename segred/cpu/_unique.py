"""Finds the distinct ids with a hash table, at a cost that does not depend on how large they are."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segred._codegen.hashing import hash_slot
from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import INT64, DType, position_type
from segred._core.records import Ids, Pointer, kernel_rule
from segred.cpu import _launch
from segred.cpu._intrinsics import CPU, prefetch, share
from segred.cpu._jit import Kernel, kernel

_IDS_AHEAD = 16
_IDS_PER_TASK = 1 << 22  # more would keep Ctrl-C waiting

_home = CPU.function(hash_slot)


def numbered(device: Device, ids: Ids) -> tuple[Array, Array]:
    """Return the distinct ids in range as they first appear, and each id's position among them or -1."""
    position, bits = position_type(ids.count), (3 * ids.count // 2 + 1).bit_length()
    table, seen = device.zeros((1 << bits,), position), device.empty((ids.count,), ids.values.dtype)
    numbers, tally = device.empty((ids.count,), position), device.zeros((1,), INT64)
    compiled, tasks = _number_kernel(ids.values.dtype, position), ids.count // _IDS_PER_TASK + 1
    _launch.run(
        device, compiled, tasks, 1, ids, bits, table, seen, numbers, tally, check=device.claim(kernel_rule(ids))
    )
    return seen.view((device.read(_launch.numpy(device, np.ndarray.item, tally)),), None), numbers


def unique(device: Device, ids: Ids) -> tuple[Array, Ids]:
    """Return the distinct ids in range, ascending, and each id's rank among them or -1. Only those are sorted."""
    seen, numbers = numbered(device, ids)
    present, ranks = device.empty(seen.shape, seen.dtype), device.empty(numbers.shape, numbers.dtype)
    _launch.numpy(device, _rank, present, ranks, seen, numbers)
    return present, Ids(ranks, ids.count, seen.size, may_drop=True, ascending=False)


def _rank(present: NDArray[Any], ranks: NDArray[Any], seen: NDArray[Any], numbers: NDArray[Any]) -> None:
    order, rank_of = np.argsort(seen), np.full(len(seen) + 1, -1, ranks.dtype)
    rank_of[order] = np.arange(len(seen), dtype=ranks.dtype)
    present[...] = seen[order]
    rank_of.take(numbers, out=ranks, mode="wrap")


@functools.cache
def _number_kernel(id_type: DType, position: DType) -> Kernel:
    slot_bytes = position.itemsize

    @kernel(values=id_type, table=position, seen=id_type, numbers=position, tally=INT64)
    def number_ids(
        task: int, tasks: int, ids: Ids, bits: int, table: Pointer, seen: Pointer, numbers: Pointer, tally: Pointer
    ) -> int:
        """A slot holds 0, or 1 + the number of its id. The tasks must run one after another."""
        distinct, faulty = tally[0], False
        for i in range(share(ids.count, task, tasks), share(ids.count, task + 1, tasks)):
            if i + _IDS_AHEAD < ids.count:
                prefetch(table, _home(ids.values[i + _IDS_AHEAD], bits) * slot_bytes)
            key, number = ids.values[i], -1
            if 0 <= key < ids.bound:
                slot = _home(key, bits)
                while table[slot] and seen[table[slot] - 1] != key:
                    slot = (slot + 1) & ((1 << bits) - 1)
                if not table[slot]:
                    table[slot], seen[distinct] = distinct + 1, key
                    distinct += 1
                number = table[slot] - 1
            faulty |= key >= ids.bound
            numbers[i] = number
        tally[0] = distinct
        return faulty

    return number_ids
