"""Runs a primitive inside a compiled computation, on XLA's buffers and stream."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.buffer_callback import buffer_callback

from segred._dispatch import run
from segred._dtypes import DType
from segred._engine.backend import Backend
from segred._engine.records import Array, Shape, c_strides
from segred._frameworks.jax_types import result_type
from segred._frameworks.memory import address_of, borrowed
from segred._primitives.calls import Form, Spec, put_together
from segred.cpu._modes import subnormals_kept

_DLPACK_CPU = 1


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank_and_type", ctypes.c_int64),
        ("shape_and_strides", ctypes.c_void_p * 2),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def result_specs(form: Form, operands: Sequence[Any]) -> list[Spec]:
    """Describe the results, whose 64-bit types narrow where JAX's x64 mode is off."""
    call = put_together(form, [Spec(each.shape, each.dtype) for each in operands])
    return [Spec(spec.shape, result_type(call, spec.dtype)) for spec in call.specs()]


def through_callback(*operands: Any, form: Form) -> Any:
    specs = result_specs(form, operands)
    callback = functools.partial(_run_on_buffers, form, [*specs, *map(Spec.of, operands)])
    with jax.enable_x64(True):  # the types are settled
        return buffer_callback(callback, [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in specs])(*operands)


def _run_on_buffers(form: Form, specs: list[Spec], context: Any, outputs: list[Any], *operands: Any) -> None:
    views = [_view(context, *each) for each in zip((*outputs, *operands), specs, strict=True)]
    with subnormals_kept():
        run_into(views[: len(outputs)], put_together(form, views[len(outputs) :]))


def _view(context: Any, buffer: Any, spec: Spec) -> Array:
    # The array interfaces have no name for bfloat16.
    capsule = buffer.__dlpack__()
    tensor = _capsule_pointer(capsule, b"dltensor").contents
    stream = None if tensor.device_type == _DLPACK_CPU else context.stream
    address, strides = tensor.data + tensor.byte_offset, c_strides(spec.shape, spec.dtype)
    return borrowed(address, spec.shape, strides, spec.dtype, capsule, stream)


def run_into(outputs: Sequence[Array], call: Any) -> None:
    """Run a call whose results have their places already. A lone one is written there directly, if its type fits."""
    unclaimed = list(outputs) if len(outputs) == 1 else []

    def lend(shape: Shape, dtype: DType, keep: bool) -> Array | None:
        fits = keep and unclaimed and (unclaimed[0].dtype, unclaimed[0].size) == (dtype, Spec(shape, dtype).size)
        return unclaimed.pop().reshape(shape) if fits else None

    def deliver(backend: Backend, results: Sequence[Array]) -> None:
        for output, result in zip(outputs, results, strict=True):
            if address_of(output) != address_of(result):
                backend.assign(output, result)

    run(call, lend, deliver)
