"""Short vectors whose operators write LLVM IR, so that one rule serves every width and both backends."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from segred._core.dtypes import BOOL, FLOAT16, FLOAT32, UINT8, UINT32, DType, component, is_bfloat16, is_half, unsigned

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def vector_type(dtype: DType, count: int) -> ir.VectorType:
    """Return the type that holds `count` values. Complex parts alternate, and half types travel as their bits."""
    part = component(dtype)
    if part.kind == "f" and not is_half(part):
        element = ir.FloatType() if part == FLOAT32 else ir.DoubleType()
    else:
        element = ir.IntType(8 * part.itemsize)
    return ir.VectorType(element, count * (dtype.itemsize // part.itemsize))


class Target:
    """The place where code is being written, and the few instructions that differ between backends."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def multiply(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """Multiply floats in a way that no later stage fuses with an addition."""
        raise NotImplementedError

    def sqrt(self, value: ir.Value) -> ir.Value:
        raise NotImplementedError

    def from_float16(self, bits: ir.Value) -> ir.Value:
        raise NotImplementedError

    def to_float16(self, value: ir.Value) -> ir.Value:
        raise NotImplementedError

    def load(self, address: ir.Value, vector: ir.VectorType) -> ir.Value:
        raise NotImplementedError

    def store(self, address: ir.Value, value: ir.Value) -> None:
        raise NotImplementedError

    def load_unless(self, skip: Vec, memory: Memory, at: Vec, dtype: DType, count: int) -> Vec:
        """Load values, or give zeros and touch no memory."""
        return self.choose(skip, lambda: self.zeros(dtype, count), lambda: memory.load(at, dtype, count))

    def shuffle_xor(self, values: Vec, distance: int, subwarp: int) -> Vec:
        """Swap values with the thread whose number differs by the bit `distance`, in an aligned subwarp."""
        raise NotImplementedError

    def close_loop(self, branch: ir.Instruction) -> None:
        """Tell the compiler how to treat the loop that this branch repeats."""

    def constant(self, number: complex, dtype: DType, count: int) -> Vec:
        parts = np.full(count, number, dtype).view(UINT8 if dtype == BOOL else component(dtype)).tolist()
        return Vec(self, ir.Constant(vector_type(dtype, count), parts), dtype)

    def zeros(self, dtype: DType, count: int) -> Vec:
        return Vec(self, vector_type(dtype, count)(None), dtype)

    def scalar(self, value: ir.Value, dtype: DType) -> Vec:
        undefined = ir.Constant(ir.VectorType(value.type, 1), None)
        return Vec(self, self.builder.insert_element(undefined, value, I32(0)), dtype)

    def choose(
        self, test: Vec, if_true: Callable[[], Vec], if_false: Callable[[], Vec], likely: bool | None = None
    ) -> Vec:
        """Branch on one element. LLVM may still compute a short side ahead of the test, unless it is unlikely."""
        ends = []
        with self.either(test, likely) as sides:
            for side, compute in zip(sides, (if_true, if_false), strict=True):
                with side:
                    ends.append((compute(), self.builder.block))
        merged = self.builder.phi(ends[0][0].value.type)
        for end, block in ends:
            merged.add_incoming(end.value, block)
        return Vec(self, merged, ends[0][0].dtype)

    def when(self, test: Vec, likely: bool | None = None) -> Any:
        """Return a context whose code runs only if one element is true."""
        return self.builder.if_then(test.first, likely)

    def either(self, test: Vec, likely: bool | None = None) -> Any:
        """Return a context that gives two more: for code that runs if one element is true, and if it is not."""
        return self.builder.if_else(test.first, likely)

    def local(self, dtype: DType, count: int, alignment: int | None = None) -> Memory:
        """Return room on the stack, which unlike a `Variable` takes an index."""
        room = cgutils.alloca_once(self.builder, ir.ArrayType(vector_type(dtype, 1).element, count))
        room.align = alignment
        return Memory(self, room)

    def variable(self, initial: Vec) -> Variable:
        return Variable(self, cgutils.alloca_once_value(self.builder, initial.value), initial.dtype)

    def loop(self, start: Vec, stop: Vec, step: int, body: Callable[..., Any], *carried: Vec) -> list[Vec]:
        """Do ``carried = body(i, *carried)`` for each i in ``range(start, stop, step)``."""
        builder, before = self.builder, self.builder.block
        test, inside, done = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        i, *current = (Vec(self, builder.phi(each.value.type), each.dtype) for each in (start, *carried))
        builder.cbranch((i < stop).first, inside, done)
        builder.position_at_end(inside)
        following = (i + step, *(body(i, *current) or ()))
        for phi, first, later in zip((i, *current), (start, *carried), following, strict=True):
            phi.value.add_incoming(first.value, before)
            phi.value.add_incoming(later.value, builder.block)
        self.close_loop(builder.branch(test))
        builder.position_at_end(done)
        return current

    @contextlib.contextmanager
    def as_long_as(self, test: Callable[[], Vec]) -> Iterator[None]:
        """Return a context whose code repeats while one element is true."""
        builder = self.builder
        head, inside, done = (builder.append_basic_block() for _ in range(3))
        builder.branch(head)
        builder.position_at_end(head)
        builder.cbranch(test().first, inside, done)
        builder.position_at_end(inside)
        yield
        self.close_loop(builder.branch(head))
        builder.position_at_end(done)

    @contextlib.contextmanager
    def counting(self, start: Vec, stop: Vec, step: int = 1) -> Iterator[Vec]:
        """Return a context whose code runs for each number in ``range(start, stop, step)``."""
        number = self.variable(start)
        with self.as_long_as(lambda: number.value < stop):
            yield number.value
            number.value += step


@dataclass
class Variable:
    """A `Vec` that branches and loops may change."""

    target: Target
    cell: ir.Value
    dtype: DType

    @property
    def value(self) -> Vec:
        return Vec(self.target, self.target.builder.load(self.cell), self.dtype)

    @value.setter
    def value(self, new: Vec) -> None:
        self.target.builder.store(new.value, self.cell)


@dataclass(frozen=True)
class Memory:
    """A pointer that takes its element type from each access."""

    target: Target
    pointer: ir.Value

    def address(self, at: Vec, dtype: DType) -> ir.Value:
        builder = self.target.builder
        return builder.gep(builder.bitcast(self.pointer, I8.as_pointer()), [(at * dtype.itemsize).first])

    def shifted(self, at: Vec, dtype: DType = UINT8) -> Memory:
        return Memory(self.target, self.address(at, dtype))

    def if_else(self, test: Vec, other: Memory) -> Memory:
        return Memory(self.target, self.target.builder.select(test.first, self.pointer, other.pointer))

    def load(self, at: Vec, dtype: DType, count: int) -> Vec:
        return Vec(self.target, self.target.load(self.address(at, dtype), vector_type(dtype, count)), dtype)

    def load_strided(self, at: Vec, stride: Vec, dtype: DType, count: int) -> Vec:
        """Load real values that lie `stride` apart."""
        vector = vector_type(dtype, count)(None)
        for i in range(count):
            vector = self.target.builder.insert_element(vector, self.load(at + stride * i, dtype, 1).first, I32(i))
        return Vec(self.target, vector, dtype)

    def store(self, at: Vec, values: Vec) -> None:
        self.target.store(self.address(at, values.dtype), values.value)


@dataclass(frozen=True, eq=False)
class Vec:
    """Values of one type, side by side. A comparison gives a mask, which serves `where`, `&`, `|` and `~`."""

    target: Target
    value: ir.Value
    dtype: DType

    def __len__(self) -> int:
        return int(self.value.type.count) // (2 if self.dtype.kind == "c" else 1)

    @property
    def first(self) -> ir.Value:
        return self.target.builder.extract_element(self.value, I32(0))

    def like(self, other: Vec | float) -> Vec:
        return other if isinstance(other, Vec) else self.target.constant(other, self.dtype, len(self))

    def _apply(self, other: Vec | float, **instructions: str) -> Vec:
        """Apply the instruction given for this type's kind, or else the one for signed integers."""
        name = instructions.get(component(self.dtype).kind) or instructions["i"]
        return Vec(self.target, getattr(self.target.builder, name)(self.value, self.like(other).value), self.dtype)

    def __add__(self, other: Vec | float) -> Vec:
        return self._apply(other, f="fadd", i="add")

    def __sub__(self, other: Vec | float) -> Vec:
        return self._apply(other, f="fsub", i="sub")

    def __neg__(self) -> Vec:
        parts = self.view(component(self.dtype))
        return (parts.like(-0.0) - parts).view(self.dtype)

    def __rsub__(self, other: float) -> Vec:
        return self.like(other) - self

    def __mul__(self, other: Vec | float) -> Vec:
        other = self.like(other)
        if self.dtype.kind == "c":
            (a, b), (c, d) = self.parts(), other.parts()
            return complex_from(a * c - b * d, a * d + b * c)
        if self.dtype.kind == "f":
            return Vec(self.target, self.target.multiply(self.value, other.value), self.dtype)
        return self._apply(other, i="mul")

    def __truediv__(self, other: Vec | float) -> Vec:
        """Divide. Integers truncate towards zero."""
        return self._apply(other, f="fdiv", i="sdiv", u="udiv")

    def __and__(self, other: Vec | int) -> Vec:
        return self._apply(other, i="and_")

    def __or__(self, other: Vec | int) -> Vec:
        return self._apply(other, i="or_")

    def __xor__(self, other: Vec | int) -> Vec:
        return self._apply(other, i="xor")

    def __invert__(self) -> Vec:
        return Vec(self.target, self.target.builder.not_(self.value), self.dtype)

    def __lshift__(self, other: Vec | int) -> Vec:
        return self._apply(other, i="shl")

    def __rshift__(self, other: Vec | int) -> Vec:
        return self._apply(other, i="ashr", u="lshr")

    def _compare(self, relation: str, other: Vec | float) -> Vec:
        builder = self.target.builder
        floats = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
        compare = {"f": floats, "i": builder.icmp_signed}.get(self.dtype.kind, builder.icmp_unsigned)
        return Vec(self.target, compare(relation, self.value, self.like(other).value), BOOL)

    def __lt__(self, other: Vec | float) -> Vec:
        return self._compare("<", other)

    def __gt__(self, other: Vec | float) -> Vec:
        return self._compare(">", other)

    def __le__(self, other: Vec | float) -> Vec:
        return self._compare("<=", other)

    def __ge__(self, other: Vec | float) -> Vec:
        return self._compare(">=", other)

    def equals(self, other: Vec | float) -> Vec:
        return self._compare("==", other)

    def differs(self, other: Vec | float) -> Vec:
        return self._compare("!=", other)

    def __abs__(self) -> Vec:
        return where(self < 0, -self, self)

    def sqrt(self) -> Vec:
        return Vec(self.target, self.target.sqrt(self.value), self.dtype)

    def _shuffled(self, other: Vec, picks: Iterable[int], dtype: DType) -> Vec:
        picks = list(picks)
        mask = ir.Constant(ir.VectorType(I32, len(picks)), picks)
        return Vec(self.target, self.target.builder.shuffle_vector(self.value, other.value, mask), dtype)

    def repeat(self, count: int) -> Vec:
        """Return `count` copies of a single value."""
        return self._shuffled(self, list(range(self.value.type.count)) * count, self.dtype)

    def split(self, pieces: int | None = None) -> list[Vec]:
        """Cut into equal pieces, by default of one value each."""
        count = self.value.type.count
        size = count // (pieces or len(self))
        return [self._shuffled(self, range(start, start + size), self.dtype) for start in range(0, count, size)]

    def each_repeated(self, count: int) -> Vec:
        """Return `count` copies of the first real value, then of the second, and so on."""
        return self._shuffled(self, (i // count for i in range(len(self) * count)), self.dtype)

    def columns(self, width: int) -> list[Vec]:
        """Take real values for rows of `width`, and return the columns."""
        return [self._shuffled(self, range(start, len(self), width), self.dtype) for start in range(width)]

    def transposed(self, width: int) -> Vec:
        """Take real values for rows of `width`, and return them column by column."""
        return self._shuffled(self, (i for start in range(width) for i in range(start, len(self), width)), self.dtype)

    def padded(self, count: int) -> Vec:
        """Return `count` values: these, and then zeros."""
        size = self.value.type.count
        return self._shuffled(self.like(0), (min(i, size) for i in range(count * size // len(self))), self.dtype)

    def parts(self) -> tuple[Vec, Vec]:
        real, imag = (self._shuffled(self, range(start, 2 * len(self), 2), component(self.dtype)) for start in (0, 1))
        return real, imag

    def view(self, dtype: DType) -> Vec:
        vector = vector_type(dtype, len(self) * self.dtype.itemsize // dtype.itemsize)
        return Vec(self.target, self.target.builder.bitcast(self.value, vector), dtype)

    def bits(self) -> Vec:
        return self.view(unsigned(self.dtype))

    def astype(self, dtype: DType) -> Vec:
        """Convert as NumPy does: floats round to nearest even, and integers wrap."""
        if dtype == self.dtype:
            return self
        if self.dtype == BOOL:
            return self._cast("zext", UINT8, self.differs(0)).astype(dtype)
        if is_half(self.dtype):
            return self._from_half().astype(dtype)
        if is_half(dtype):
            return self.astype(FLOAT32)._to_half(dtype)
        if dtype == BOOL:
            return self._cast("zext", BOOL, self.differs(0))
        if dtype.kind == "c" and self.dtype.kind != "c":
            real = self.astype(component(dtype))
            return complex_from(real, real.like(0))
        source, grows = component(self.dtype).kind, dtype.itemsize > self.dtype.itemsize
        if component(dtype).kind == "f":
            return self._cast({"f": "fpext" if grows else "fptrunc", "i": "sitofp", "u": "uitofp"}[source], dtype)
        return self._cast(
            "fptosi" if source == "f" else {"i": "sext", "u": "zext"}[source] if grows else "trunc", dtype
        )

    def _cast(self, instruction: str, dtype: DType, source: Vec | None = None) -> Vec:
        cast: Any = getattr(self.target.builder, instruction)
        return Vec(self.target, cast((source or self).value, vector_type(dtype, len(self))), dtype)

    def _from_half(self) -> Vec:
        if is_bfloat16(self.dtype):
            return (self.bits().astype(UINT32) << 16).view(FLOAT32)
        return Vec(self.target, self.target.from_float16(self.value), FLOAT32)

    def _to_half(self, dtype: DType) -> Vec:
        if dtype == FLOAT16:
            return Vec(self.target, self.target.to_float16(self.value), dtype)
        bits = self.bits()
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return where(self.differs(self), bits.like(0x7FC0), nearest_even).astype(unsigned(dtype)).view(dtype)


def where(mask: Vec, if_true: Vec, if_false: Vec) -> Vec:
    if if_true.dtype.kind == "c":  # each part needs the mask
        mask = mask._shuffled(mask, (i // 2 for i in range(2 * len(mask))), BOOL)
    return Vec(mask.target, mask.target.builder.select(mask.value, if_true.value, if_false.value), if_true.dtype)


def lesser(a: Vec, b: Vec | float) -> Vec:
    return where(a < b, a, a.like(b))


def greater(a: Vec, b: Vec | float) -> Vec:
    return where(a > b, a, a.like(b))


def joined(*pieces: Vec) -> Vec:
    """Put side by side pieces of one length, as many as a power of two."""
    if len(pieces) == 1:
        return pieces[0]
    first, second = joined(*pieces[: len(pieces) // 2]), joined(*pieces[len(pieces) // 2 :])
    return first._shuffled(second, range(2 * first.value.type.count), first.dtype)


def complex_from(real: Vec, imag: Vec) -> Vec:
    picks = (element + side for element in range(len(real)) for side in (0, len(real)))
    return real._shuffled(imag, picks, np.dtype(f"c{2 * real.dtype.itemsize}"))
