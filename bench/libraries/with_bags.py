"""PyTorch's `embedding_bag`, which with weights is a sparse product, and without them a reduction of grouped rows."""

import torch
from torch.nn.functional import embedding_bag

from ..cases import Matmul, Reduction
from ..peers import Call, Peer
from .with_torch import tensor_of


def matmul(case: Matmul, peer: Peer) -> Call:
    a, b = case.for_peers()
    values, indices, offsets, table = (tensor_of(each, peer) for each in (a.data, a.indices, a.indptr, b))
    options = {"mode": "sum", "per_sample_weights": values, "include_last_offset": True}
    return lambda: embedding_bag(indices, table.view(len(b), -1), offsets, **options).view(-1, *b.shape[1:])


def reduction(case: Reduction, peer: Peer) -> Call:
    """It groups the ids within the call, unless segred has a `Segments`."""
    if case.operation == "max":
        raise NotImplementedError("an empty bag's maximum is 0")
    data, ids = (tensor_of(each, peer) for each in case.inputs())
    if not (case.grouped or case.spread == "sorted") and case.width < 16:
        raise NotImplementedError("its sort alone takes several times as long as the other peers' sums")
    rows, bounds = (torch.arange(size, dtype=ids.dtype, device=ids.device) for size in (case.rows, case.segments + 1))

    def group() -> tuple[torch.Tensor, torch.Tensor]:
        ascending, order = (ids, rows) if case.spread == "sorted" else ids.sort(stable=True)
        return order.int(), torch.searchsorted(ascending, bounds, out_int32=True)

    kept = group() if case.grouped else None

    def call() -> torch.Tensor:
        order, offsets = kept or group()
        sums = embedding_bag(order, data.view(case.rows, -1), offsets, mode=case.operation, include_last_offset=True)
        return sums.view(-1, *case.row_shape)

    return call
