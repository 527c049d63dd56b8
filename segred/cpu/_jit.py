"""Compiles CPU kernels. They take raw pointers, which keeps both compiling and calling them quick."""

import functools
import os
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from llvmlite.binding import ffi
from numba import config, njit, types
from numba.core import cgutils
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.datamodel import default_manager
from numba.core.pythonapi import _unboxers
from numba.extending import NativeValue, models, register_model, unbox

from segred._codegen.binding import Function, name_variant, parameter_types
from segred._codegen.cache import KernelCache
from segred._codegen.vec import I8, I64
from segred._core.dtypes import DType
from segred.cpu._intrinsics import OPTIONS, keep_subnormals, restore_modes

# A child that inherited either lock from another thread could never compile. A fork takes the last one first.
if hasattr(os, "register_at_fork"):
    for _lock in (ffi.lib._lock._lock, global_compiler_lock):
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _rebuilt(context: Any, payload: tuple[Any, ...]) -> CompileResult:
    return CompileResult._rebuild(context, *payload)


class _ArrayData(types.CPointer):
    """A pointer that Python passes as an ndarray or an address."""

    def __init__(self, dtype: types.Type) -> None:
        super().__init__(dtype)
        self.name = f"data({dtype})"


register_model(_ArrayData)(models.PointerModel)


@unbox(_ArrayData)
def _unbox_array_data(kind: _ArrayData, array: ir.Value, c: Any) -> NativeValue:
    pointer = c.context.get_value_type(kind)
    result = cgutils.alloca_once(c.builder, pointer)
    type_field = c.builder.bitcast(c.pyapi.get_type(array), I8.as_pointer())
    is_address = c.builder.icmp_unsigned(
        "==", type_field, c.builder.bitcast(c.pyapi.get_c_object("PyLong_Type"), I8.as_pointer())
    )
    with c.builder.if_else(is_address) as (address, ndarray):
        with address:
            c.builder.store(c.builder.bitcast(c.pyapi.long_as_voidptr(array), pointer), result)
        with ndarray:
            # PyArray_DATA: the first field after the object's header.
            field = c.builder.gep(c.builder.bitcast(array, I8.as_pointer()), [I64(object.__basicsize__)])
            c.builder.store(c.builder.load(c.builder.bitcast(field, pointer.as_pointer())), result)
    return NativeValue(c.builder.load(result))


def kernel(
    variant: object = None, is_called_from_c: bool = False, **pointees: DType | None
) -> Callable[[Function], Function]:
    """Compile a kernel now, or load it from disk. The result checks nothing about its arguments."""

    def decorate(function: Function) -> Function:
        if config.DISABLE_JIT:
            raise RuntimeError("segred's kernels must be compiled; unset NUMBA_DISABLE_JIT")
        options = OPTIONS | {"no_cfunc_wrapper": not is_called_from_c}
        compiling = kernel.__code__, options, parameter_types, _ArrayData  # bare code brings none of its globals
        name_variant(function, (variant, pointees, compiling), default_manager._handlers, _unboxers.functions)
        dispatcher = njit(nogil=True, **options)(function)
        processor = dispatcher.targetctx.codegen().magic_tuple()
        dispatcher._cache = KernelCache(function, processor, CompileResult._reduce, _rebuilt)
        entry: Function = dispatcher.compile(types.int64(*parameter_types(function, pointees, _ArrayData)))
        (_compiled[entry],) = dispatcher.overloads.values()
        return entry

    return decorate


_compiled: dict[Function, CompileResult] = {}  # these own the machine code


def native_address(entry: Function) -> int:
    """Return where a kernel's own code begins, which `call_kernel` takes."""
    return _compiled[entry].library.get_pointer_to_function(_compiled[entry].fndesc.llvm_func_name)


@functools.cache
def c_address(entry: Function) -> int:
    return _compiled[entry].library.get_pointer_to_function(_compiled[entry].fndesc.llvm_cfunc_wrapper_name)


def with_subnormals(function: Callable[..., object], *arguments: object) -> None:
    """Call a function so that NumPy's conversions keep subnormals too, on a thread where a library flushes them."""
    switch = _switch_kernel()
    modes = switch(True, 0)
    try:
        function(*arguments)
    finally:
        switch(False, modes)


@functools.cache
def _switch_kernel() -> Function:
    @kernel()
    def switch_modes(keeps: int, modes: int) -> int:
        if keeps:
            return keep_subnormals()
        restore_modes(modes)
        return 0

    return switch_modes
