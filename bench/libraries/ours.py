"""segred, with validation on."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import segred

from ..cases import Bags, Case, Crop, Matmul, Reduction, Softmax, Training
from ..peers import Call, Peer


def _placed(case: Case, peer: Peer) -> list[Any]:
    if peer.device == "cuda" and not segred.cuda.is_available():
        raise NotImplementedError("there is no GPU")
    return list(map(segred.cuda.to_device if peer.device == "cuda" else np.asarray, case.inputs()))


def reduction(case: Reduction, peer: Peer) -> Call:
    data, ids = _placed(case, peer)
    function = getattr(segred, f"{'unsorted_' * (case.spread != 'sorted')}segment_{case.operation}")
    # For the atomic kernels to run, there must be no grouping.
    ids = segred.Segments(ids, case.segments) if case.grouped and peer.deterministic else ids
    options = {"exact": True} if case.exact else {"deterministic": peer.deterministic}
    return functools.partial(function, data, ids, case.segments, axis=int(case.layout == "transposed"), **options)


def bags(case: Bags, peer: Peer) -> Call:
    table, indices, ids = _placed(case, peer)
    return functools.partial(
        segred.sparse_segment_sum, table, indices, ids, case.bags, deterministic=peer.deterministic
    )


def matmul(case: Matmul, peer: Peer) -> Call:
    data, indices, indptr, b = _placed(case, peer)
    a = segred.CSR((data, indices, indptr), (case.height, case.inner))
    return functools.partial(
        segred.sparse_dense_matmul, a, b, case.adjoint, exact=case.exact, deterministic=peer.deterministic
    )


def crop(case: Crop, peer: Peer) -> Call:
    image, boxes, indices, grads = _placed(case, peer)
    calls: dict[str, Any] = {
        "crop": (segred.crop_and_resize, image, boxes, indices, (case.side, case.side)),
        "image gradient": (segred.crop_and_resize_grad_image, grads, boxes, indices, case.image_shape),
        "box gradient": (segred.crop_and_resize_grad_boxes, grads, image, boxes, indices),
    }
    return functools.partial(*calls[case.operation], deterministic=peer.deterministic)


def _backward_of(forward: Callable[..., Any], case: Case, peer: Peer) -> Call:
    """Where PyTorch is at hand, this is a step of its autograd."""
    if peer.device == "cuda":  # the CPU has one contestant, and a small step should pay for nothing but the calls
        forward = segred.deterministic_mode(peer.deterministic)(forward)
    try:
        from .with_torch import backward_of

        return backward_of(forward, case, peer)
    except (ImportError, NotImplementedError):
        primal, *ids, cotangent = _placed(case, peer)

    def both() -> tuple[Any, ...]:
        out, pullback = segred.vjp(lambda x: forward(x, *ids), primal)
        return out, *pullback(cotangent)

    return both


def training(case: Training, peer: Peer) -> Call:
    reduce = getattr(segred, f"unsorted_segment_{case.operation}")
    return _backward_of(lambda nodes, sources, ids: reduce(segred.gather(nodes, sources), ids, case.nodes), case, peer)


def softmax(case: Softmax, peer: Peer) -> Call:
    return _backward_of(lambda scores, ids: segred.unsorted_segment_softmax(scores, ids, case.nodes), case, peer)
