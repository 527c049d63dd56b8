"""A sparse matrix times a dense one, as a weighted sum of the dense one's rows."""

import sys
from typing import Any

import numpy as np

from segred._core.dtypes import BOOL, FLOAT32, DType, is_half, is_integral, native
from segred._ops.pointwise import data_for, mapped, weights_for
from segred._ops.reduce.folds import sum_type
from segred._ops.reduce.primitives import Gather, Reduce
from segred._ops.sparse.entries import Entries, entries_from, read_scipy
from segred._ops.sparse.matrices import Matrix
from segred._runtime.adapters import Operand, adapter_of
from segred._runtime.arguments import Validate, as_dtype, as_validate
from segred._runtime.dispatch import apply, entry, resolve_mode
from segred._runtime.operands import as_flag, as_operand, require_together


@entry
def sparse_dense_matmul(
    a: Any,
    b: Any,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
    *,
    dtype: Any = None,
    exact: bool = False,
    deterministic: bool | None = None,
    validate: Validate = True,
) -> Any:
    """Return ``a @ b`` for a sparse `a` and a dense `b`.

    Args:
        a: A `CSR`, a `COO`, or a sparse matrix of SciPy, CuPy or PyTorch. Those are checked, and sorted if need
            be, at every call. Its values are converted to the type that the result is summed in.
        b: A vector, a matrix, or a batch of matrices of shape (..., k, n). The work runs where it lives.
        adjoint_a: Use the conjugate transpose of `a`.
        adjoint_b: Use the conjugate transpose of each matrix of `b`, or the conjugate of a vector.
        dtype: The type that `b` is converted to, and that of the result. By default it is that of `b`; but if `b`
            holds integers, or only `a` is complex, the two types are promoted as in SciPy.
        exact: If true, each element is the true sum of its entries' rounded products, rounded once.
        deterministic: If true, each element is its entries' products, in stored order, summed as a segment is.
        validate: If false, another library's matrix, or one that JAX has rebuilt, goes unchecked. An index out of
            range then drops its entry or selects a row of zeros.

    Returns:
        An array of the kind and rank of `b`.

    >>> a = segred.COO(([1.0, 2.0, 4.0], [0, 0, 1], [2, 0, 2]), shape=(2, 3))
    >>> segred.sparse_dense_matmul(a, [[1.0, 0.0], [0.0, 1.0], [10.0, 20.0]])
    array([[12., 20.],
           [40., 80.]])
    """
    adjoint_a, adjoint_b = as_flag(adjoint_a, "adjoint_a"), as_flag(adjoint_b, "adjoint_b")
    entries, b = _entries(a, as_validate(validate)), as_operand(b, "b")
    if not b.shape:
        raise ValueError("b must be a vector, a matrix or a batch of matrices, not of shape ()")
    batch_axes = max(len(b.shape) - 2, 0)
    shape, axis, values = (entries.rows.known_bound, entries.columns.known_bound), int(adjoint_a), entries.values
    inner, b_inner = shape[1 - axis], b.shape[-1 if adjoint_b else batch_axes]
    if inner != b_inner:
        raise ValueError(
            f"a of shape {shape} and b of shape {b.shape} have the inner dimensions {inner} and {b_inner}, "
            f"with {adjoint_a=} and {adjoint_b=}"
        )
    out = _product_type(values.dtype, b.dtype) if dtype is None else as_dtype(dtype)
    require_together({"b": b, "a": values})
    setting = resolve_mode(deterministic, [b, values], exact=exact)

    # A sort that is kept pays from the second product on. The atomic kernels need none.
    sorts = b.size > 0 and (setting is not False or not b.is_on_gpu())
    entries = entries.prepared(axis, sorts, b.size // (inner or 1) * out.itemsize)
    if not (b.is_concrete() and values.is_concrete()):  # gradients go the other way
        entries = entries.prepared(1 - axis, sorts and not b.is_concrete())
    elif sorts:
        entries = entries.in_order(axis)
    by, rows = (entries.columns, entries.rows) if adjoint_a else (entries.rows, entries.columns)
    values = weights_for(_conjugate(entries.values) if adjoint_a else entries.values, "a", out)
    b, selects = b.transpose() if adjoint_b else b, True
    if adjoint_b and b.dtype.kind == "c" and native(b.dtype) == out and values.size < inner:
        b, selects = (
            apply(Gather(b, None, rows, batch_axes, out, deterministic=setting)),
            False,
        )  # fewer rows to conjugate
    b = data_for(_conjugate(b) if adjoint_b else b, "b", out)
    values, rows_of_b = values.reshape((1,) * batch_axes + values.shape), rows if selects else None
    return apply(Reduce("sum", b, out, values, rows_of_b, by=by, axis=batch_axes, deterministic=setting)).raw


def _product_type(a: DType, b: DType) -> DType:
    if not is_integral(b) and (b.kind == "c" or a.kind != "c"):
        return native(b)
    if b == BOOL and is_integral(a):  # such a product counts
        return sum_type(a)
    return np.result_type(*(FLOAT32 if is_half(native(each)) else each for each in (a, b)))  # SciPy has no half types


def _entries(a: Any, validate: Validate) -> Entries:
    if isinstance(a, Matrix):
        return a._entries(validate)
    is_scipy = any(
        module and module.issparse(a) for module in map(sys.modules.get, ("scipy.sparse", "cupyx.scipy.sparse"))
    )
    adapter = adapter_of(a)
    parts = read_scipy(a) if is_scipy else adapter.read_sparse(a) if adapter else None
    if parts is not None:
        values, name, rows, columns = parts
        return entries_from(values, name, rows, columns, "sparse_dense_matmul", validate)
    raise TypeError(
        f"a must be a segred.CSR or COO, or a sparse matrix of SciPy, CuPy or PyTorch, not {type(a).__name__}"
    )


def _conjugate(x: Operand) -> Operand:
    return mapped("conjugate", x) if x.dtype.kind == "c" else x
