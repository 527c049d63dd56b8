"""Compiles CPU kernels, and calls them. A kernel is the address of code that takes int64s and raw pointers."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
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
from segred._codegen.vec import I8, I32, I64, Memory, Target, Vec
from segred._core.dtypes import INT64, DType
from segred.cpu._intrinsics import CPU, OPTIONS, call_kernel, keep_subnormals, restore_modes

Kernel: TypeAlias = int
MOST_WORDS = 48  # of a kernel's arguments

# A child that inherited either lock from another thread could never compile. A fork takes the last one first.
if hasattr(os, "register_at_fork"):
    for _lock in (ffi.lib._lock._lock, global_compiler_lock):
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

_compiled: list[CompileResult] = []  # these own the machine code


def kernel(variant: object = None, **pointees: DType | None) -> Callable[[Function], Kernel]:
    """Compile a function that returns an int now, or load it from disk."""

    def decorate(function: Function) -> Kernel:
        compiled = _compile(function, (variant, pointees), parameter_types(function, pointees))
        return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)

    return decorate


def c_function(function: Function, **pointees: DType | None) -> int:
    """Like `kernel`, for a caller in C."""
    compiled = _compile(function, pointees, parameter_types(function, pointees), no_cfunc_wrapper=False)
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name)


def _compile(function: Function, variant: object, parameters: tuple[Any, ...], **changes: bool) -> CompileResult:
    if config.DISABLE_JIT:
        raise RuntimeError("segred's kernels must be compiled; unset NUMBA_DISABLE_JIT")
    options = OPTIONS | changes
    compiling = _compile.__code__, options, parameter_types, parameters  # bare code brings none of its globals
    name_variant(function, (variant, compiling), default_manager._handlers, _unboxers.functions)
    dispatcher = njit(**options)(function)
    processor = dispatcher.targetctx.codegen().magic_tuple()
    dispatcher._cache = KernelCache(function, processor, CompileResult._reduce, _rebuilt)
    dispatcher.compile(types.int64(*parameters))
    (compiled,) = dispatcher.overloads.values()
    _compiled.append(compiled)
    return compiled


def _rebuilt(context: Any, payload: tuple[Any, ...]) -> CompileResult:
    return CompileResult._rebuild(context, *payload)


class _Words(types.CPointer):
    """Python passes a tuple: the class `np.ndarray`, and then integers, or ndarrays that stand for their addresses."""

    def __init__(self) -> None:
        super().__init__(types.int64)
        self.name = "words"


register_model(_Words)(models.PointerModel)


@unbox(_Words)
def _unbox_words(kind: _Words, items: ir.Value, c: Any) -> NativeValue:
    builder, api = c.builder, c.pyapi
    words, ndarray = cgutils.alloca_once(builder, I64, 1 + MOST_WORDS), api.tuple_getitem(items, 0)
    get_item = api._get_function(ir.FunctionType(api.pyobj, [api.pyobj, I64]), "PyTuple_GetItem")
    is_subclass = api._get_function(ir.FunctionType(I32, [api.pyobj] * 2), "PyType_IsSubtype")
    with cgutils.for_range(builder, api.tuple_size(items), I64(1)) as loop:
        item, word = builder.call(get_item, [items, loop.index]), builder.gep(words, [builder.sub(loop.index, I64(1))])
        is_array = builder.icmp_signed("!=", builder.call(is_subclass, [api.get_type(item), ndarray]), I32(0))
        with builder.if_else(is_array) as (array, integer):
            with array:  # PyArray_DATA: the first field after the object's header
                field = builder.gep(builder.bitcast(item, I8.as_pointer()), [I64(object.__basicsize__)])
                builder.store(builder.load(builder.bitcast(field, I64.as_pointer())), word)
            with integer:
                builder.store(api.long_as_longlong(item), word)
    return NativeValue(words, is_error=api.c_api_error())


@CPU.bind(types.int64)
def _call_with(target: Target, words: Memory) -> Vec:
    address, *arguments = (words.load(target.constant(i, INT64, 1), INT64, 1) for i in range(1 + MOST_WORDS))
    return call_kernel(address, arguments)


@functools.cache
def caller() -> Function:
    """Return the one way from Python into all kernels, which spares each the time that its own would take to compile.

    ``caller()((np.ndarray, kernel, *words))`` releases the GIL, and checks nothing about the words.
    """

    def call_words(words: Any) -> int:
        return _call_with(words)

    entry: Function = _compile(call_words, None, (_Words(),), no_cpython_wrapper=False, nogil=True).entry_point
    return entry


def call(address: Kernel, *words: Any) -> int:
    return caller()((np.ndarray, address, *words))


def with_subnormals(function: Callable[..., object], *arguments: object) -> None:
    """Call a function so that NumPy's conversions keep subnormals too, on a thread where a library flushes them."""
    switch = _switch_kernel()
    modes = call(switch, True, 0)
    try:
        function(*arguments)
    finally:
        call(switch, False, modes)


@functools.cache
def _switch_kernel() -> Kernel:
    @kernel()
    def switch_modes(keeps: int, modes: int) -> int:
        if keeps:
            return keep_subnormals()
        restore_modes(modes)
        return 0

    return switch_modes
