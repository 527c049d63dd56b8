"""The GPU's instructions that Python cannot spell. All of this backend's LLVM IR is here and in `_atomics`."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from segred._codegen.binding import Compiler, Function, VecType, quotient_of
from segred._codegen.vec import I8, I32, I64, Memory, Target, Vec, vector_type
from segred._core.dtypes import INT32, INT64, UINT32, DType
from segred.cuda._numba import cuda, intrinsic, models, register_model

WARP, WHOLE_WARP = 32, 0xFFFFFFFF
_I16, _F32, _F64 = ir.IntType(16), ir.FloatType(), ir.DoubleType()
_REGISTER = {_I16: "h", I32: "r", I64: "l", _F32: "f", _F64: "d"}
_BYTES = {I8: 1, _I16: 2, I32: 4, I64: 8, _F32: 4, _F64: 8}
GLOBAL, SHARED = 1, 3  # address spaces
SUFFIX = {_F32: "f32", _F64: "f64"}


@register_model(VecType)
class _VecModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VecType) -> None:
        super().__init__(manager, kind, kind.vector)


def ptx(builder: ir.IRBuilder, text: str, returns: Any, *operands: ir.Value, effects: bool = False) -> ir.Value:
    constraints = [f"={_REGISTER[returns]}"] if returns else []
    constraints += [_REGISTER[operand.type] for operand in operands] + ["~{memory}"] * effects
    signature = ir.FunctionType(returns or ir.VoidType(), [operand.type for operand in operands])
    return builder.asm(signature, text, ",".join(constraints), operands, effects)


def _each(builder: ir.IRBuilder, compute: Callable[..., ir.Value], *vectors: ir.Value) -> ir.Value:
    places = range(vectors[0].type.count)
    return _gather(builder, [compute(*(builder.extract_element(each, I32(i)) for each in vectors)) for i in places])


def _gather(builder: ir.IRBuilder, scalars: list[ir.Value]) -> ir.Value:
    vector = ir.Constant(ir.VectorType(scalars[0].type, len(scalars)), None)
    for i, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar, I32(i))
    return vector


def _in_words(vector: ir.VectorType) -> tuple[ir.Type, int]:
    """Return a type of the vector's size that moves in the fewest instructions, and their alignment."""
    size = vector.count * _BYTES[vector.element]
    if _BYTES[vector.element] >= 4:
        return (vector if vector.count > 1 else vector.element), min(size, 16)
    return (ir.VectorType(I32, size // 4) if size > 4 else ir.IntType(8 * size)), size


class _Gpu(Target):
    """Every access is aligned to its own size, or to 16 bytes."""

    def _map(self, text: str, returns: ir.Type, *vectors: ir.Value) -> ir.Value:
        return _each(self.builder, functools.partial(ptx, self.builder, text, returns), *vectors)

    def multiply(self, a: ir.Value, b: ir.Value) -> ir.Value:
        # Neither NVVM nor ptxas fuses an instruction that names its rounding.
        return self._map(f"mul.rn.{SUFFIX[a.type.element]} $0, $1, $2;", a.type.element, a, b)

    def sqrt(self, value: ir.Value) -> ir.Value:
        return self._map(f"sqrt.rn.{SUFFIX[value.type.element]} $0, $1;", value.type.element, value)

    def from_float16(self, bits: ir.Value) -> ir.Value:
        return self._map("cvt.f32.f16 $0, $1;", _F32, bits)

    def to_float16(self, value: ir.Value) -> ir.Value:
        return self._map("cvt.rn.f16.f32 $0, $1;", _I16, value)

    def load(self, address: ir.Value, vector: ir.VectorType) -> ir.Value:
        moved, alignment = _in_words(vector)
        value = self.builder.load(self.builder.bitcast(address, moved.as_pointer()), align=alignment)
        return self.builder.bitcast(self._opaque(value, vector), vector)

    def store(self, address: ir.Value, value: ir.Value) -> None:
        moved, alignment = _in_words(value.type)
        pointer = self.builder.bitcast(address, moved.as_pointer())
        self.builder.store(self._opaque(self.builder.bitcast(value, moved), value.type), pointer, align=alignment)

    def _opaque(self, words: ir.Value, vector: ir.VectorType) -> ir.Value:
        """Hide that words are short elements, which NVVM would move at most four at a time."""
        return self._map("mov.b32 $0, $1;", I32, words) if vector.count > 4 and _BYTES[vector.element] == 2 else words

    def shuffle_xor(self, values: Vec, distance: int, subwarp: int) -> Vec:
        lane = ptx(self.builder, "mov.u32 $0, %laneid;", I32)
        mask = self.builder.shl(I32((1 << subwarp) - 1), self.builder.and_(lane, I32(WARP - subwarp)))
        return _shuffle("bfly", mask, values, I32(distance))


def _shuffle(mode: str, mask: ir.Value, value: Vec, lane: ir.Value) -> Vec:
    builder, signature = value.target.builder, ir.FunctionType(I32, [I32] * 4)
    instruction = cgutils.get_or_insert_function(builder.module, signature, f"llvm.nvvm.shfl.sync.{mode}.i32")
    small = value.dtype.itemsize < 4
    words = value.astype(UINT32) if small else value.view(UINT32)
    words = _each(builder, lambda word: builder.call(instruction, [mask, word, lane, I32(WARP - 1)]), words.value)
    moved = Vec(value.target, words, UINT32)
    return moved.astype(value.dtype) if small else moved.view(value.dtype)


GPU = Compiler(_Gpu, intrinsic, cuda.jit(device=True, forceinline=True))
quotient = quotient_of(GPU)


@intrinsic
def pointer(context: Any, array: types.Array) -> Any:
    """Return the address of a shared array, which is indexed with no test for negative indices."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> ir.Value:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), emit


@intrinsic
def pointer_as(context: Any, address: types.CPointer, kind: types.NumberClass) -> Any:
    returns = types.CPointer(kind.instance_type)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> ir.Value:
        return builder.bitcast(values[0], context.get_value_type(returns))

    return returns(address, kind), emit


@intrinsic
def shifted_by(context: Any, address: types.CPointer, count: types.Integer) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> ir.Value:
        return builder.gep(values[0], [context.cast(builder, values[1], count, types.int64)])

    return address(address, count), emit


def registers(kind: types.Type, count: int) -> Function:
    """Return a function that declares `count` values. They stay in registers if all loops over them unroll."""

    @GPU.bind(types.CPointer(kind))
    def declare(target: Target) -> ir.Value:
        element = kind.vector if isinstance(kind, VecType) else ir.IntType(kind.bitwidth)
        cells = cgutils.alloca_once(target.builder, ir.ArrayType(element, count))
        return target.builder.gep(cells, [I32(0), I32(0)])

    return declare


@GPU.function
def from_lane(value: int, lane: int) -> int:
    return cuda.shfl_sync(WHOLE_WARP, value, lane)


def shuffler(kind: VecType) -> Function:
    """Return `cuda.shfl_sync` for one value of any type."""

    @GPU.bind(kind)
    def shuffle(target: Target, mask: Vec, value: Vec, lane: Vec) -> Vec:
        return _shuffle("idx", mask.astype(INT32).first, value, lane.astype(INT32).first)

    return shuffle


def address_in(builder: ir.IRBuilder, address: ir.Value, space: int) -> ir.Value:
    return builder.ptrtoint(builder.addrspacecast(address, I8.as_pointer(space)), I64)


def fresh_loader(dtype: DType, vector_width: int) -> Function:
    """Return a load of what another block has stored. It bypasses L1, which may hold an older copy."""

    @GPU.bind(VecType(dtype, vector_width))
    def load_fresh(target: Target, memory: Memory, at: Vec) -> Vec:
        builder, size = target.builder, dtype.itemsize * vector_width
        address, count = address_in(builder, memory.address(at, dtype), GLOBAL), min(-(-size // 4), 4)
        operands = f".v{count}.b32 {{{', '.join(f'${i}' for i in range(count))}}}" if count > 1 else f".u{8 * size} $0"
        signature = ir.FunctionType(ir.LiteralStructType([I32] * count) if count > 1 else I32, [I64])
        words = []
        for offset in range(0, size, 16):
            text = f"ld.volatile.global{operands}, [${count}+{offset}];"
            loaded = builder.asm(signature, text, "=r," * count + "l,~{memory}", [address], True)
            words += [builder.extract_value(loaded, i) for i in range(count)] if count > 1 else [loaded]
        bits = _gather(builder, words) if size >= 4 else builder.trunc(words[0], ir.IntType(8 * size))
        return Vec(target, builder.bitcast(bits, vector_type(dtype, vector_width)), dtype)

    return load_fresh


def failed_assertion(message: str) -> Function:
    """Return a step that does what a failed `assert` does in CUDA C++: it prints, and ends the context's work."""

    @GPU.bind()
    def fail(target: Target) -> None:
        builder, text = target.builder, I8.as_pointer()

        def constant(string: str) -> ir.Value:
            value = cgutils.make_bytearray(string.encode() + b"\0")
            variable = cgutils.add_global_variable(
                builder.module, value.type, builder.module.get_unique_name("text"), GLOBAL
            )
            variable.linkage, variable.global_constant, variable.initializer = "internal", True, value
            return builder.addrspacecast(builder.bitcast(variable, I8.as_pointer(GLOBAL)), text)

        signature = ir.FunctionType(ir.VoidType(), [text, text, I32, text, I64])
        function, place = cgutils.get_or_insert_function(builder.module, signature, "__assertfail"), constant("segred")
        builder.call(function, [constant(message), place, I32(0), place, I64(1)])

    bound: Function = fail
    return bound


@GPU.bind()
def report_fault(target: Target, flag: Memory) -> None:
    """Set the flag of a check, unless there is none."""
    address = target.scalar(target.builder.ptrtoint(flag.pointer, I64), INT64)
    with target.when(address.differs(0)):
        flag.store(address.like(0), address.like(1))
