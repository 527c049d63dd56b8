"""PyG's layers, unchanged."""

import pytest
import torch

import segred.torch
from segred.testing import fingerprint

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")]
NODES, EDGES, WIDTH = 40, 900, 8
AGGREGATORS = {"aggregators": ["mean", "min", "max", "std"], "scalers": ["identity", "amplification"]}
LAYERS = {
    "GCNConv": {},
    "GATConv": {"heads": 2, "concat": False},
    "SAGEConv": {},
    "PNAConv": {**AGGREGATORS, "deg": torch.ones(9)},
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_the_pools_agree_with_pytorch_and_repeat(put, rng, outcomes, name):
    nn = pytest.importorskip("torch_geometric.nn")
    x, edges = put(rng.standard_normal((NODES, WIDTH), "float32"), True), put(rng.zipf(1.5, (2, EDGES)) % NODES)
    graphs = put(sorted(rng.integers(0, 3, NODES)))
    torch.manual_seed(0)
    layer = getattr(nn, name)(WIDTH, WIDTH, **LAYERS[name]).to(x.device)

    def step():
        nodes = layer(x, edges)
        pools = torch.cat([getattr(nn, f"global_{each}_pool")(nodes, graphs, 3) for each in ("add", "mean", "max")])
        return nodes, pools, *torch.autograd.grad(pools.square().mean(), [x, *layer.parameters()])

    wanted = step()
    with segred.torch.enable(x.device.type):
        runs = [step() for _ in range(3)]
    assert len(outcomes) > 3 * 6
    for got, want in zip(runs[0], wanted, strict=True):
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3 * want.abs().max().item() + 1e-5)
    assert len({tuple(map(fingerprint, run)) for run in runs}) == 1
