"""TensorFlow's own kernels on the CPU, in their default mode. With XLA it would be JAX again."""

from typing import Any

import numpy as np
import tensorflow as tf

from ..cases import Bags, Crop, Matmul, Reduction
from ..peers import Call, Peer

tf.config.set_visible_devices([], "GPU")


def reduction(case: Reduction, peer: Peer) -> Call:
    data, ids = map(tf.constant, case.inputs())
    missing = [[0, case.segments - 1 - int(ids[-1])], *[[0, 0]] * len(case.row_shape)]

    @tf.function(autograph=False)
    def reduce(data: Any, ids: Any) -> Any:
        if case.spread != "sorted":
            return getattr(tf.math, f"unsorted_segment_{case.operation}")(data, ids, case.segments)
        out = getattr(tf.math, f"segment_{case.operation}")(data, ids)
        return tf.pad(out, missing) if missing[0][1] else out

    return lambda: reduce(data, ids)


def bags(case: Bags, peer: Peer) -> Call:
    table, indices, ids = map(tf.constant, case.inputs())
    return lambda: tf.sparse.segment_sum(table, indices, ids, num_segments=case.bags)


def matmul(case: Matmul, peer: Peer) -> Call:
    csr, b = case.for_peers()
    a = csr.tocoo()
    tensor, dense = tf.SparseTensor(np.stack(a.coords, 1), a.data, a.shape), tf.constant(b.reshape(len(b), -1))
    return lambda: tf.reshape(tf.sparse.sparse_dense_matmul(tensor, dense), (-1, *b.shape[1:]))


def crop(case: Crop, peer: Peer) -> Call:
    image, boxes, indices, grads = map(tf.constant, case.inputs())
    function, arguments = {
        "crop": (tf.raw_ops.CropAndResize, {"image": image, "crop_size": tf.constant([case.side] * 2)}),
        "image gradient": (
            tf.raw_ops.CropAndResizeGradImage,
            {"grads": grads, "image_size": tf.shape(image), "T": tf.float32},
        ),
        "box gradient": (tf.raw_ops.CropAndResizeGradBoxes, {"grads": grads, "image": image}),
    }[case.operation]
    return lambda: function(boxes=boxes, box_ind=indices, **arguments)
