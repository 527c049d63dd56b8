"""A small job for each family of operations, with the fingerprint that it must give on every device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import segred
from segred.testing._fingerprint import fingerprint

_ROWS, _WIDTH, _SEGMENTS = 3000, 8, 40


class Inputs(NamedTuple):
    rows: Any
    scalars: Any
    ids: Any  # skewed, so that some segments have several runs, and the last few none
    sorted_ids: Any
    indices: Any
    boxes: Any


def _noise(seed: int, *shape: int, bound: int) -> Any:
    """Hash a counter, since NumPy's generators may change between releases."""
    bits = np.arange(np.prod(shape), dtype=np.uint64) + np.uint64(seed << 32)
    for factor in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93):
        bits = (bits ^ bits >> np.uint64(29)) * np.uint64(factor)
    return ((bits >> np.uint64(32)) % np.uint64(bound)).astype(np.int32).reshape(shape)


def inputs(put: Callable[[Any], Any]) -> Inputs:
    """Values are of mixed magnitude, so that another order of adding would show."""
    shape = _ROWS, _WIDTH
    rows = np.ldexp(np.float32(_noise(1, *shape, bound=2**24) - 2**23), _noise(2, *shape, bound=12) - 31)
    ids = _noise(3, _ROWS, bound=_SEGMENTS - 3) >> _noise(4, _ROWS, bound=6)
    boxes = np.float32(_noise(5, 6, 4, bound=1200) - 100) / 1024
    return Inputs(*map(put, (rows, rows[:, 0].copy(), ids, np.sort(ids), _noise(6, _ROWS, bound=_ROWS), boxes)))


def _sums(x: Inputs) -> list[Any]:
    return [
        segred.unsorted_segment_sum(x.rows, x.ids, _SEGMENTS),
        segred.segment_mean(x.rows, x.sorted_ids, _SEGMENTS),
        segred.unsorted_segment_sqrt_n(x.scalars, x.ids, _SEGMENTS),
    ]


def _extremes(x: Inputs) -> list[Any]:
    functions = segred.segment_prod, segred.segment_max, segred.segment_argmax
    return [function(x.rows, x.sorted_ids, _SEGMENTS) for function in functions]


def _lookups(x: Inputs) -> list[Any]:
    return [
        segred.sparse_segment_sum(x.rows, x.indices, x.sorted_ids, _SEGMENTS, weights=x.scalars),
        segred.gather(x.rows, x.indices),
        segred.bincount(x.ids, x.scalars, length=_SEGMENTS),
        *segred.unique_segment_sum(x.rows, x.ids),
    ]


def _with_gradients(f: Callable[..., Any], *primals: Any) -> list[Any]:
    out, pullback = segred.vjp(f, *primals)
    return [out, *pullback(out)]


def _matmul(x: Inputs) -> list[Any]:
    def product(values: Any, b: Any) -> Any:
        return segred.sparse_dense_matmul(segred.COO((values, x.ids, x.indices), (_SEGMENTS, _ROWS)), b)

    return _with_gradients(product, x.scalars, x.rows)


def _crops(x: Inputs) -> list[Any]:
    def crops(image: Any, boxes: Any) -> Any:
        return segred.crop_and_resize(image, boxes, [0, 1, 1, 0, 2, 0], (9, 7))

    return _with_gradients(crops, x.rows.reshape((3, 25, 40, _WIDTH)), x.boxes)


def _grids(x: Inputs) -> list[Any]:
    def samples(images: Any, grid: Any) -> Any:
        return segred.grid_sample(images, grid, "bicubic", "reflection")

    return _with_gradients(samples, x.rows.reshape((3, _WIDTH, 25, 40)), x.scalars.reshape((3, 25, 20, 2)))


def _regions(x: Inputs) -> list[Any]:
    boxes = [x.boxes] * 2
    return _with_gradients(lambda images: segred.roi_align(images, boxes, 3, 30.0), x.rows.reshape((3, _WIDTH, 25, 40)))


def _scatters(x: Inputs) -> list[Any]:
    def scatter(base: Any, rows: Any) -> Any:
        return segred.scatter_reduce(base, x.ids, rows, reduce="mean")

    return _with_gradients(scatter, segred.gather(x.rows, np.arange(_SEGMENTS)), x.rows)


def _statistic(function: Callable[..., Any]) -> Callable[[Inputs], list[Any]]:
    return lambda x: _with_gradients(lambda rows: function(rows, x.sorted_ids, _SEGMENTS), x.rows)


class Family(NamedTuple):
    job: Callable[[Inputs], list[Any]]
    pinned: str

    def found(self, x: Inputs) -> str:
        with segred.deterministic_mode(True):
            return fingerprint(np.frombuffer("".join(map(fingerprint, self.job(x))).encode(), np.uint8))


FAMILIES = {
    "sums and means": Family(_sums, "af94d64fb5a185b7cd41a2f07ddd0008"),
    "products and extremes": Family(_extremes, "6ec6a3cc645c2de9c8a40cb0f5445ce2"),
    "exact sums": Family(
        lambda x: [segred.segment_sum(x.rows, x.sorted_ids, exact=True)], "ce50a31e2457a3218d627a7b1aba393e"
    ),
    "bags, gather, bincount and unique sums": Family(_lookups, "1c664f2a511c9ffabe3d051d73e71d73"),
    "scatters, with their gradients": Family(_scatters, "9b7b5a2f72ee7ada20413244edfba55c"),
    "softmax, with its gradient": Family(_statistic(segred.segment_softmax), "52e50e47b807ce5c5a15f50573bb17bb"),
    "logsumexp, with its gradient": Family(_statistic(segred.segment_logsumexp), "3b8804eaf93be355f210717785397778"),
    "std, with its gradient": Family(_statistic(segred.segment_std), "ea10547117c847501249cc28026517dd"),
    "running sums, with their gradient": Family(_statistic(segred.segment_cumsum), "bd83dd216ec0b028db0b8168566d6114"),
    "sparse matmul, with its gradients": Family(_matmul, "42a04849204a00904ea0f3931c516974"),
    "crop-and-resize, with its gradients": Family(_crops, "069149343641a8a2e82b6f212d2a61f2"),
    "grid_sample, with its gradients": Family(_grids, "b43cb047227e03dec0fe748925e437b8"),
    "roi_align, with its gradient": Family(_regions, "196e373df95872f98e884d932bc3ed9d"),
}
