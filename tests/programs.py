"""One small use of each differentiable operation, for every front end to run."""

import functools
from typing import Any, NamedTuple

import numpy as np
from oracle import wild

import segred

SORTED, UNSORTED, INDICES = np.int32([0, 0, 0, 2, 2, 3]), np.int32([2, 0, -1, 2, 0, 2]), np.int32([3, 0, 3, 1, 1, 3])
ROWS, COLS, INDPTR = np.int32([2, 0, 2, 0, 2, 3]), np.int32([1, 0, 1, 2, 0, 2]), np.int32([0, 2, 2, 5, 6])
# No sample lies near a pixel, where the slope jumps. The second box reaches outside.
BOXES, IMAGES = np.float32([[0.1, 0.17, 0.83, 0.9], [0.9, -0.3, 0.2, 0.6]]), np.int32([1, 0])
IMAGE, CROPS = (2, 3, 3, 3), (2, 2, 2, 3)


class Program(NamedTuple):
    """`function(put, *arguments)`, where `put` turns an ndarray of integers into the front end's own array."""

    function: Any
    shapes: tuple  # of the arguments; BOXES stands for itself
    takes_complex: bool = True

    def bound(self, put):
        return functools.partial(self.function, put)

    def arguments(self, dtype, rng=None):
        """Return values near 1, or with `rng` of mixed magnitude."""
        tame = np.random.default_rng(1)

        def draw(shape):
            real, imag = tame.uniform(0.5, 1.5, (2, *shape))
            return (
                wild(rng, shape, dtype)
                if rng
                else (real + 0.3j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)
            )

        return [BOXES if shape is BOXES else draw(shape) for shape in self.shapes]


def _reduction(name, ids, weights=None, data=(6, 3), **options):
    def function(put, data, weights=None):
        more = {} if weights is None else {"weights": weights}
        selection = [put(INDICES)] if name.startswith("sparse") else []
        return getattr(segred, name)(data, *selection, put(ids), 4, **more, **options)

    return Program(function, (data,) if weights is None else (data, weights), not name.endswith(("min", "max", "exp")))


def _matmul(kind, adjoint_a, adjoint_b, columns=(3,)):
    def function(put, values, b):
        first, second = (COLS, INDPTR) if kind is segred.CSR else (ROWS, COLS)
        return segred.sparse_dense_matmul(kind((values, put(first), put(second)), (4, 3)), b, adjoint_a, adjoint_b)

    shape = (4 if adjoint_a else 3, *columns)
    return Program(function, ((6,), shape[::-1] if adjoint_b else shape))


PROGRAMS = {
    "sum": _reduction("unsorted_segment_sum", UNSORTED),
    "sum, weights by head": _reduction("unsorted_segment_sum", UNSORTED, (6, 2), (6, 2, 3)),
    "sum, weights shared by panels": _reduction("segment_sum", SORTED, (6,), (2, 6, 3), axis=1),
    "sum, exact, shared weights": _reduction("segment_sum", SORTED, (6,), (2, 6, 3), axis=1, exact=True),
    "mean": _reduction("segment_mean", SORTED),
    "mean, weighted": _reduction("unsorted_segment_mean", UNSORTED, (6,)),
    "mean, ids of rank 2": _reduction("unsorted_segment_mean", UNSORTED.reshape(2, 3), (2,), (2, 3, 3)),
    "sqrt_n": _reduction("unsorted_segment_sqrt_n", UNSORTED, None, (3, 6), axis=1),
    "prod": _reduction("unsorted_segment_prod", UNSORTED),
    "max": _reduction("unsorted_segment_max", UNSORTED, fill_value=0),
    "min": _reduction("segment_min", SORTED),
    "softmax": _reduction("unsorted_segment_softmax", UNSORTED, None, (6, 4)),
    "softmax, as many segments as found": Program(
        lambda put, x: segred.segment_softmax(x, put(SORTED)), ((6,),), False
    ),
    "log_softmax": _reduction("unsorted_segment_log_softmax", UNSORTED.clip(0), None, (3, 6), axis=1),
    "logsumexp": Program(lambda put, x: segred.segment_logsumexp(x, put(SORTED.clip(0, 1)), 2), ((6, 3),), False),
    "var": _reduction("segment_var", SORTED),
    "std": _reduction("unsorted_segment_std", UNSORTED, ddof=1),
    "sparse sum": _reduction("sparse_segment_sum", SORTED, (6,), (4, 3)),
    "sparse mean, exact": _reduction("sparse_segment_mean", SORTED, (6,), (4, 3), exact=True),
    "sparse sqrt_n": _reduction("sparse_segment_sqrt_n", SORTED, (6,), (4, 3)),
    "Segments": Program(lambda put, x: segred.segment_mean(x, segred.Segments(put(UNSORTED), 4)), ((6, 3),)),
    "gather": Program(lambda put, x: segred.gather(x, put(INDICES.reshape(2, 3)), 1), ((3, 4),)),
    "gather by Segments": Program(lambda put, x: segred.gather(x, segred.Segments(put(UNSORTED), 3)), ((4, 3),)),
    "bincount": Program(lambda put, w: segred.bincount(put(INDICES), w, length=3), ((6,),)),
    "unique": Program(lambda put, x: segred.unique_segment_sum(x, put(UNSORTED))[1], ((6, 3),)),
    "stacks": Program(lambda put, x, y: segred.stack([segred.unstack(x, 1)[2], y], -1), ((2, 3), (2,))),
    "CSR": _matmul(segred.CSR, False, False),
    "CSR, adjoint a": _matmul(segred.CSR, True, False, ()),
    "COO, adjoint b": _matmul(segred.COO, False, True, (2,)),
    "COO, both adjoints": _matmul(segred.COO, True, True),
}
CROP_PROGRAMS = {
    "crop": Program(
        lambda put, x, b: segred.crop_and_resize(x, b, put(IMAGES), (2, 2), "bilinear", 3), (IMAGE, BOXES), False
    ),
    "nearest": Program(
        lambda put, x, b: segred.crop_and_resize(x, b, put(IMAGES), (1, 2), "nearest"), (IMAGE, BOXES), False
    ),
    "image gradient": Program(
        lambda put, g, b: segred.crop_and_resize_grad_image(g, b, put(IMAGES), IMAGE), (CROPS, BOXES), False
    ),
    "box gradient": Program(
        lambda put, g, x, b: segred.crop_and_resize_grad_boxes(g, x, b, put(IMAGES)), (CROPS, IMAGE, BOXES), False
    ),
}
ALL_PROGRAMS = PROGRAMS | CROP_PROGRAMS


def by_vjp(program, arguments, rng, put=lambda array: array):
    """Return a cotangent, and the output and gradients that `segred.vjp` gives."""
    with segred.deterministic_mode(True):
        out, pullback = segred.vjp(program.bound(put), *map(put, arguments))
    cotangent = with_subnormals(wild(rng, out.shape, out.dtype))
    return cotangent, [segred.to_numpy(each) for each in (out, *pullback(put(cotangent)))]


def with_subnormals(array):
    """Make the values whose last index is 0 tiny, so that whole sums of them are subnormal."""
    array = array.copy()
    array[..., 0] *= 2.0 ** {2: -14 if array.dtype == np.float16 else -126, 4: -132, 8: -132, 16: -1030}[array.itemsize]
    return array


def hard_arguments(program, dtype, rng):
    first, *others = program.arguments(dtype, rng)
    return [with_subnormals(first), *others]
