"""The training steps of `bench/models.py`. Each returns its first step's result, for the contestants to agree on."""

from collections.abc import Callable, Iterable

import torch
from torch.nn import functional
from torch_geometric import nn

import segred

from ..models import GraphNetwork, Table, Uncoalesced
from ..peers import Call, Peer
from .with_torch import tensor_of

_HEADS, _CLASSES = 8, 7


def _training(
    forward: Callable[[], torch.Tensor], loss: Callable[..., torch.Tensor], optimizer: torch.optim.Optimizer
) -> Call:
    results: list[torch.Tensor] = []

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss(out := forward()).backward()
        optimizer.step()
        results[:] = results or [out.detach()]
        return results[0]

    return step


def _sgd(forward: Callable[[], torch.Tensor], parameters: Iterable[torch.Tensor]) -> Call:
    return _training(forward, lambda out: out.square().mean(), torch.optim.SGD(parameters, 0.1))


def graph_network(case: GraphNetwork, peer: Peer) -> Call:
    features, edges, labels = (tensor_of(each, peer) for each in case.inputs())
    torch.manual_seed(0)
    layer, heads = getattr(nn, f"{case.layer}Conv"), _HEADS if case.layer == "GAT" else 1
    first = layer(case.features, case.hidden // heads, **{"heads": heads} if heads > 1 else {})
    layers = torch.nn.ModuleList([first, layer(case.hidden, _CLASSES)]).to(peer.device)
    return _training(
        lambda: layers[1](layers[0](features, edges).relu(), edges),
        lambda out: functional.cross_entropy(out, labels),
        torch.optim.Adam(layers.parameters()),
    )


def embedding_bag(case: Table, peer: Peer) -> Call:
    table, indices, _, offsets = (tensor_of(each, peer) for each in case.inputs())
    bag = torch.nn.EmbeddingBag.from_pretrained(table.clone(), freeze=False, mode="sum", sparse=True)
    return _sgd(lambda: bag(indices, offsets), bag.parameters())


def sparse_segment_sum(case: Table, peer: Peer) -> Call:
    table, indices, ids, _ = (tensor_of(each, peer) for each in case.inputs())
    table = torch.nn.Parameter(table.clone())
    return _sgd(lambda: segred.sparse_segment_sum(table, indices, ids, case.bags, sparse_grad=True), [table])


def coo_gradient(case: Uncoalesced, peer: Peer, coalesces: bool) -> Call:
    indices, values, b = (tensor_of(each, peer) for each in case.inputs())
    a = torch.sparse_coo_tensor(indices, values, (case.side, case.side), check_invariants=False, requires_grad=True)
    return lambda: torch.autograd.grad(segred.sparse_dense_matmul(a.coalesce() if coalesces else a, b), a, b)[
        0
    ].values()
