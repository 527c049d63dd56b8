"""The constants that choose among the CUDA kernels and share out their work. None changes a deterministic result.

They come from counts and from the machine code, not from timings. ``python -m bench --sweep`` times other values.
Plans and kernels keep those that they were made with.
"""

from dataclasses import dataclass


@dataclass(slots=True)
class Tuning:
    # Sizes of blocks are multiples of 32.
    wide_threads: int = 128
    wide_threads_per_sm: int = 384  # tiles shrink until there are this many
    wide_least_tile: int = 8  # in run keys, as is the next
    wide_most_tile: int = 128  # at most RUN, so that only a tile's first and last runs can belong to long segments
    wide_most_pieces: int = 4  # loads for each row, where a row's alignment allows only short ones. 1, 2 or 4
    partials_in_flight: int = 16  # as one thread merges the results of runs

    narrow_threads: int = 256
    narrow_staged_bytes: int = 24 << 10
    most_windows: int = 15  # of RUN keys, in the tile of a narrow fold or a softmax

    softmax_most_width: int = 16
    softmax_mean_length: int = 64  # of the segments, at most
    softmax_threads: int = 256
    softmax_staged_bytes: int = 40 << 10  # at least 16 KiB
    softmax_long_threads: int = 64  # for each run of a long segment
    softmax_long_blocks_per_sm: int = 8

    sort_threads: int = 512  # at most 512, for the counters to fit in shared memory
    sort_ids_per_thread: int = 16  # even, and at most 8,192 for a block
    sort_bucket_percent: int = 75  # of a tile, that an average bucket may fill
    sort_most_unscanned: int = 16  # tiles
    sort_most_blocks: int = 1024

    atomic_threads: int = 256
    atomic_batch: int = 4
    atomic_blocks_per_sm: int = 4
    atomic_cache_slots: int = 2048  # in each block. A power of two, up to 2,048
    atomic_narrow_strip: int = 8  # sorted rows for each thread. A short strip keeps the reads of narrow rows close
    atomic_wide_strip: int = 32
    orderless_row_bytes: int = 32  # up to which atomics serve a deterministic fold whose order changes no bit
    sort_bytes_per_id: int = 40  # what a sort is taken to move, when it is weighed against widened atomic totals

    walk_threads: int = 128
    walk_rows: int = 4  # of pixels, for each warp
    walk_most_depth: int = 4
    walk_most_boxes: int = 4096  # since each warp looks at them all
    walk_tests_per_sample: int = 16  # of a box against a tile, that cost as much as sorting a sample's taps

    gather_threads: int = 256
    gather_batch: int = 4
    sample_threads: int = 128
    map_threads: int = 256
    group_threads: int = 256
    group_ids_per_thread: int = 8
    group_longest_gap: int = 32  # of empty segments, that one thread fills in


tuning = Tuning()
