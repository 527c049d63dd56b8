"""Where an id's search for a slot of a hash table begins. Both backends compile this."""

from numba import int64, uint64


def hash_slot(key: int, bits: int) -> int:
    """Mix twice, so that ids in any arithmetic progression spread evenly."""
    mixed = uint64(key) * uint64(0x9E3779B97F4A7C15)
    return int64((mixed ^ (mixed >> uint64(32))) * uint64(0xD6E8FEB86659FD93) >> uint64(64 - bits))
