"""The fold order's bits show that segred did the adding."""

import numpy as np
import oracle
import pytest
import torch
from oracle import assert_same_bits, ids_of_lengths, near_one, wild
from torch.nn import functional

import segred

pytestmark = [
    pytest.mark.torch,
    pytest.mark.usefixtures("switch", "deterministic_algorithms"),
    pytest.mark.filterwarnings("ignore:.*(beta|deprecated):UserWarning"),
]
IDS, ROWS, WIDTH = ids_of_lengths([600, 0, 255, 256, 3], np.random.default_rng(0)).astype(np.int64), 5, 8


def expanded(ids):
    return ids[:, None].expand(-1, WIDTH)


def flat(ids):
    return ids[:, None] * WIDTH + torch.arange(WIDTH, device=ids.device)


SCATTERS = {
    "index_add": ("sum", lambda x, ids, v: x.index_add(0, ids, v)),
    "index_add_": ("sum", lambda x, ids, v: x.index_add_(-2, ids.int(), v)),
    "index_add, with alpha": ("sum", lambda x, ids, v: x.index_add_(0, ids, v / 4, alpha=4)),
    "index_add, with out": ("sum", lambda x, ids, v: torch.index_add(x, 0, ids, v, out=x.new_empty(0))),
    "index_add_ of a transpose": ("sum", lambda x, ids, v: x.T.index_add_(1, ids, v.T).T),
    "index_reduce": ("prod", lambda x, ids, v: x.index_reduce(0, ids, v, "prod")),
    "index_reduce_": ("mean", lambda x, ids, v: x.index_reduce_(0, ids, v, "mean")),
    "scatter_add": ("sum", lambda x, ids, v: x.scatter_add(0, expanded(ids), v)),
    "scatter_add_": ("sum", lambda x, ids, v: x.scatter_add_(0, expanded(ids).contiguous(), v)),
    "scatter_reduce": ("prod", lambda x, ids, v: x.scatter_reduce(0, expanded(ids), v, "prod")),
    "scatter_reduce_": ("mean", lambda x, ids, v: x.scatter_reduce_(0, expanded(ids), v, "mean")),
    "scatter_": ("sum", lambda x, ids, v: x.scatter_(0, expanded(ids), v, reduce="add")),
    "index_put": ("sum", lambda x, ids, v: x.index_put((ids - ROWS,), v, accumulate=True)),
    "index_put_": ("sum", lambda x, ids, v: x.index_put_((ids[:, None], flat(ids) % WIDTH), v, accumulate=True)),
    "put_": ("sum", lambda x, ids, v: x.put_(flat(ids) - ROWS * WIDTH, v, accumulate=True)),
    "put_ of a transpose": ("sum", lambda x, ids, v: x.T.contiguous().T.put_(flat(ids), v, accumulate=True)),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_a_scatter(put, rng, name):
    operation, scatter = SCATTERS[name]
    draw = near_one if operation == "prod" else wild
    base, values = draw(rng, (ROWS, WIDTH)), draw(rng, (len(IDS), WIDTH))
    want = oracle.scatter_reduce(base, IDS[:, None], values, 0, operation)
    with segred.deterministic_mode(False):
        assert_same_bits(segred.to_numpy(scatter(put(base), put(IDS), put(values))), want)
    (np.multiply if operation == "prod" else np.add).at(base, IDS, values)
    assert (base[0] != want[0]).any(), "a plain loop would pass too"


@pytest.mark.parametrize(
    "select",
    [
        lambda x, ids: x[ids],
        lambda x, ids: x.index_select(0, ids),
        lambda x, ids: x.gather(0, expanded(ids)),
        lambda x, ids: x.take(flat(ids)),
    ],
    ids=["x[ids]", "index_select", "gather", "take"],
)
def test_the_gradient_of_a_selection(put, rng, select):
    zeros, seed = np.zeros((ROWS, WIDTH), np.float32), wild(rng, (len(IDS), WIDTH))
    (got,) = torch.autograd.grad(select(x := put(zeros, True), put(IDS)), x, put(seed))
    assert_same_bits(segred.to_numpy(got), oracle.scatter_reduce(zeros, IDS[:, None], seed))


@pytest.mark.parametrize("by_frequency", [False, True])
def test_the_gradient_of_embedding(put, rng, by_frequency):
    table, seed = put(wild(rng, (ROWS, WIDTH)), True), wild(rng, (len(IDS), WIDTH))
    functional.embedding(put(IDS.reshape(2, -1)), table, -2, scale_grad_by_freq=by_frequency).backward(
        put(seed).view(2, -1, WIDTH)
    )
    want = oracle.reduce("mean" if by_frequency else "sum", seed, np.where(IDS == ROWS - 2, -1, IDS), ROWS)
    assert_same_bits(segred.to_numpy(table.grad), want)


@pytest.mark.parametrize("mode", ["sum", "weighted", "mean", "by frequency"])
def test_the_gradient_of_embedding_bag(put, rng, mode):
    table, seed, bags = put(wild(rng, (ROWS, WIDTH)), True), wild(rng, (len(IDS) // 2, WIDTH)), np.arange(len(IDS)) // 2
    weights = wild(rng, len(IDS)) if mode == "weighted" else None
    functional.embedding_bag(
        put(IDS),
        table,
        put(np.arange(0, len(IDS), 2)),
        mode="mean" if mode == "mean" else "sum",
        per_sample_weights=None if weights is None else put(weights),
        scale_grad_by_freq=mode == "by frequency",
    ).backward(put(seed))
    terms = seed[bags] / np.float32(2 if mode == "mean" else 1)
    want = oracle.reduce("mean" if mode == "by frequency" else "sum", terms, IDS, ROWS, weights)
    assert_same_bits(segred.to_numpy(table.grad), want)


def test_the_gradient_of_embedding_bags_maxima(put, rng):
    table, seed = put(wild(rng, (ROWS, WIDTH)), True), wild(rng, (len(IDS) + 1, WIDTH))
    offsets = put(np.arange(len(IDS) + 1))  # the last bag is empty
    functional.embedding_bag(put(IDS), table, offsets, mode="max").backward(put(seed))
    want = oracle.scatter_reduce(np.zeros((ROWS, WIDTH), np.float32), IDS[:, None], seed[:-1])
    assert_same_bits(segred.to_numpy(table.grad), want)


def test_weighted_bincount(put, rng):
    weights = wild(rng, len(IDS))
    assert_same_bits(segred.to_numpy(torch.bincount(put(IDS), put(weights), 7)), oracle.reduce("sum", weights, IDS, 7))


def test_histc_counts_in_integers():
    assert torch.histc(torch.ones((), dtype=torch.bfloat16).expand(1024), 2, 0, 1).tolist() == [0, 1024]
