"""Copies selected rows, in the widest pieces that their alignment allows, or dots pairs of them."""

import functools

from segred._codegen.fold import Variant, fold_arithmetic, gather_types, variant_for
from segred._codegen.row_dot import DotVariant, Sharing, dot_step, dot_variant, subwarp_sharing
from segred._core.arrays import Array
from segred._core.dtypes import DType
from segred._core.layout import reshaped, with_readable_rows
from segred._core.records import Pointer, Terms, index_rule, with_data
from segred._core.tracing import ceil_div, common_power_of_two
from segred.cuda._check import claim_if_narrow
from segred.cuda._fold_wide import widest_vector
from segred.cuda._intrinsics import GPU, quotient, registers, report_fault
from segred.cuda._jit import Kernel, kernel
from segred.cuda._launch import Launcher
from segred.cuda._numba import cuda
from segred.cuda._tuning import tuning


def as_table(device: Launcher, array: Array, axis: int, indices: Array, outer: int, width: int) -> tuple[Array, Array]:
    """Return an array as the (outer, rows, width) data of terms, and indices that select the same rows from that."""
    return reshaped(device, array, (outer, array.shape[axis], width)), indices


def rows(device: Launcher, terms: Terms, dtype: DType, rule: str | None = None) -> Array:
    """Return the (outer, count, width) terms themselves, or with a `rule` its results, as on the CPU."""
    out, terms = device.empty((terms.outer, terms.count, terms.width), dtype), _readable(device, terms)
    fold = gather_types(terms, dtype)
    vector_width = widest_vector(fold, terms)
    compiled = gather_kernel(variant_for(fold, terms, vector_width)._replace(rule=rule))
    pieces = out.size // vector_width
    check = None if terms.indices is None else claim_if_narrow(device, terms, index_rule(terms))
    device.launch(compiled, ceil_div(pieces, compiled.threads * tuning.gather_batch), terms, out, pieces, check)
    return out


def _readable(device: Launcher, terms: Terms) -> Terms:
    return with_data(terms, with_readable_rows(device, terms.data))


@functools.cache
def gather_kernel(variant: Variant) -> Kernel:
    ops, vector_width = fold_arithmetic(GPU, variant), variant.vector_width
    threads, each = tuning.gather_threads, tuning.gather_batch
    declare_batch = registers(ops.results, each)

    @kernel(threads, variant)
    def gather_rows(terms: Terms, out: Pointer, pieces: int, flag: Pointer) -> None:
        first, batch, faulty = cuda.blockIdx.x * (threads * each) + cuda.threadIdx.x, declare_batch(), False
        for k in range(each):
            at = min(first + k * threads, pieces - 1) * vector_width
            out_row = quotient(at, terms.width) if terms.width > 1 else at
            outer_index = quotient(out_row, terms.count) if terms.outer > 1 else 0
            item = out_row - outer_index * terms.count
            row = ops.find_row(terms, item)
            faulty |= row < 0
            batch[k] = ops.selected(terms, outer_index, item, row, at - out_row * terms.width)
        for k in range(each):
            if first + k * threads < pieces:
                ops.store(out, (first + k * threads) * vector_width, batch[k])
        if faulty:
            report_fault(flag)

    return gather_rows


def row_dots(device: Launcher, left: Terms, right: Terms, groups: int, dtype: DType, exact: int) -> Array:
    """Return the (outer, count, groups) dots of equal shares of two rows, each by a subwarp."""
    out = device.empty((left.outer, left.count, groups), dtype)
    left = _readable(device, left)
    right = _readable(device, right)
    width, strides = left.width // groups, (left.outer_stride, left.row_stride, right.outer_stride, right.row_stride)
    vector_width = common_power_of_two(right.data.aligned_width(left.data.aligned_width(4)), width, *strides)
    sharing = Sharing(1) if exact else subwarp_sharing(width, vector_width)
    compiled = dot_kernel(dot_variant(left, right, dtype, exact, sharing))
    device.cover(compiled, out.size * sharing.subwarp, left, right, out, out.size, groups, width)
    return out


@functools.cache
def dot_kernel(variant: DotVariant) -> Kernel:
    step, subwarp = dot_step(GPU, variant), variant.sharing.subwarp

    @kernel(tuning.gather_threads // 2, variant)
    def dot_rows(left: Terms, right: Terms, out: Pointer, size: int, groups: int, width: int) -> None:
        at = quotient(cuda.grid(1), subwarp)
        if at < size:
            row = quotient(at, groups) if groups > 1 else at
            outer_index = quotient(row, left.count) if left.outer > 1 else 0
            item, lane = row - outer_index * left.count, cuda.threadIdx.x & (subwarp - 1)
            step(left, right, out, at, outer_index, item, (at - row * groups) * width, width, lane)

    return dot_rows
