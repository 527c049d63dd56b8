"""The kinds of job that are measured: their inputs, and the bytes that any implementation must move."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import ml_dtypes
import numpy as np

ZIPF_EXPONENT = 1.2


@dataclass(frozen=True)
class Case:
    sizes: ClassVar[tuple[str, ...]]  # the fields that grow with the job
    grows: ClassVar[str]  # the one that counts the terms

    @property
    def name(self) -> str:
        """What the command line, the reports and asv call this case."""
        raise NotImplementedError

    def scaled(self, factor: float) -> Self:
        changes: dict[str, Any] = {name: max(4, round(getattr(self, name) * factor)) for name in self.sizes}
        return dataclasses.replace(self, **changes)

    @functools.lru_cache(1)  # noqa: B019 (it keeps one case alive, whose contestants share the inputs)
    def inputs(self) -> tuple[Any, ...]:
        return self.build(np.random.default_rng(0))

    def build(self, rng: np.random.Generator) -> tuple[Any, ...]:
        raise NotImplementedError

    @property
    def floor(self) -> int:
        """The bytes that the job must read and write, a row counting each time that it is selected; or 0."""
        return 0


def _normal(rng: np.random.Generator, *shape: int, dtype: str = "float32") -> Any:
    # Drawing every value of the largest inputs would take longer than measuring them.
    drawn = rng.standard_normal(min(math.prod(shape), 1_000_003), np.float32)
    return np.resize(drawn.astype(getattr(ml_dtypes, dtype, dtype)), shape)


def _draw(rng: np.random.Generator, count: int, bound: int, spread: str = "uniform") -> Any:
    if spread == "Zipf":
        return ((rng.zipf(ZIPF_EXPONENT, count) - 1) % bound).astype(np.int32)
    if spread == "mostly empty":
        return rng.choice(rng.integers(0, bound, bound // 100 + 1, np.int32), count)
    ids = rng.integers(0, 1 if spread == "one segment" else bound, count, np.int32)
    return np.sort(ids) if spread == "sorted" else ids


def abbreviated(number: int) -> str:
    return next(
        (f"{number // unit}{name}" for unit, name in ((10**6, "M"), (10**3, "k")) if not number % unit), str(number)
    )


@dataclass(frozen=True)
class Reduction(Case):
    rows: int
    width: int
    segments: int
    spread: str = "uniform"  # or Zipf, sorted, one segment, or mostly empty: 1% of the segments are used
    operation: str = "sum"
    dtype: str = "float32"
    grouped: bool = False  # whether segred has a Segments
    exact: bool = False
    values: str = "normal"  # or 30% NaN; or cancelling: each is met by its negative, far above what is left
    layout: str = "C order"  # or column-major; or transposed: a view whose axis 1 has the segments
    sizes = ("rows", "segments")
    grows = "rows"

    @property
    def name(self) -> str:
        notes = [self.spread, *[self.dtype] * (self.dtype != "float32"), *["Segments"] * self.grouped]
        notes += ["exact"] * self.exact + [self.values] * (self.values != "normal")
        notes += [self.layout] * (self.layout != "C order")
        sizes = f"{abbreviated(self.rows)} x {self.width} into {abbreviated(self.segments)}"
        return f"{self.operation} {sizes}, {', '.join(notes)}"

    @property
    def row_shape(self) -> tuple[int, ...]:
        return (self.width,) if self.width > 1 else ()

    def build(self, rng: np.random.Generator) -> tuple[Any, ...]:
        data = _normal(rng, self.rows, *self.row_shape, dtype=self.dtype)
        ids, pairs = _draw(rng, self.rows, self.segments, self.spread), self.rows // 3
        if self.values == "30% NaN":
            data[rng.random(data.shape, np.float32) < 0.3] = np.nan
        elif self.values == "cancelling":
            data[:pairs] *= 2.0 ** rng.integers(30, 100, data[:pairs].shape)
            data[pairs : 2 * pairs], ids[pairs : 2 * pairs] = -data[:pairs], ids[:pairs]
        data = np.asfortranarray(data) if self.layout == "column-major" else data
        return data.T if self.layout == "transposed" else data, ids

    @property
    def floor(self) -> int:
        integers = self.segments if self.grouped and self.spread == "sorted" else self.rows
        itemsize = np.dtype(getattr(ml_dtypes, self.dtype, self.dtype)).itemsize
        return (self.rows + self.segments) * self.width * itemsize + 4 * integers


@dataclass(frozen=True)
class Bags(Case):
    """Sums of rows of an embedding table."""

    table: int
    width: int
    lookups: int
    bags: int
    spread: str = "uniform"  # of the lookups
    sizes = ("table", "lookups", "bags")
    grows = "lookups"

    @property
    def name(self) -> str:
        table = f"{abbreviated(self.table)} x {self.width}"
        return f"bags, {abbreviated(self.lookups)} of {table} into {abbreviated(self.bags)}, {self.spread}"

    def build(self, rng: np.random.Generator) -> tuple[Any, ...]:
        indices = _draw(rng, self.lookups, self.table, self.spread)
        return _normal(rng, self.table, self.width), indices, _draw(rng, self.lookups, self.bags, "sorted")

    @property
    def floor(self) -> int:
        return 4 * ((self.lookups + self.bags) * self.width + 2 * self.lookups)


@dataclass(frozen=True)
class Matmul(Case):
    """A CSR matrix with duplicates, times a dense matrix or, with one column, a vector."""

    height: int
    inner: int
    columns: int
    entries: int
    spread: str  # of the entries over the rows: uniform, Zipf, or 2% of rows
    adjoint: bool = False
    exact: bool = False
    sizes = ("height", "inner", "entries")
    grows = "entries"

    @property
    def name(self) -> str:
        shape = " x ".join(map(abbreviated, (self.height, self.inner, self.columns)))
        return f"{'adjoint ' * self.adjoint}matmul {shape}, {abbreviated(self.entries)} entries, {self.spread}"

    def build(self, rng: np.random.Generator) -> tuple[Any, ...]:
        rows = _draw(rng, self.entries, self.height, self.spread)
        if self.spread == "2% of rows":
            rows = rng.choice(rng.choice(self.height, self.height // 50 + 1, replace=False), self.entries)
        indptr = np.searchsorted(np.sort(rows), np.arange(self.height + 1)).astype(np.int32)
        b = _normal(rng, self.height if self.adjoint else self.inner, *[self.columns] * (self.columns > 1))
        return _normal(rng, self.entries), _draw(rng, self.entries, self.inner), indptr, b

    def for_peers(self) -> tuple[Any, Any]:
        """Return both operands in the peers' quickest form: SciPy's CSR, with an adjoint transposed beforehand."""
        import scipy.sparse

        data, indices, indptr, b = self.inputs()
        a = scipy.sparse.csr_array((data, indices, indptr), (self.height, self.inner))
        return a.T.tocsr() if self.adjoint else a, b

    @property
    def floor(self) -> int:
        return 4 * (self.entries * (self.columns + 2) + (self.inner if self.adjoint else self.height) * self.columns)


@dataclass(frozen=True)
class Crop(Case):
    operation: str  # crop, image gradient or box gradient
    batch: int
    image: tuple[int, int, int]
    boxes: int
    side: int
    grows = "boxes"

    @property
    def name(self) -> str:
        return f"{self.operation} {self.image_shape}, {self.boxes} boxes of {self.side} x {self.side}"

    def scaled(self, factor: float) -> Self:
        height, width, depth = self.image
        shrunk = (max(2, round(side * factor**0.5)) for side in (height, width))
        sizes = self.batch, (next(shrunk), next(shrunk), depth), max(1, round(self.boxes * factor))
        return type(self)(self.operation, *sizes, self.side)

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.batch, *self.image

    def build(self, rng: np.random.Generator) -> tuple[Any, ...]:
        boxes = np.sort(rng.random((self.boxes, 2, 2), np.float32), axis=1).reshape(-1, 4)
        grads = _normal(rng, self.boxes, self.side, self.side, self.image[2])
        return _normal(rng, *self.image_shape), boxes, _draw(rng, self.boxes, self.batch), grads

    @property
    def floor(self) -> int:
        return 4 * (self.boxes * self.side**2 * self.image[2] + math.prod(self.image_shape))


@dataclass(frozen=True)
class Training(Case):
    """A forward and a backward pass of a gather and an unsorted reduction, as in a graph network."""

    edges: int
    width: int
    nodes: int
    spread: str = "uniform"
    operation: str = "sum"
    sizes = ("edges", "nodes")
    grows = "edges"

    @property
    def name(self) -> str:
        sizes = f"{abbreviated(self.edges)} x {self.width}, {abbreviated(self.nodes)} nodes"
        return f"gradient of gather and {self.operation}, {sizes}, {self.spread}"

    def build(self, rng: np.random.Generator) -> tuple[Any, ...]:
        sources, targets = (_draw(rng, self.edges, self.nodes, self.spread) for _ in range(2))
        return _normal(rng, self.nodes, self.width), sources, targets, _normal(rng, self.nodes, self.width)

    @property
    def floor(self) -> int:
        return 2 * 4 * (self.edges * (self.width + 2) + self.nodes * self.width)


@dataclass(frozen=True)
class Softmax(Case):
    """A forward and a backward pass over attention scores with unsorted ids."""

    edges: int
    heads: int
    nodes: int
    spread: str = "uniform"
    sizes = ("edges", "nodes")
    grows = "edges"

    @property
    def name(self) -> str:
        return (
            f"gradient of softmax, {abbreviated(self.edges)} x {self.heads} in {abbreviated(self.nodes)}, {self.spread}"
        )

    def build(self, rng: np.random.Generator) -> tuple[Any, ...]:
        scores, cotangent = (_normal(rng, self.edges, self.heads) for _ in range(2))
        return scores, _draw(rng, self.edges, self.nodes, self.spread), cotangent

    @property
    def floor(self) -> int:
        return 4 * self.edges * (5 * self.heads + 2)
