"""JAX, jitted."""

import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..cases import Bags, Case, Reduction, Softmax, Training
from ..peers import Call, Peer

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the other contestants need the GPU's memory too
_DETERMINISM_FLAGS = "xla_gpu_deterministic_ops", "xla_gpu_enable_scatter_determinism_expander"


def _compiled(function: Callable[..., Any], case: Case, peer: Peer) -> Call:
    if peer.device == "cuda" and jax.default_backend() != "gpu":
        raise NotImplementedError("JAX has no GPU")
    with jax.enable_x64(case.inputs()[0].itemsize == 8):
        arguments = jax.device_put(case.inputs(), jax.devices(peer.device)[0])
        options = dict.fromkeys(_DETERMINISM_FLAGS, True) if peer.deterministic else None
        compiled = jax.jit(function).lower(*arguments).compile(options)

    def call() -> Any:
        with jax.enable_x64(arguments[0].itemsize == 8):
            return jax.block_until_ready(compiled(*arguments))

    return call


def _reduce(operation: str, data: Any, ids: Any, segments: int, is_sorted: bool = False) -> Any:
    if operation == "max":
        return jnp.maximum(jax.ops.segment_max(data, ids, segments, is_sorted), jnp.finfo(data.dtype).min)
    total = jax.ops.segment_sum(data, ids, segments, is_sorted)
    if operation == "sum":
        return total
    counts = jax.ops.segment_sum(jnp.ones(ids.shape, data.dtype), ids, segments, is_sorted)
    return (total.T / jnp.maximum(counts, 1)).T


def reduction(case: Reduction, peer: Peer) -> Call:
    return _compiled(
        lambda data, ids: _reduce(case.operation, data, ids, case.segments, case.spread == "sorted"), case, peer
    )


def bags(case: Bags, peer: Peer) -> Call:
    return _compiled(lambda table, indices, ids: _reduce("sum", table[indices], ids, case.bags, True), case, peer)


def _backward_of(forward: Callable[..., Any], case: Case, peer: Peer) -> Call:
    def both(primal: Any, *others: Any) -> Any:
        out, pullback = jax.vjp(lambda x: forward(x, *others[:-1]), primal)
        return out, pullback(others[-1])[0]

    return _compiled(both, case, peer)


def training(case: Training, peer: Peer) -> Call:
    return _backward_of(lambda x, sources, ids: _reduce(case.operation, x[sources], ids, case.nodes), case, peer)


def softmax(case: Softmax, peer: Peer) -> Call:
    def forward(scores: Any, ids: Any) -> Any:
        powers = jnp.exp(scores - _reduce("max", jax.lax.stop_gradient(scores), ids, case.nodes)[ids])
        return powers / _reduce("sum", powers, ids, case.nodes)[ids]

    return _backward_of(forward, case, peer)
