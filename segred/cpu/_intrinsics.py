"""The CPU's instructions that Python cannot spell."""

import contextlib
import functools
import platform
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_model

from segred._codegen.binding import Compiler, VecType
from segred._codegen.vec import I8, I32, I64, Memory, Target, Vec, lesser, vector_type, where
from segred._core.device import flattened
from segred._core.dtypes import INT64, UINT8, DType

OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "no_cpython_wrapper": True, "_nrt": False}
_X86 = platform.machine().lower() in ("x86_64", "amd64")
_ARM = platform.machine().lower() in ("aarch64", "arm64")
_FLUSH_MODES = 0x8040 if _X86 else 0x1080001  # FTZ and DAZ in MXCSR; FZ, FZ16 and FIZ in FPCR
CACHE_LINE = 64
_BATCH = 8


@register_model(VecType)
class _VecModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VecType) -> None:
        super().__init__(manager, kind, kind.vector)


@functools.cache
def processor() -> tuple[str, str, str]:
    """Return the triple, the name and the features of the processor that Numba compiles for."""
    return cpu_target.target_context.codegen().magic_tuple()


@functools.cache
def _has(feature: str) -> bool:
    return f"+{feature}" in processor()[2].split(",")


def converts_float16() -> bool:
    """Tell whether float16 has instructions. Without them LLVM calls a library that may be missing."""
    return not _X86 or _has("f16c")


def register_bytes() -> int:
    """Return how much a loop may keep in vector registers: eight of AVX-512 or AVX2, or sixteen of NEON."""
    return 512 if _has("avx512f") else 256


def vector_width_for(columns: int, most: int) -> int:
    """Return how many columns to handle as one value. Few widths keep the compiled variants few."""
    columns = most if columns >= most else int(columns) if columns < 4 else 1 << int(columns.bit_length() - 1)
    return columns if columns == 3 else 1 << (columns.bit_length() - 1)


