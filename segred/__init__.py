"""Segment reductions with the same bits on every run, on CPU and GPU."""

from segred import cuda
from segred._determinism import deterministic_mode
from segred._devices import to_numpy
from segred._segments import Segments
from segred._sorted import segment_max, segment_mean, segment_min, segment_prod, segment_sqrt_n, segment_sum
from segred._sparse import sparse_segment_mean, sparse_segment_sqrt_n, sparse_segment_sum
from segred._unsorted import (
    unsorted_segment_max,
    unsorted_segment_mean,
    unsorted_segment_min,
    unsorted_segment_prod,
    unsorted_segment_sqrt_n,
    unsorted_segment_sum,
)

__version__ = "0.1.0"

__all__ = [
    "Segments",
    "cuda",
    "deterministic_mode",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_sqrt_n",
    "segment_sum",
    "sparse_segment_mean",
    "sparse_segment_sqrt_n",
    "sparse_segment_sum",
    "to_numpy",
    "unsorted_segment_max",
    "unsorted_segment_mean",
    "unsorted_segment_min",
    "unsorted_segment_prod",
    "unsorted_segment_sqrt_n",
    "unsorted_segment_sum",
]
