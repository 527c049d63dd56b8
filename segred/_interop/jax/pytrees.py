"""Makes `Segments`, `CSR` and `COO` pytrees. JAX may replace their arrays, so rebuilt ones are not trusted."""

import functools
from typing import Any

import jax
import numpy as np

from segred._core.arrays import Shape
from segred._core.dtypes import position_type
from segred._interop.jax.dtypes import outgrows, unnarrowed
from segred._ops.frozen import HeldIds
from segred._ops.segments import OffsetsToIds, Segments
from segred._ops.sparse.matrices import COO, CSR, Matrix
from segred._runtime.dispatch import apply, placed_like
from segred._runtime.ids import Rule
from segred._runtime.operands import wrap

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
        sides = a._entries(validate=False).prepared(0, sorts=True).prepared(1, sorts=True).held or sides
    return (_whole(a.values), tuple(tuple(map(_whole, side.arrays)) for side in sides)), (a.shape, a._validated)


def _whole(leaf: Any) -> Any:
    """JAX would wrap a NumPy leaf's integers to 32 bits."""
    wraps = isinstance(leaf, np.ndarray) and outgrows(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))
    return unnarrowed(leaf) if wraps else leaf


def _unflatten_matrix(kind: type[Matrix], facts: tuple[tuple[int, ...], bool], leaves: Any) -> Matrix:
    return kind._of(leaves[0], facts[0], [HeldIds(*side) for side in leaves[1]], trusted=False, validated=facts[1])


def _flatten_segments(segments: Segments) -> tuple[Any, Any]:
    # All have the same leaves, so that several can be stacked.
    values, offsets, order, _ = segments._held.arrays
    if segments._trusted and (values is None or order is None):
        ids = segments._ids(Rule("segments"))
        values = apply(OffsetsToIds(ids)).raw if values is None else values
        if order is None:
            order = placed_like(wrap(np.arange(ids.size, dtype=position_type(ids.size))), ids.given).raw
    return (values, offsets, order), (segments.shape, segments.num_segments, segments._validated)


def _unflatten_segments(facts: tuple[Shape, int, bool], leaves: Any) -> Segments:
    return Segments._of(HeldIds(*leaves), facts[0], facts[1], trusted=False, validated=facts[2])


for _kind in (CSR, COO):
    jax.tree_util.register_pytree_node(_kind, _flatten_matrix, functools.partial(_unflatten_matrix, _kind))
jax.tree_util.register_pytree_node(Segments, _flatten_segments, _unflatten_segments)
