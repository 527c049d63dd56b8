"""Runs a primitive inside a compiled computation, on XLA's buffers and stream."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
from jax.experimental.buffer_callback import buffer_callback

from segred._core.arrays import c_strides, host_view
from segred._core.settings import OTHERS, SEGMENTS, is_deterministic_by_default
from segred._interop.jax.dtypes import result_type
from segred._runtime.adapters import Spec
from segred._runtime.dispatch import run_form_into
from segred._runtime.plans import plan_ahead, run_direct
from segred._runtime.primitive import flatten, unflatten
from segred._runtime.signatures import Static
from segred.cpu._jit import with_subnormals

_NOWHERE = 1 << 12  # an aligned address for planning, which nothing reads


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


def result_specs(form: str, sizes: tuple[int, ...], operands: Sequence[Any]) -> list[Spec]:
    """Describe the results, whose 64-bit types narrow where JAX's x64 mode is off."""
    call = unflatten(form, sizes, list(map(Spec.of, operands)))
    return [Spec(spec.shape, result_type(call, spec.dtype)) for spec in call.specs()]


def through_callback(*operands: Any, form: str, sizes: tuple[int, ...], platform: str) -> Any:
    specs = result_specs(form, sizes, operands)
    callback = Callback(form, sizes, list(map(Spec.of, operands)), specs)
    run = (
        callback.plan_for_cpu()
        if platform == "cpu"
        else callback.plan_for_gpu(jax.local_devices(backend="gpu")[0].local_hardware_id)
    )
    with jax.enable_x64(True):  # the types are settled
        return buffer_callback(run, [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in specs])(*operands)


class Callback:
    """One primitive of a computation. It is planned as that is traced, for each setting that it may meet."""

    def __init__(self, form: str, sizes: tuple[int, ...], operands: Sequence[Spec], results: Sequence[Spec]) -> None:
        call, self._specs = unflatten(form, sizes, operands), (*operands, *results)
        self._kind = call.deterministic if call.deterministic in (SEGMENTS, OTHERS) else None
        forms = [flatten(call.replace(deterministic=flag))[0] for flag in (False, True)] if self._kind else [form]
        self._leading = [(each, Static(len(results)), *sizes) for each in forms]

    def plan_for_cpu(self) -> Callable[..., None]:
        self._plan(
            [
                host_view(_NOWHERE, each.shape, c_strides(each.shape, each.dtype), each.dtype, None)
                for each in self._specs
            ]
        )
        return self._run_on_cpu

    def plan_for_gpu(self, gpu: int) -> Callable[..., None]:
        self._plan([_device_view(_NOWHERE, spec, 0, None, gpu) for spec in self._specs])
        return self._run_on_gpu

    def _plan(self, arrays: Sequence[Any]) -> None:
        for leading in self._leading:
            plan_ahead(run_form_into, *leading, *arrays)

    def _run(self, arrays: Sequence[Any]) -> None:
        leading = self._leading[is_deterministic_by_default(cast(str, self._kind)) if self._kind else 0]
        with_subnormals(run_direct, run_form_into, *leading, *arrays)

    def _run_on_cpu(self, context: Any, results: list[Any], *operands: Any) -> None:
        self._run([each.__array__() for each in (*operands, *results)])

    def _run_on_gpu(self, context: Any, results: list[Any], *operands: Any) -> None:
        # The CUDA interface has no name for bfloat16.
        capsules = [each.__dlpack__() for each in (*operands, *results)]
        tensors = [_capsule_pointer(each, b"dltensor").contents for each in capsules]
        self._run(
            [
                _device_view(each.data + each.byte_offset, spec, context.stream, capsules, each.device_id)
                for each, spec in zip(tensors, self._specs, strict=True)
            ]
        )


def _device_view(address: int, spec: Spec, stream: int, owner: Any, gpu: int) -> Any:
    from segred._interop.numba import DeviceView

    return DeviceView(address, spec.shape, c_strides(spec.shape, spec.dtype), spec.dtype, stream, owner, gpu)
