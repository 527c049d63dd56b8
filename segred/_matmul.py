"""A sparse matrix times a dense one, as a weighted sum of the dense one's rows."""

from typing import Any

from segred import _reductions, _scipy
from segred._arguments import require_factor_type
from segred._determinism import as_flag, is_deterministic
from segred._devices import as_array, backend_for, on_host
from segred._dtypes import native
from segred._engine import Grouping
from segred._matrices import Matrix
from segred._pattern import permuted
from segred._reductions import Layout


def sparse_dense_matmul(
    a: Any,
    b: Any,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
    *,
    deterministic: bool | None = None,
    validate: bool = True,
) -> Any:
    """Return ``a @ b`` for a sparse `a` and a dense `b`.

    Args:
        a: A `CSR`, a `COO`, or a SciPy sparse matrix of any format. SciPy's are checked, and sorted if need be, at
            every call. Its values are converted to the type that `b` is summed in.
        b: A matrix or a vector. The work runs where it lives.
        adjoint_a: Use the conjugate transpose of `a`.
        adjoint_b: Use the conjugate transpose of `b`, which for a vector is its conjugate.
        deterministic: If true, each element is its entries' products, in stored order, summed as a segment is.
        validate: If false, a SciPy matrix's indices go unchecked, and one out of range drops its entry or
            selects a row of zeros.

    Returns:
        An array of the kind, rank and dtype of `b` (int64 for bools).

    >>> a = segred.COO(([1.0, 2.0, 4.0], [0, 0, 1], [2, 0, 2]), shape=(2, 3))
    >>> segred.sparse_dense_matmul(a, [[1.0, 0.0], [0.0, 1.0], [10.0, 20.0]])
    array([[12., 20.],
           [40., 80.]])
    """
    deterministic, validate = is_deterministic(deterministic), as_flag(validate, "validate")
    adjoint_a, adjoint_b = as_flag(adjoint_a, "adjoint_a"), as_flag(adjoint_b, "adjoint_b")
    values, pattern = (a._values, a._pattern) if isinstance(a, Matrix) else _scipy.entries_of(a, validate)
    b = given_b = as_array(b, "b")
    if len(b.shape) not in (1, 2):
        raise ValueError(f"b must be 1-D or 2-D, not of shape {b.shape}")
    b, (height, inner) = b.transpose() if adjoint_b else b, pattern.shape[:: -1 if adjoint_a else 1]
    if b.shape[0] != inner:
        raise ValueError(
            f"a of shape {pattern.shape} and b of shape {given_b.shape} have the inner dimensions {inner} and "
            f"{b.shape[0]}, with {adjoint_a=} and {adjoint_b=}"
        )
    require_factor_type("a", values.dtype, "b", b.dtype)

    # A sort that is kept pays from the second product on. The atomic kernels need none.
    sorts = isinstance(a, Matrix) and (deterministic or on_host(b)) and all(b.shape[1:])
    # This queues work on a's stream, so it comes before b's stream is made to wait for that one.
    by, indices, order = pattern.sorted_walk(adjoint_a) if sorts else pattern.stored_walk(adjoint_a)
    with backend_for({"b": b, "a": values}, deterministic) as backend:
        by = backend.adopt(by) if isinstance(by, Grouping) else by._replace(values=backend.integers(by.values))
        if order is not None:
            values = permuted(backend, values, order, keep=False)
        if adjoint_a and values.dtype.kind == "c":
            values = backend.conjugate(values)
        b, indices = backend.narrowed(b, 0, backend.integers(indices))
        if adjoint_b and b.dtype.kind == "c":
            b = backend.conjugate(b)
        layout = Layout(b, indices, values, (), values.shape, b.shape[1:])
        reduction, subject = _reductions.plan("sum", native(b.dtype)), f"the product's {height} rows"
        return _reductions.compute(backend, reduction, layout, by, subject)
