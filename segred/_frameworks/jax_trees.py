"""Makes `Segments`, `CSR` and `COO` pytrees. JAX may replace their arrays, so rebuilt ones are not trusted."""

import functools
from typing import Any

import jax
import numpy as np

from segred._api.matrices import COO, CSR, Matrix
from segred._api.segments import Segments
from segred._frameworks.jax_types import outgrows, unnarrowed

# Along a much longer axis, a sort's offsets would dwarf the matrix.
_MOST_ROWS_PER_ENTRY, _FEW_ROWS = 8, 1 << 20


def _flatten_matrix(a: Matrix) -> tuple[Any, Any]:
    # What a compiled product sorts is lost, so both sorts go in with the matrix.
    sides = a._sides
    if (
        a._trusted
        and isinstance(a.values, jax.Array | np.ndarray)
        and max(a.shape) <= _MOST_ROWS_PER_ENTRY * a.nnz + _FEW_ROWS
    ):
        sides = a._entries(validate=False).prepared(0, sorts=True).prepared(1, sorts=True).kept or sides
    return (_whole(a.values), tuple(tuple(map(_whole, side)) for side in sides)), (a.shape, a._validated)


def _whole(leaf: Any) -> Any:
    """JAX would wrap a NumPy leaf's integers to 32 bits."""
    wraps = isinstance(leaf, np.ndarray) and outgrows(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))
    return unnarrowed(leaf) if wraps else leaf


def _unflatten_matrix(kind: type[Matrix], facts: tuple[tuple[int, ...], bool], leaves: Any) -> Matrix:
    return kind._of(leaves[0], facts[0], list(leaves[1]), trusted=False, validated=facts[1])


for _kind in (CSR, COO):
    jax.tree_util.register_pytree_node(_kind, _flatten_matrix, functools.partial(_unflatten_matrix, _kind))
jax.tree_util.register_pytree_node(
    Segments,
    lambda segments: (segments._arrays, (segments.shape, segments.num_segments, segments._validated)),
    lambda facts, arrays: Segments._of(tuple(arrays), facts[0], facts[1], trusted=False, validated=facts[2]),
)
