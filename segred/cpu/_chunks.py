"""Shares a pass over unsorted rows between threads, if the segments are few. Each thread takes a chunk of the rows.

    count:  for each half of a chunk: how many rows each segment has in it
    add:    for each chunk, for each row: totals[id] += row, and where a run ends move that total to the chunk's log
    replay: one thread takes the logs' totals in order

A chunk cannot add to a run that began in an earlier one, so it logs the rest of such a run row by row.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from segred._codegen.vec import Memory, Vec, greater, joined, where
from segred._core.device import Device
from segred._core.dtypes import INT64, UINT8, UINT32, DType
from segred._core.records import RUN, Ids, Pointer
from segred._core.tracing import minimum
from segred.cpu._intrinsics import CACHE_LINE, share
from segred.cpu._stream import MOST_ROWS, Rows, over_rows

# The last chunk's counts are not needed. Counting the others in halves keeps its thread busy too.
HALVES = 2
_FEWEST_ROWS, _FEWEST_ROWS_PER_SEGMENT = 1 << 19, 8 * RUN
_HEADER_BYTES = 8  # two uint32, ahead of a total
_ROWS_LEFT, _SINGLES_LEFT = range(2)  # of a state: until its total is logged, and of those that are logged one by one


class Chunks(NamedTuple):
    count: int = 1  # type: ignore[assignment]
    tallies: Pointer = None  # (halves, cells, tally_bytes). Each begins with a uint32 count of rows
    tally_bytes: int = 0
    cells: int = 0  # the segments, and a gap so that no two threads write to one cache line
    states: Pointer = None  # (count, cells) headers and totals
    logs: Pointer = None  # (count, room) headers and totals. The header is the segment, and the total's rows
    room: int = 0
    lengths: Pointer = None


def chunk_count(device: Device, ids: Ids, threads: int) -> int:
    """Each chunk more shortens the pass, and lengthens the replay by half a run for each segment."""
    if threads == 1 or not (_FEWEST_ROWS <= ids.count <= MOST_ROWS):
        return 1
    if not 0 < ids.bound * _FEWEST_ROWS_PER_SEGMENT <= ids.count:
        return 1
    return minimum(threads, device.trace.lookup(math.isqrt, ids.count // (ids.bound * RUN)))


def allocate(device: Device, ids: Ids, count: int, tally_bytes: int, total_bytes: int) -> Chunks:
    cells, size = ids.bound + CACHE_LINE, _entry_bytes(total_bytes)
    room = ids.bound * RUN + ids.count // count // RUN + 1  # each segment's single rows, and then whole runs
    tallies = device.zeros((count * HALVES, cells, tally_bytes), UINT8)
    states, logs = (device.empty((count, each, size), UINT8) for each in (cells, room))
    return Chunks(count, tallies, tally_bytes, cells, states, logs, room, device.empty((count,), INT64))


def _entry_bytes(total_bytes: int) -> int:
    """A power of two straddles no cache line, and is the quickest to index."""
    size = _HEADER_BYTES + total_bytes
    return 1 << (size - 1).bit_length() if size <= CACHE_LINE else size


def rows_of(ids: Any, part: Vec, parts: Vec) -> tuple[Vec, Vec]:
    return share.rule(part.target, ids.count, part, parts), share.rule(part.target, ids.count, part + 1, parts)


def tally_of(chunks: Any, half: Vec, segment: Vec) -> Memory:
    tally: Memory = chunks.tallies.shifted((half * chunks.cells + segment) * chunks.tally_bytes)
    return tally


class Logs:
    """Writes the steps after the count. `nothing` is a total of no terms."""

    def __init__(self, chunks: Any, ids: Any, nothing: Vec) -> None:
        self._chunks, self._ids, self._nothing = chunks, ids, nothing
        self._target, self._zero = nothing.target, ids.count.like(0)
        self._size = _entry_bytes(len(nothing) * nothing.dtype.itemsize)

    def _total(self, entry: Memory) -> Vec:
        return entry.shifted(self._zero + _HEADER_BYTES).load(self._zero, self._nothing.dtype, len(self._nothing))

    def _set_total(self, entry: Memory, total: Vec) -> None:
        entry.shifted(self._zero + _HEADER_BYTES).store(self._zero, total)

    def _entry(self, chunk: Vec, number: Vec) -> Memory:
        entry: Memory = self._chunks.logs.shifted((chunk * self._chunks.room + number) * self._size)
        return entry

    def write(self, chunk: Vec, id_type: DType, rows: Rows, added: Callable[[Vec, Vec, Vec], Vec]) -> Vec:
        """Do ``total = added(total, segment, rows.read(row))`` over a chunk. Return 1 if any id was too large."""
        target, zero, chunks, length = self._target, self._zero, self._chunks, self._target.variable(self._zero)
        states, bound = chunks.states.shifted(chunk * chunks.cells * self._size), self._ids.bound

        def field(state: Memory, number: int) -> Vec:
            return state.load(zero + number, UINT32, 1).astype(INT64)

        def rows_in_total(singles: Vec) -> Vec:
            return where(singles > 0, zero + 1, zero + RUN)

        def begin(state: Memory, singles: Vec) -> None:
            state.store(zero, joined(rows_in_total(singles), singles).astype(UINT32))
            self._set_total(state, self._nothing)

        def log(segment: Vec, count: Vec, total: Vec) -> None:
            entry = self._entry(chunk, length.value)
            entry.store(zero, joined(segment, count).astype(UINT32))
            self._set_total(entry, total)
            length.value += 1

        def add(row: Vec, segment: Vec, value: Vec) -> None:
            state = states.shifted(segment * self._size)
            left, total = state.load(zero + _ROWS_LEFT, UINT32, 1) - 1, added(self._total(state), segment, value)
            state.store(zero + _ROWS_LEFT, left)
            self._set_total(state, total)
            with target.when(left.equals(0), likely=False):
                log(segment, rows_in_total(singles := field(state, _SINGLES_LEFT)), total)
                begin(state, greater(singles - 1, 0))

        with target.counting(zero, bound) as segment:
            earlier = target.variable(zero)
            with target.counting(zero, chunk * HALVES) as half:
                earlier.value += field(tally_of(chunks, half, segment), 0)
            begin(states.shifted(segment * self._size), (0 - earlier.value) & (RUN - 1))
        faulty = over_rows(self._ids, id_type, zero, rows, None, add, rows_of(self._ids, chunk, chunks.count))
        with target.counting(zero, bound) as segment:
            state = states.shifted(segment * self._size)
            count = rows_in_total(field(state, _SINGLES_LEFT)) - field(state, _ROWS_LEFT)
            with target.when(count > 0):
                log(segment, count, self._total(state))
        chunks.lengths.store(chunk, length.value)
        return faulty

    def replay(self, add: Callable[[Vec, Vec, Vec], None]) -> None:
        """Do ``add(segment, rows, total)`` for each entry. None has rows of two runs."""
        target, zero, chunks = self._target, self._zero, self._chunks
        with (
            target.counting(zero, chunks.count) as chunk,
            target.counting(zero, chunks.lengths.load(chunk, INT64, 1)) as number,
        ):
            entry = self._entry(chunk, number)
            segment, rows = (entry.load(zero + k, UINT32, 1).astype(INT64) for k in range(2))
            add(segment, rows, self._total(entry))
