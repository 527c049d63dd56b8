"""Compiles CPU kernels. They take raw pointers, which keeps both compiling and calling them quick."""

import os
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, njit, types
from numba.core import cgutils
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import NativeValue, models, register_model, unbox

from segred._codegen.binding import Function, name_variant, parameter_types
from segred._codegen.cache import KernelCache
from segred._codegen.lanes import I8, I64
from segred._dtypes import DType
from segred.cpu._intrinsics import OPTIONS

# A child that inherited this lock from another thread could never compile.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def _rebuilt(context: Any, payload: tuple[Any, ...]) -> CompileResult:
    return CompileResult._rebuild(context, *payload)


class _ArrayData(types.CPointer):
    """A pointer that Python passes as an ndarray or None."""

    def __init__(self, dtype: types.Type) -> None:
        super().__init__(dtype)
        self.name = f"data({dtype})"


register_model(_ArrayData)(models.PointerModel)


@unbox(_ArrayData)
def _unbox_array_data(kind: _ArrayData, array: ir.Value, c: Any) -> NativeValue:
    pointer = c.context.get_value_type(kind)
    result = cgutils.alloca_once_value(c.builder, pointer(None))
    with c.builder.if_then(c.builder.icmp_unsigned("!=", array, c.pyapi.borrow_none())):
        # PyArray_DATA: the first field after the object's header.
        field = c.builder.gep(c.builder.bitcast(array, I8.as_pointer()), [I64(object.__basicsize__)])
        c.builder.store(c.builder.load(c.builder.bitcast(field, pointer.as_pointer())), result)
    return NativeValue(c.builder.load(result))


def kernel(variant: object = None, **pointees: DType | None) -> Callable[[Function], Function]:
    """Compile a kernel now, or load it from disk. The result checks nothing about its arguments."""

    def decorate(function: Function) -> Function:
        if config.DISABLE_JIT:
            raise RuntimeError("segred's kernels must be compiled; unset NUMBA_DISABLE_JIT")
        name_variant(function, (variant, pointees))
        dispatcher = njit(nogil=True, **OPTIONS)(function)
        processor = dispatcher.targetctx.codegen().magic_tuple()
        dispatcher._cache = KernelCache(function, processor, CompileResult._reduce, _rebuilt)
        entry: Function = dispatcher.compile(types.int64(*parameter_types(function, pointees, _ArrayData)))
        _compiled.append(dispatcher)
        return entry

    return decorate


_compiled: list[object] = []  # a dispatcher owns its machine code
