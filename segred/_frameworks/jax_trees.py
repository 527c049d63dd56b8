"""Makes `Segments`, `CSR` and `COO` pytrees. JAX may replace their arrays, so rebuilt ones are not trusted."""

import functools
from typing import Any

import jax
import numpy as np

from segred._api.matrices import COO, CSR, Matrix
from segred._api.segments import Segments

# Along a much longer axis, a sort's offsets would dwarf the matrix.
_MOST_ROWS_PER_ENTRY, _FEW_ROWS = 8, 1 << 20


def _flatten_matrix(a: Matrix) -> tuple[Any, Any]:
    # What a compiled product sorts is lost, so both sorts go in with the matrix.
    if (
        a._trusted
        and isinstance(a.values, jax.Array | np.ndarray)
        and max(a.shape) <= _MOST_ROWS_PER_ENTRY * a.nnz + _FEW_ROWS
    ):
        a._entries().prepared(0, sorts=True).prepared(1, sorts=True)
    return (a.values, tuple(a._sides)), a.shape


def _unflatten_matrix(kind: type[Matrix], shape: tuple[int, ...], leaves: Any) -> Matrix:
    return kind._of(leaves[0], shape, list(leaves[1]), trusted=False)


for _kind in (CSR, COO):
    jax.tree_util.register_pytree_node(_kind, _flatten_matrix, functools.partial(_unflatten_matrix, _kind))
jax.tree_util.register_pytree_node(
    Segments,
    lambda segments: (segments._arrays, (segments.shape, segments.num_segments)),
    lambda sizes, arrays: Segments._of(tuple(arrays), sizes[0], sizes[1], trusted=False),
)
