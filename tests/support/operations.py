"""The table of public operations. A new operation needs one entry in `OPERATIONS`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from oracle import ids_of_lengths, near_one, wild

import segred

SORTED, UNSORTED, INDICES = np.int32([0, 0, 0, 2, 2, 3]), np.int32([2, 0, -1, 2, 0, 2]), np.int32([3, 0, 3, 1, 1, 3])
ROWS, COLS, INDPTR = np.int32([2, 0, 2, 0, 2, 3]), np.int32([1, 0, 1, 2, 0, 2]), np.int32([0, 2, 2, 5, 6])
PER_ELEMENT = np.stack([INDICES, COLS, SORTED], 1)
# No sample lies near a pixel, where the slope jumps. The second box reaches outside.
BOXES, IMAGES = np.float32([[0.1, 0.17, 0.83, 0.9], [0.9, -0.3, 0.2, 0.6]]), np.int32([1, 0])
REGIONS = np.int32([[1, 0, 1, 5, 4], [0, -3, 2, 9, 3]])
IMAGE, CROPS = (2, 3, 3, 3), (2, 2, 2, 3)

# For the large cases, whose first segment spans several runs.
LARGE_SORTED = ids_of_lengths([600, 0, 40])
LARGE_UNSORTED, LARGE_INDICES = np.random.default_rng(0).permutation(LARGE_SORTED), np.arange(640, dtype=np.int32) % 2
LARGE_ROWS, LARGE_SCALARS, LARGE_CROPS = (640, 8), (640,), (2, 9, 9, 3)


class Case(NamedTuple):
    """One use of an operation `f`, as `call(f, put, *arguments)`.

    `put` turns an ndarray of integers into the front end's own array.
    """

    call: Callable
    shapes: tuple  # of the arguments, which all have gradients; BOXES stands for itself
    function: Callable | None = None  # `f`, which the table fills in

    def bound(self, put):
        return functools.partial(self.call, self.function, put)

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


class Operation:
    """A public name, and the cases that test it.

    The `small` cases, by label, run in every front end. The `large` one has enough terms to show a change of order, and
    is repeated on values from `draw`. Derivatives are checked numerically in `dtypes`.
    """

    def __init__(self, name, large, small=None, *, dtypes=(np.float64, np.complex128), draw=wild):
        function = getattr(segred, name)
        self.name, self.dtypes, self.draw = name, dtypes, draw
        self.large = large and large._replace(function=function)
        self.small = {label: case._replace(function=function) for label, case in (small or {}).items()}


def _reduction(ids, weights=None, data=(6, 3), indices=None, **options):
    def call(f, put, data, weights=None):
        more = {} if weights is None else {"weights": weights}
        selection = [] if indices is None else [put(indices)]
        return f(data, *selection, put(ids), 4, **more, **options)

    return Case(call, (data,) if weights is None else (data, weights))


def _sparse_reduction(**options):
    return _reduction(SORTED, (6,), (4, 3), INDICES, **options)


def _scatter(indices, reduce="sum", **options):
    return Case(lambda f, put, base, x: f(base, put(indices), x, 0, reduce, **options), ((4, 3), (6, 3)))


def _matmul(kind, adjoint_a, adjoint_b, columns=(3,)):
    def call(f, put, values, b):
        first, second = (COLS, INDPTR) if kind is segred.CSR else (ROWS, COLS)
        return f(kind((values, put(first), put(second)), (4, 3)), b, adjoint_a, adjoint_b)

    shape = (4 if adjoint_a else 3, *columns)
    return Case(call, ((6,), shape[::-1] if adjoint_b else shape))


_BY_SORTED = Case(lambda f, put, x: f(x, put(LARGE_SORTED)), (LARGE_ROWS,))
_BY_UNSORTED = Case(lambda f, put, x: f(x, put(LARGE_UNSORTED)), (LARGE_ROWS,))
_BY_INDICES = Case(
    lambda f, put, x, w: f(x, put(LARGE_INDICES), put(LARGE_SORTED), weights=w), (LARGE_ROWS, LARGE_SCALARS)
)
_BY_SELECTION = Case(lambda f, put, x: f(x, put(LARGE_INDICES), put(LARGE_SORTED)), (LARGE_ROWS,))
_REAL, _FLOAT32 = (np.float64,), (np.float32,)

# The order decides which cases the sampled tests run without --exhaustive.
OPERATIONS = [
    Operation("segment_argmin", _BY_SORTED, dtypes=()),
    Operation("unsorted_segment_argmin", _BY_UNSORTED, dtypes=()),
    Operation(
        "unsorted_segment_sum",
        _BY_UNSORTED,
        {"sum": _reduction(UNSORTED), "sum, weights by head": _reduction(UNSORTED, (6, 2), (6, 2, 3))},
    ),
    Operation(
        "segment_sum",
        _BY_SORTED,
        {
            "sum, weights shared by panels": _reduction(SORTED, (6,), (2, 6, 3), axis=1),
            "sum, exact, shared weights": _reduction(SORTED, (6,), (2, 6, 3), axis=1, exact=True),
        },
    ),
    Operation("segment_prod", _BY_SORTED, draw=near_one),
    Operation("unsorted_segment_prod", _BY_UNSORTED, {"prod": _reduction(UNSORTED)}, draw=near_one),
    Operation("unsorted_segment_min", _BY_UNSORTED, dtypes=_REAL),
    Operation("segment_min", _BY_SORTED, {"min": _reduction(SORTED)}, dtypes=_REAL),
    Operation("unsorted_segment_max", _BY_UNSORTED, {"max": _reduction(UNSORTED, fill_value=0)}, dtypes=_REAL),
    Operation("segment_max", _BY_SORTED, dtypes=_REAL),
    Operation(
        "sparse_dense_matmul",
        Case(
            lambda f, put, a, b: f(segred.COO((a, put(LARGE_UNSORTED), put(LARGE_INDICES)), (3, 2)), b),
            (LARGE_SCALARS, (2, 8)),
        ),
        {
            "COO, both adjoints": _matmul(segred.COO, True, True),
            "COO, adjoint b": _matmul(segred.COO, False, True, (2,)),
            "CSR, adjoint a": _matmul(segred.CSR, True, False, ()),
            "CSR": _matmul(segred.CSR, False, False),
            "CSR, a batch of adjoints": _matmul(segred.CSR, False, True, (2,))._replace(shapes=((6,), (2, 2, 3))),
        },
    ),
    Operation("unstack", Case(lambda f, put, x: f(x)[1], ((2, 8),))),
    Operation(
        "stack",
        Case(lambda f, put, x: f([x, x]), (LARGE_ROWS,)),
        {"stacks": Case(lambda f, put, x, y: f([segred.unstack(x, 1)[2], y], -1), ((2, 3), (2,)))},
    ),
    Operation(
        "unique_segment_sum",
        Case(lambda f, put, x: f(x, put(LARGE_UNSORTED))[1], (LARGE_ROWS,)),
        {"unique": Case(lambda f, put, x: f(x, put(UNSORTED))[1], ((6, 3),))},
    ),
    Operation(
        "unsorted_segment_log_softmax",
        _BY_UNSORTED,
        {"log_softmax": _reduction(UNSORTED.clip(0), None, (3, 6), axis=1)},
        dtypes=_REAL,
    ),
    Operation("segment_log_softmax", _BY_SORTED, dtypes=_REAL),
    Operation(
        "segment_logsumexp",
        _BY_SORTED,
        {"logsumexp": Case(lambda f, put, x: f(x, put(SORTED.clip(0, 1)), 2), ((6, 3),))},
        dtypes=_REAL,
    ),
    Operation("unsorted_segment_logsumexp", _BY_UNSORTED, dtypes=_REAL),
    Operation(
        "crop_and_resize",
        Case(lambda f, put, x, b: f(x, b, put(IMAGES), LARGE_CROPS[1:3]), (IMAGE, BOXES)),
        {
            "crop": Case(lambda f, put, x, b: f(x, b, put(IMAGES), (2, 2), "bilinear", 3), (IMAGE, BOXES)),
            "nearest": Case(lambda f, put, x, b: f(x, b, put(IMAGES), (1, 2), "nearest"), (IMAGE, BOXES)),
        },
        dtypes=_FLOAT32,
    ),
    Operation(
        "crop_and_resize_grad_image",
        Case(lambda f, put, g, b: f(g, b, put(IMAGES), IMAGE), (LARGE_CROPS, BOXES)),
        {"image gradient": Case(lambda f, put, g, b: f(g, b, put(IMAGES), IMAGE), (CROPS, BOXES))},
        dtypes=_FLOAT32,
    ),
    Operation(
        "crop_and_resize_grad_boxes",
        Case(lambda f, put, g, x, b: f(g, x, b, put(IMAGES)), (LARGE_CROPS, IMAGE, BOXES)),
        {"box gradient": Case(lambda f, put, g, x, b: f(g, x, b, put(IMAGES)), (CROPS, IMAGE, BOXES))},
        dtypes=_FLOAT32,
    ),
    Operation(
        "bincount",
        Case(lambda f, put, w: f(put(LARGE_UNSORTED), w), (LARGE_SCALARS,)),
        {"bincount": Case(lambda f, put, w: f(put(INDICES), w, length=3), ((6,),))},
    ),
    Operation("segment_mean", _BY_SORTED, {"mean": _reduction(SORTED)}),
    Operation(
        "unsorted_segment_mean",
        _BY_UNSORTED,
        {
            "mean, ids of rank 2": _reduction(UNSORTED.reshape(2, 3), (2,), (2, 3, 3)),
            "mean, weighted": _reduction(UNSORTED, (6,)),
            "mean, skipping": _reduction(UNSORTED, (6,), skipna=True, fill_value=3),
        },
    ),
    Operation("unsorted_segment_sqrt_n", _BY_UNSORTED, {"sqrt_n": _reduction(UNSORTED, None, (3, 6), axis=1)}),
    Operation("segment_sqrt_n", _BY_SORTED),
    Operation(
        "segment_softmax",
        _BY_SORTED,
        {"softmax, as many segments as found": Case(lambda f, put, x: f(x, put(SORTED)), ((6,),))},
        dtypes=_REAL,
    ),
    Operation("unsorted_segment_softmax", _BY_UNSORTED, {"softmax": _reduction(UNSORTED, None, (6, 4))}, dtypes=_REAL),
    Operation(
        "gather",
        _BY_UNSORTED,
        {
            "gather by Segments": Case(lambda f, put, x: f(x, segred.Segments(put(UNSORTED), 3)), ((4, 3),)),
            "gather": Case(lambda f, put, x: f(x, put(INDICES.reshape(2, 3)), 1), ((3, 4),)),
        },
    ),
    Operation(
        "Segments", None, {"Segments": Case(lambda f, put, x: segred.segment_mean(x, f(put(UNSORTED), 4)), ((6, 3),))}
    ),
    Operation("sparse_segment_sum", _BY_INDICES, {"sparse sum": _sparse_reduction()}),
    Operation("sparse_segment_mean", _BY_INDICES, {"sparse mean, exact": _sparse_reduction(exact=True)}),
    Operation("sparse_segment_sqrt_n", _BY_INDICES, {"sparse sqrt_n": _sparse_reduction()}),
    Operation("unsorted_segment_std", _BY_UNSORTED, {"std": _reduction(UNSORTED, ddof=1)}),
    Operation("segment_std", _BY_SORTED),
    Operation("segment_argmax", _BY_SORTED, dtypes=()),
    Operation("unsorted_segment_argmax", _BY_UNSORTED, dtypes=()),
    Operation("unsorted_segment_var", _BY_UNSORTED),
    Operation(
        "segment_var",
        _BY_SORTED,
        {"var": _reduction(SORTED), "var, skipping": _reduction(SORTED, skipna=True, fill_value=3)},
    ),
    Operation(
        "scatter_reduce",
        Case(lambda f, put, base, x: f(base, put(LARGE_UNSORTED), x), ((3, 8), LARGE_ROWS)),
        {
            "scatter sum": _scatter(INDICES),
            "scatter mean of elements": _scatter(PER_ELEMENT, "mean"),
            "scatter prod": _scatter(INDICES[:, None], "prod"),
            "scatter prod without the base": _scatter(PER_ELEMENT, "prod", include_self=False),
        },
    ),
    Operation(
        "take_along_axis",
        Case(lambda f, put, x: f(x, put(LARGE_UNSORTED[None])), ((8, 3),)),
        {"take along an axis": Case(lambda f, put, x: f(x, put(PER_ELEMENT), 0), ((4, 3),))},
    ),
    Operation("sparse_segment_min", _BY_SELECTION, dtypes=_REAL),
    Operation(
        "sparse_segment_max", _BY_SELECTION, {"sparse max": _reduction(SORTED, None, (4, 3), INDICES)}, dtypes=_REAL
    ),
    Operation(
        "grid_sample",
        Case(lambda f, put, x, grid: f(x, grid), (IMAGE, (2, 20, 20, 2))),
        {
            "grid": Case(lambda f, put, x, grid: f(x, grid, "bilinear", "reflection"), (IMAGE, (2, 2, 3, 2))),
            "bicubic grid": Case(lambda f, put, x, grid: f(x, grid, "bicubic"), ((2, 1, 3, 3), (2, 1, 2, 2))),
            "grid in a volume": Case(lambda f, put, x, grid: f(x, grid), ((1, 2, 2, 2, 2), (1, 1, 2, 1, 3))),
        },
        dtypes=_REAL,
    ),
    Operation(
        "roi_align",
        Case(lambda f, put, x: f(x, put(REGIONS), 20), (IMAGE,)),
        {
            "regions": Case(lambda f, put, x: f(x, put(REGIONS), 2, 0.5), (IMAGE,)),
            "listed regions": Case(lambda f, put, x: f(x, [put(REGIONS[:, 1:])] * 2, (1, 2), 0.5, 2, True), (IMAGE,)),
        },
        dtypes=_REAL,
    ),
    Operation("unsorted_segment_cumsum", _BY_UNSORTED, {"cumsum": _reduction(UNSORTED, skipna=True)}),
    Operation("segment_cumsum", _BY_SORTED),
    Operation("unsorted_segment_first", _BY_UNSORTED, {"first": _reduction(UNSORTED, fill_value=2)}),
    Operation("segment_first", _BY_SORTED),
    Operation("segment_last", _BY_SORTED, {"last": _reduction(SORTED, None, (3, 6), axis=1, skipna=True)}),
    Operation("unsorted_segment_last", _BY_UNSORTED),
    Operation("segment_count", _BY_SORTED, dtypes=()),
    Operation("unsorted_segment_count", _BY_UNSORTED, dtypes=()),
]
CASES = {label: case for operation in OPERATIONS for label, case in operation.small.items()}
assert len(CASES) == sum(len(operation.small) for operation in OPERATIONS), "two cases share a label"


def checked_in(dtype):
    """Return the labels of the small cases whose derivatives are checked numerically in `dtype`."""
    return [label for operation in OPERATIONS if dtype in operation.dtypes for label in operation.small]


def by_vjp(case, arguments, rng, put=lambda array: array):
    """Return a cotangent, and the output and gradients that `segred.vjp` gives."""
    with segred.deterministic_mode(True):
        out, pullback = segred.vjp(case.bound(put), *map(put, arguments))
    cotangent = with_subnormals(wild(rng, out.shape, out.dtype))
    return cotangent, [segred.to_numpy(each) for each in (out, *pullback(put(cotangent)))]


def with_subnormals(array):
    """Make the values whose last index is 0 tiny, so that whole sums of them are subnormal."""
    array = array.copy()
    array[..., 0] *= 2.0 ** {2: -14 if array.dtype == np.float16 else -126, 4: -132, 8: -132, 16: -1030}[array.itemsize]
    return array


def hard_arguments(case, dtype, rng):
    first, *others = case.arguments(dtype, rng)
    return [with_subnormals(first), *others]
