"""PyTorch."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..cases import Bags, Case, Matmul, Reduction, Softmax, Training
from ..peers import Call, Peer

torch.utils.deterministic.fill_uninitialized_memory = False


def tensor_of(array: Any, peer: Peer) -> torch.Tensor:
    if peer.device == "cuda" and not torch.cuda.is_available():
        raise NotImplementedError("PyTorch has no GPU")
    if array.dtype.name == "bfloat16":
        return tensor_of(array.view(np.int16), peer).view(torch.bfloat16)
    return torch.from_numpy(array).to(peer.device)


def _in_mode(call: Call, peer: Peer) -> Call:
    def in_mode() -> Any:
        torch.use_deterministic_algorithms(True)
        try:
            return call()
        finally:
            torch.use_deterministic_algorithms(False)

    return in_mode if peer.deterministic else call


def _scatter(operation: str, data: torch.Tensor, ids: torch.Tensor, segments: int) -> torch.Tensor:
    shape, column = (segments, *data.shape[1:]), (-1, *[1] * (data.ndim - 1))
    if operation == "max":
        lowest = data.new_full(shape, torch.finfo(data.dtype).min)
        return lowest.scatter_reduce_(0, ids.view(column).expand_as(data), data, "amax")
    total = data.new_zeros(shape).index_add_(0, ids, data)
    if operation == "sum":
        return total
    return total / data.new_zeros(segments).index_add_(0, ids, data.new_ones(len(ids))).clamp(min=1).view(column)


def reduction(case: Reduction, peer: Peer) -> Call:
    data, ids = (tensor_of(each, peer) for each in case.inputs())
    if case.spread == "sorted" and peer.deterministic:
        offsets = torch.searchsorted(ids, torch.arange(case.segments + 1, dtype=ids.dtype, device=ids.device))
        return lambda: torch.segment_reduce(data, case.operation, offsets=offsets, unsafe=True, initial=0)
    # The CPU's quick path, and scatter_reduce, take only int64.
    ids = ids.long() if peer.device == "cpu" or case.operation == "max" else ids
    return _in_mode(lambda: _scatter(case.operation, data, ids, case.segments), peer)


def bags(case: Bags, peer: Peer) -> Call:
    table, indices, ids = case.inputs()
    starts = np.searchsorted(ids, np.arange(case.bags)).astype(np.int32)
    table, indices, starts = (tensor_of(each, peer) for each in (table, indices, starts))
    return _in_mode(lambda: torch.nn.functional.embedding_bag(indices, table, starts, mode="sum"), peer)


def matmul(case: Matmul, peer: Peer) -> Call:
    a, b = case.for_peers()
    dense = tensor_of(b, peer)
    with warnings.catch_warnings(action="ignore"):
        tensor = torch.sparse_csr_tensor(*(tensor_of(each, peer) for each in (a.indptr, a.indices, a.data)), a.shape)
    return _in_mode(lambda: tensor @ dense, peer)


def backward_of(forward: Callable[..., torch.Tensor], case: Case, peer: Peer) -> Call:
    """The call returns the forward result and the gradient, so that both are checked."""
    primal, *ids, cotangent = (tensor_of(each, peer) for each in case.inputs())
    arguments = primal.requires_grad_(), *(each.long() for each in ids)
    return lambda: (out := forward(*arguments), *torch.autograd.grad(out, primal, cotangent))


def training(case: Training, peer: Peer) -> Call:
    def forward(nodes: torch.Tensor, sources: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return _scatter(case.operation, nodes.index_select(0, sources), targets, case.nodes)

    return _in_mode(backward_of(forward, case, peer), peer)


def softmax(case: Softmax, peer: Peer) -> Call:
    def forward(scores: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        powers = (scores - _scatter("max", scores.detach(), ids, case.nodes).index_select(0, ids)).exp()
        return powers / _scatter("sum", powers, ids, case.nodes).index_select(0, ids)

    return _in_mode(backward_of(forward, case, peer), peer)