def _call(builder: ir.IRBuilder, name: str, returns: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


class _Cpu(Target):
    def multiply(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.fmul(a, b)

    def sqrt(self, value: ir.Value) -> ir.Value:
        name = f"llvm.sqrt.v{value.type.count}{value.type.element.intrinsic_name}"
        return _call(self.builder, name, value.type, value)

    def from_float16(self, bits: ir.Value) -> ir.Value:
        halves = self.builder.bitcast(bits, ir.VectorType(ir.HalfType(), bits.type.count))
        return self.builder.fpext(halves, ir.VectorType(ir.FloatType(), bits.type.count))

    def to_float16(self, value: ir.Value) -> ir.Value:
        halves = self.builder.fptrunc(value, ir.VectorType(ir.HalfType(), value.type.count))
        return self.builder.bitcast(halves, ir.VectorType(ir.IntType(16), value.type.count))

    def load(self, address: ir.Value, vector: ir.VectorType) -> ir.Value:
        return self.builder.load(self.builder.bitcast(address, vector.as_pointer()), align=1)

    def store(self, address: ir.Value, value: ir.Value) -> None:
        self.builder.store(value, self.builder.bitcast(address, value.type.as_pointer()), align=1)

    def load_unless(self, skip: Vec, memory: Memory, at: Vec, dtype: DType, count: int) -> Vec:
        if count == 1:
            return self.choose(skip, lambda: self.zeros(dtype, 1), lambda: memory.load(at, dtype, 1), likely=False)
        # Choosing the address takes no branch, and leaves the registers to the totals.
        builder, vector = self.builder, vector_type(dtype, count)
        zeros = cgutils.global_constant(builder, "zeros", vector(None)).bitcast(I8.as_pointer())
        return Vec(self, self.load(builder.select(skip.first, zeros, memory.address(at, dtype)), vector), dtype)

    def close_loop(self, branch: ir.Instruction) -> None:
        # Unrolling adds a branch on the loop's length, which short segments mispredict, and takes long to compile.
        module = self.builder.module
        loop = ir.MDValue(module, [module.add_metadata(["llvm.loop.unroll.disable"])], str(len(module.metadata)))
        loop.operands = loop, *loop.operands
        branch.set_metadata("llvm.loop", loop)


CPU = Compiler(_Cpu, intrinsic, njit(forceinline=True, **OPTIONS))


@CPU.bind()
def prefetch(target: Target, memory: Memory, byte: Vec) -> None:
    """Ask for a cache line. Any address will do: a prefetch cannot fault."""
    _call(target.builder, "llvm.prefetch.p0", ir.VoidType(), memory.address(byte, UINT8), I32(0), I32(3), I32(1))


@intrinsic
def advance(context: Any, pointer: types.CPointer, elements: types.Integer) -> Any:
    """Return ``pointer + elements``."""
    return pointer(pointer, types.int64), lambda context, builder, signature, values: builder.gep(values[0], values[1:])


@CPU.bind(types.int64)
def add_and_fetch(target: Target, counters: Memory, at: Vec, amount: Vec) -> Vec:
    """Add to an int64 atomically. Whoever sees the new value also sees this thread's earlier stores."""
    address = target.builder.bitcast(counters.address(at, INT64), I64.as_pointer())
    return target.scalar(target.builder.atomic_rmw("add", address, amount.first, "acq_rel"), INT64) + amount


def call_kernel(address: Vec, arguments: Sequence[Any]) -> Vec:
    """Return the result of the compiled kernel at an address, or -1 if it raised. It ignores any words too many.

    Numba passes where to put the result and an exception, and then each field of each argument by itself.
    """
    builder, target = address.target.builder, address.target
    places = [
        builder.ptrtoint(result := cgutils.alloca_once(builder, I64), I64),
        builder.ptrtoint(cgutils.alloca_once(builder, I64), I64),
    ]
    words = [
        builder.ptrtoint(each.pointer, I64) if isinstance(each, Memory) else each.first for each in flattened(arguments)
    ]
    function = builder.inttoptr(address.first, ir.FunctionType(I32, [I64] * (2 + len(words))).as_pointer())
    status = builder.call(function, [*places, *words])
    return target.scalar(
        builder.select(builder.icmp_signed("==", status, I32(0)), builder.load(result), I64(-1)), INT64
    )


def _access_mxcsr(builder: ir.IRBuilder, instruction: str, value: ir.Value) -> ir.Value:
    cell = cgutils.alloca_once_value(builder, builder.trunc(value, I32))
    _call(builder, f"llvm.x86.sse.{instruction}", ir.VoidType(), builder.bitcast(cell, I8.as_pointer()))
    return builder.zext(builder.load(cell), I64)


def _read_modes(builder: ir.IRBuilder) -> ir.Value:
    if _X86:
        return _access_mxcsr(builder, "stmxcsr", I64(0))
    return _call(builder, "llvm.aarch64.get.fpcr", I64) if _ARM else I64(0)


def _write_modes(builder: ir.IRBuilder, modes: ir.Value) -> None:
    if _X86:
        _access_mxcsr(builder, "ldmxcsr", modes)
    elif _ARM:
        _call(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), modes)


@CPU.bind(types.int64)
def keep_subnormals(target: Target) -> Vec:
    """Clear the flush modes that another library may have set on this thread. Returns what `restore_modes` takes."""
    modes = target.scalar(_read_modes(target.builder), INT64)
    with target.when((modes & _FLUSH_MODES).differs(0), likely=False):
        _write_modes(target.builder, (modes & ~_FLUSH_MODES).first)
    return modes


@CPU.bind()
def restore_modes(target: Target, modes: Vec) -> None:
    with target.when((modes & _FLUSH_MODES).differs(0), likely=False):
        _write_modes(target.builder, modes.first)


@CPU.bind(types.int64)
def share(target: Target, total: Vec, task: Vec, tasks: Vec) -> Vec:
    """Return where a task's even share of ``range(total)`` begins."""
    each = total / tasks
    return each * task + (total - each * tasks) * task / tasks


@CPU.bind(types.int64)
def clamp(target: Target, value: Vec, lowest: Vec, highest: Vec) -> Vec:
    return where(value < lowest, lowest, where(value > highest, highest, value))


def over_share(outer: Vec, inner: Vec, task: Vec, tasks: Vec, body: Callable[[Vec, Vec, Vec], None]) -> None:
    """Do ``body(row, start, stop)`` for each row that has columns in a task's even share of an (outer, inner) table."""
    target, zero = outer.target, outer.like(0)
    low, high = (share.rule(target, outer * inner, each, tasks) for each in (task, task + 1))
    with target.counting(low / inner, (high + inner - 1) / inner) as row:
        body(row, *(clamp.rule(target, each - row * inner, zero, inner) for each in (low, high)))


@contextlib.contextmanager
def over_columns(vector_width: int, stop: Vec, stretch: Vec, start: Vec | None = None) -> Iterator[Vec]:
    """Return a context for the first column of each vector. A stretch's last overlaps the one before, for no mask."""
    target = stop.target
    following, stretch_end = target.variable(start or stop.like(0)), target.variable(stretch)
    with target.as_long_as(lambda: following.value < stop):
        column = lesser(following.value, stretch_end.value - vector_width)
        yield column
        following.value = column + vector_width
        stretch_end.value = where(
            following.value.equals(stretch_end.value), stretch_end.value + stretch, stretch_end.value
        )


def in_batches(start: Vec, stop: Vec, body: Callable[..., Any], *carried: Vec) -> list[Vec]:
    """Do ``carried = body(first, size, *carried)`` over a range. Reading a batch's ids before its stores is quicker."""
    middle, loop = stop - ((stop - start) & (_BATCH - 1)), start.target.loop
    batched = loop(start, middle, _BATCH, lambda first, *others: body(first, _BATCH, *others), *carried)
    return loop(middle, stop, 1, lambda first, *others: body(first, 1, *others), *batched)
