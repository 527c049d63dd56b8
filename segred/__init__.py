"""Segment reductions, sparse matmul and image sampling with the same bits on every run, on CPU and GPU."""

from segred import cuda, testing
from segred._interop.vjp import vjp
from segred._ops.crop import crop_and_resize, crop_and_resize_grad_boxes, crop_and_resize_grad_image
from segred._ops.grid_sample import grid_sample
from segred._ops.reduce.indexing import bincount, gather, unique_segment_sum
from segred._ops.reduce.ordinal import (
    segment_count,
    segment_cumsum,
    segment_first,
    segment_last,
    unsorted_segment_count,
    unsorted_segment_cumsum,
    unsorted_segment_first,
    unsorted_segment_last,
)
from segred._ops.reduce.segment import (
    segment_max,
    segment_mean,
    segment_min,
    segment_prod,
    segment_sqrt_n,
    segment_sum,
    unsorted_segment_max,
    unsorted_segment_mean,
    unsorted_segment_min,
    unsorted_segment_prod,
    unsorted_segment_sqrt_n,
    unsorted_segment_sum,
)
from segred._ops.reduce.selected import (
    sparse_segment_max,
    sparse_segment_mean,
    sparse_segment_min,
    sparse_segment_sqrt_n,
    sparse_segment_sum,
)
from segred._ops.roi_align import roi_align
from segred._ops.scatter.along_axis import scatter_reduce, take_along_axis
from segred._ops.segments import Segments
from segred._ops.sparse.matmul import sparse_dense_matmul
from segred._ops.sparse.matrices import COO, CSR
from segred._ops.stack import stack, unstack
from segred._ops.statistics.segment import (
    segment_argmax,
    segment_argmin,
    segment_log_softmax,
    segment_logsumexp,
    segment_softmax,
    segment_std,
    segment_var,
    unsorted_segment_argmax,
    unsorted_segment_argmin,
    unsorted_segment_log_softmax,
    unsorted_segment_logsumexp,
    unsorted_segment_softmax,
    unsorted_segment_std,
    unsorted_segment_var,
)
from segred._runtime.dispatch import deterministic_mode, to_numpy

__version__ = "0.2.0"

__all__ = [
    "COO",
    "CSR",
    "Segments",
    "bincount",
    "crop_and_resize",
    "crop_and_resize_grad_boxes",
    "crop_and_resize_grad_image",
    "cuda",
    "deterministic_mode",
    "gather",
    "grid_sample",
    "roi_align",
    "scatter_reduce",
    "segment_argmax",
    "segment_argmin",
    "segment_count",
    "segment_cumsum",
    "segment_first",
    "segment_last",
    "segment_log_softmax",
    "segment_logsumexp",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_softmax",
    "segment_sqrt_n",
    "segment_std",
    "segment_sum",
    "segment_var",
    "sparse_dense_matmul",
    "sparse_segment_max",
    "sparse_segment_mean",
    "sparse_segment_min",
    "sparse_segment_sqrt_n",
    "sparse_segment_sum",
    "stack",
    "take_along_axis",
    "testing",
    "to_numpy",
    "unique_segment_sum",
    "unsorted_segment_argmax",
    "unsorted_segment_argmin",
    "unsorted_segment_count",
    "unsorted_segment_cumsum",
    "unsorted_segment_first",
    "unsorted_segment_last",
    "unsorted_segment_log_softmax",
    "unsorted_segment_logsumexp",
    "unsorted_segment_max",
    "unsorted_segment_mean",
    "unsorted_segment_min",
    "unsorted_segment_prod",
    "unsorted_segment_softmax",
    "unsorted_segment_sqrt_n",
    "unsorted_segment_std",
    "unsorted_segment_sum",
    "unsorted_segment_var",
    "unstack",
    "vjp",
]
