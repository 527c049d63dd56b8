"""Reads PyTorch's sparse tensors in stored order, without coalescing them, and makes sparse gradients."""

from typing import Any

import torch

from segred._ops.sparse.entries import Side


def read_sparse(a: torch.Tensor) -> tuple[torch.Tensor, str, Side, Side] | None:
    if a.layout == torch.strided:
        return None
    if a.ndim != 2 or a.dense_dim():
        raise ValueError(f"a must have two sparse axes and no others, not the shape {tuple(a.shape)}")
    height, width = a.shape
    if a.layout == torch.sparse_csr:
        values = a.values()
        sides = (
            Side("a.crow_indices()", a.crow_indices(), height, True),
            Side("a.col_indices()", a.col_indices(), width),
        )
    elif a.layout == torch.sparse_csc:
        values = a.values()
        sides = (
            Side("a.row_indices()", a.row_indices(), height),
            Side("a.ccol_indices()", a.ccol_indices(), width, True),
        )
    elif a.layout == torch.sparse_coo:
        values, (rows, columns) = a.values() if a.is_coalesced() else _StoredValues.apply(a), a._indices()
        sides = Side("a.indices()[0]", rows, height), Side("a.indices()[1]", columns, width)
    else:
        raise TypeError(f"a must have the layout sparse_coo, sparse_csr or sparse_csc, not {a.layout}")
    return values, "a.values()", *sides


class _StoredValues(torch.autograd.Function):
    """The values of an uncoalesced tensor, which PyTorch gives only without their gradient."""

    @staticmethod
    def forward(a: torch.Tensor) -> torch.Tensor:
        return a._values().clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        ctx.indices, ctx.shape = inputs[0]._indices(), inputs[0].shape

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        # Duplicates have equal gradients, and would add up in a sparse tensor. So each place gets that of its first.
        places, order = torch.add(ctx.indices[1], ctx.indices[0], alpha=ctx.shape[1]).sort(stable=True)
        firsts = order.masked_select(places.diff(prepend=places[:1] - 1) > 0)
        return coalesced(ctx.indices.index_select(1, firsts), gradient.index_select(0, firsts), ctx.shape)


def coalesced(indices: torch.Tensor, values: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=True, check_invariants=False)
