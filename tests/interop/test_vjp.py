"""`vjp` as a tracer."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
from oracle import assert_same_bits

import segred
from segred._ops.reduce.primitives import RowDot

X, IDS = np.array([1.0, 2.0, 4.0]), [1, 0, 1]


def total(x, **options):
    return segred.unsorted_segment_sum(x, IDS, **options)


def test_outputs_that_depend_on_outputs():
    def f(x):
        ids, sums = segred.unique_segment_sum(x, [7, 3, 7])
        return {"ids": ids, "sums": sums, "more": (segred.segment_prod(sums, [0, 0]), x)}

    out, pullback = segred.vjp(f, X)
    assert (out["ids"].tolist(), out["sums"].tolist(), out["more"][0].tolist()) == ([3, 7], [2, 5], [10])
    assert pullback({"ids": None, "sums": [100, 200], "more": ([1], [1000, 0, 0])})[0].tolist() == [1202, 105, 202]
    assert pullback({"ids": None, "sums": None, "more": ([1], None)})[0].tolist() == [2, 5, 2]


def test_a_value_used_thrice_sums_its_shares_last_use_first(device):
    _, pullback = segred.vjp(lambda x: [segred.gather(x, [0]) for _ in range(3)], device.put(np.float32([1])))
    assert device.take(pullback([[1], [2**30], [-(2**30)]])[0]).tolist() == [1]


def test_nests_matrices_and_aux():
    def f(parameters, unused):
        out = segred.sparse_dense_matmul(parameters["a"], parameters["b"][0])
        return out, {"copy": out, "note": "kept"}

    a = segred.CSR(([1.0, 2.0], [2, 2], [0, 2]), (1, 3))
    out, pullback, aux = segred.vjp(f, {"a": a, "b": [X]}, np.ones((2, 1), np.float16), has_aux=True)
    assert (out.tolist(), aux["copy"].tolist(), aux["note"]) == ([12], [12], "kept")
    gradients, unused = pullback([1])
    assert (type(gradients["a"]), gradients["a"].values.tolist(), gradients["b"][0].tolist()) == (
        segred.CSR,
        [4, 4],
        [0, 0, 3],
    )
    assert_same_bits(unused, np.zeros((2, 1), np.float16))


def test_it_computes_nothing_that_was_not_asked_for(monkeypatch, fresh_plans):
    monkeypatch.setattr(RowDot, "plan", None)
    assert segred.vjp(lambda x: total(x, weights=X), X)[1]([1, 10])[0].tolist() == [10, 2, 40]
    with pytest.raises(TypeError, match="NoneType"):
        segred.vjp(lambda w: total(X, weights=w), X)[1]([1, 10])
    assert segred.vjp(lambda w: (total(X, weights=w), total(w)), X)[1]((None, [1, 10]))[0].tolist() == [10, 1, 10]


def test_a_copy_of_a_traced_value_is_traced():
    assert segred.vjp(lambda x: total(copy.deepcopy(x)), X)[1]([1, 10])[0].tolist() == [10, 1, 10]


def test_nothing_that_it_returns_is_shared():
    (same, largest), pullback = segred.vjp(lambda x: (x, segred.unsorted_segment_max(x, IDS)), X)
    assert not np.shares_memory(same, X)
    largest -= 100
    assert pullback((None, [1, 10]))[0].tolist() == [0, 1, 10]
    assert not np.shares_memory(pullback((X, None))[0], X)


def test_a_host_primal_beside_device_data_gets_a_host_gradient(device):
    _, pullback = segred.vjp(lambda w: segred.unsorted_segment_mean(device.put(X), IDS, weights=w), np.ones(3))
    assert pullback([1, 1])[0].tolist() == [-0.75, 0, 0.75]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x + 1,
        lambda x: 2 * x,
        lambda x: X @ x,
        lambda x: x[0],
        lambda x: x.sum(),
        lambda x: x == x,
        list,
        bool,
        np.sin,
        np.sum,
        np.asarray,
        segred.to_numpy,
    ],
)
def test_anything_else_is_refused(misuse):
    with pytest.raises(TypeError, match="PyTorch or JAX"):
        segred.vjp(misuse, X)


def test_misuse():
    leaked = []
    _, pullback = segred.vjp(lambda x: leaked.append(x) or (total(x), x), X)
    for call, error, message in [
        (lambda: total(leaked[0]), TypeError, "data was traced by a segred.vjp that has returned"),
        (lambda: segred.vjp(lambda x: total([x, x, x]), X), TypeError, "data is a list .* segred.stack"),
        (lambda: segred.vjp(lambda x: SimpleNamespace(x=x), X), TypeError, "f's output must hold"),
        (lambda: pullback(X), ValueError, "cotangent must be a tuple of 2"),
        (lambda: pullback((X, X)), ValueError, r"cotangent\[0\] has shape \(3,\), but its output has shape \(2,\)"),
        (lambda: pullback((None, X * 1j)), TypeError, r"cotangent\[1\] of dtype complex128"),
        (lambda: segred.vjp(total, [1, 2, 4]), TypeError, r"primals\[0\] has dtype int64"),
        (lambda: segred.vjp(total, X, has_aux=True), TypeError, "must return a pair"),
        (
            lambda: segred.vjp(lambda x: segred.segment_max(X, [0, 0, 2], fill_value=x), 1.0),
            TypeError,
            "fill_value is traced",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
