"""A stable radix sort of ids, over only the bits that the segment count needs.

Up to about a million segments, one pass makes buckets by the top digit and a second finishes each. The places of its
digits are then the segments' offsets. More bits take more passes over one bucket, the lowest digit first.
"""

from segred._core.arrays import Array
from segred._core.dtypes import INT32, INT64, UINT8, position_type
from segred._core.records import Grouping, Ids
from segred._core.tracing import ceil_div, maximum, minimum
from segred.cuda._launch import Launcher
from segred.cuda._sort_pass import DIGIT_BITS, MOST_DIGITS, Digit, Pass, Sorted, sort_pass, tile_size
from segred.cuda._tuning import tuning

_WHOLE_DIGIT = (2 << DIGIT_BITS) - 1


def finds_offsets(ids: Ids) -> bool:
    return ids.bound < (MOST_DIGITS - 1) << DIGIT_BITS


def group(device: Launcher, ids: Ids, payload: Array | None) -> Grouping:
    """Sort ids that `finds_offsets` takes. The order is the payload, or else positions, with the dropped ones last."""
    position, id_bytes = position_type(ids.count), ids.values.dtype.itemsize
    offsets, items = device.empty((ids.bound + 1,), position), _items(device, ids, payload)
    last = Sorted(items, offsets=offsets, offset_count=ids.bound + 1)
    if ids.bound < MOST_DIGITS:
        sort_pass(device, ids, Pass(Digit(0, _WHOLE_DIGIT, ids.bound + 1), id_bytes), payload, last)
        return Grouping(offsets, items, ids.bound)

    # The fewer the buckets, the longer the runs that the first pass writes. But each should fit in a tile.
    filled = tile_size(INT32, items.dtype) * tuning.sort_bucket_percent // 100
    fitting = (ids.bound * filled // (2 * ids.count + 1)).bit_length()
    low_bits = maximum(minimum(fitting, DIGIT_BITS), (ids.bound // (MOST_DIGITS - 1)).bit_length())
    buckets, key_bytes = (ids.bound >> low_bits) + 1, ceil_div(low_bits, 8)
    keys, starts = device.empty((ids.count, key_bytes), UINT8), device.empty((buckets + 1,), position)
    first = Sorted(_items(device, ids, payload), keys, key_bytes, starts, buckets + 1, device.zeros((1,), INT64))
    sort_pass(device, ids, Pass(Digit(low_bits, _WHOLE_DIGIT, buckets + 1), id_bytes), payload, first)
    within = Pass(Digit(0, (1 << low_bits) - 1, 1 << low_bits), key_bytes, buckets, starts, first.has_large)
    sort_pass(device, ids._replace(values=keys), within, first.items, last)
    return Grouping(offsets, items, ids.bound)


def sort(device: Launcher, ids: Ids, payload: Array | None) -> tuple[Ids, Array]:
    """Return the sorted ids, those out of range as `ids.bound`; and the payload, or else positions, in that order."""
    key_type, bits = position_type(ids.bound), (ids.bound | 1).bit_length()
    passes = int(ceil_div(bits, DIGIT_BITS))
    digit_bits = ceil_div(bits, passes)
    # Passes alternate between two pairs of buffers.
    buffers = [(_items(device, ids, payload), device.empty((ids.count,), key_type)) for _ in range(2)]
    for done in range(passes):
        digit, (items, keys) = Digit(done * digit_bits, (1 << digit_bits) - 1, 1 << digit_bits), buffers[done % 2]
        to = Sorted(items, keys, key_type.itemsize)
        sort_pass(device, ids, Pass(digit, ids.values.dtype.itemsize), payload, to)
        ids, payload = ids._replace(values=keys), items
    return ids._replace(ascending=True), items


def _items(device: Launcher, ids: Ids, payload: Array | None) -> Array:
    return device.empty((ids.count,), position_type(ids.count) if payload is None else payload.dtype)
