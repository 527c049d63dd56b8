"""Sends a call of tensors through as little of PyTorch as will do: straight to its plan, autograd, or an operator."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from segred._core.arrays import Array, Shape
from segred._core.device import Device
from segred._core.dtypes import DType, is_bfloat16, native, unsigned
from segred._core.tracing import Symbol
from segred._ops.stack import Stack, Unstack
from segred._runtime.adapters import ADAPTERS, Adapter, Operand, first_of_repeats
from segred._runtime.dispatch import as_direct, copy_beside, values_of
from segred._runtime.ids import with_known_bound
from segred._runtime.plans import run_direct
from segred._runtime.primitive import Primitive, Setting, flatten
from segred._runtime.tracer import Placeholder
from segred.torch import _compile, _operators, _sparse, _tensors
from segred.torch._autograd import Transformable, run_eagerly, track
from segred.torch._internals import current_stream, dynamo_callback, is_compiling
from segred.torch._team import TEAM
from segred.torch._tensors import NUMPY_TYPES, as_direct_tensor, current_setting, is_direct


class _Torch(Adapter):
    team = TEAM

    def require_usable(self, raw: torch.Tensor, name: str) -> None:
        if torch.jit.is_tracing():
            raise TypeError("torch.jit.trace cannot record segred's functions; use torch.compile or torch.export")
        if raw.layout != torch.strided or raw.is_nested:
            raise TypeError(f"{name} must be a dense tensor, not a {'nested one' if raw.is_nested else raw.layout}")
        if raw.dtype not in NUMPY_TYPES:
            raise TypeError(f"{name} has dtype {raw.dtype}, which segred does not take")
        if not (raw.is_cpu or raw.is_cuda or raw.is_meta):
            raise ValueError(f"{name} is on {raw.device}, but segred runs only on the CPU and on CUDA")

    def describe(self, raw: torch.Tensor) -> tuple[Shape, DType]:
        return tuple(raw.shape), NUMPY_TYPES[raw.dtype]

    def is_on_gpu(self, raw: torch.Tensor) -> bool | None:
        return None if raw.is_meta else raw.is_cuda

    def is_concrete(self, raw: torch.Tensor) -> bool:
        if raw.requires_grad and torch.is_grad_enabled():
            return False
        if is_direct(raw):
            return True
        if is_compiling() or type(raw) not in (torch.Tensor, torch.nn.Parameter) or raw.is_meta:
            return False
        return torch.func.debug_unwrap(raw) is raw and forward_ad.unpack_dual(raw).tangent is None

    def may_keep(self, raw: torch.Tensor) -> bool:
        # Work that is being captured in a CUDA graph has not run.
        return self.is_concrete(raw) and not (raw.is_cuda and torch.cuda.is_current_stream_capturing())

    def publish(self, raw: torch.Tensor) -> None:
        if raw.is_cuda:
            from segred.cuda._queue import publish

            publish(raw.data_ptr(), raw, current_stream(raw.get_device()), raw.get_device())

    def place_of(self, raw: torch.Tensor) -> torch.device:
        return raw.device

    def placed_like(self, operand: Operand, like: torch.Tensor) -> torch.Tensor:
        with _lasting():
            tensor = _as_tensor(operand, like.device)
            # A module that is built on the meta device gets its parameters later, but not a matrix's indices.
            return tensor if like.is_meta else _moved(tensor, like.device)

    def full(self, scalar: Operand, is_weak: bool, shape: Shape, like: torch.Tensor) -> torch.Tensor:
        dtype = None if is_weak else _tensors.TORCH_TYPES[native(scalar.dtype)]
        return torch.full((), scalar.raw.item(), dtype=dtype, device=like.device).expand(shape)

    def default_setting(self, kind: str, raw: torch.Tensor) -> Setting:
        return Operand(_operators.setting(kind, raw.detach()), self) if is_compiling() else current_setting(kind)

    def apply(self, call: Primitive) -> Sequence[torch.Tensor]:
        form, sizes, arrays = flatten(with_known_bound(call) if is_compiling() else call)
        device = _tensors.device_of([each.raw for each in arrays if self.owns(each)])
        tensors = [_as_tensor(each, device) for each in arrays]
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            # Autograd would not notice a change to another library's array before the backward pass.
            tensors = [
                each if self.owns(given) or each.is_cuda else each.clone()
                for each, given in zip(tensors, arrays, strict=True)
            ]
        if isinstance(call, Stack):
            return [torch.stack([_moved(each, tensors[0].device) for each in tensors], call.axis)]
        if isinstance(call, Unstack):
            # torch.unbind_copy has no batching rule.
            return [each.clone(memory_format=torch.contiguous_format) for each in tensors[0].unbind(call.axis)]
        with _lasting() if call.is_structural else contextlib.nullcontext():
            return (run_eagerly if all(map(is_direct, tensors)) else Transformable.apply)(form, sizes, *tensors)

    def without_repeats(self, raw: torch.Tensor) -> torch.Tensor:
        return first_of_repeats(raw, raw.stride())

    def require_sparse_gradients(self, raw: torch.Tensor, name: str) -> None:
        if not (is_direct(raw) or self.is_concrete(raw)):
            raise TypeError(f"{name} is traced, and sparse_grad=True works only in eager autograd")

    def reshape_result(self, raw: torch.Tensor, shape: Shape) -> torch.Tensor:
        return raw.resize_(shape)  # unlike a view, this may be changed in place

    def allocate(self, device: Device, like: Symbol, array: Array) -> Symbol:
        return _tensors.allocate(like, array)

    def await_published(self, stream: Any, arrays: Sequence[Symbol]) -> None:
        from segred.cuda._queue import await_published

        arrays[0].trace.call(_tensors.await_kept, await_published, stream, *arrays)

    current_setting = staticmethod(current_setting)
    read_sparse = staticmethod(_sparse.read_sparse)
    track = staticmethod(track)
    is_tracked = staticmethod(_tensors.is_tracked)
    as_direct = staticmethod(as_direct_tensor)
    view_of = staticmethod(_tensors.view_of)
    allocate_scratch = staticmethod(_tensors.allocate_scratch)
    is_dynamo_watching = staticmethod(dynamo_callback)
    call_unread = staticmethod(_compile.call_unread)
    call_unwatched = staticmethod(_compile.call_unwatched)


ADAPTER = ADAPTERS["torch"] = _Torch()


def _lasting() -> contextlib.AbstractContextManager[Any]:
    """What a Segments or a matrix keeps must also serve later calls that train."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext()


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.device != device and (tensor.is_cuda or device.type == "cuda") and not is_compiling():
        from segred.cuda._queue import HOST_IN_CAPTURE, published

        if "cpu" in (tensor.device.type, device.type) and torch.cuda.is_current_stream_capturing():
            raise ValueError(HOST_IN_CAPTURE)
        if tensor.is_cuda and tensor.data_ptr() in published:
            torch.cuda.synchronize(tensor.device)  # PyTorch's copy knows nothing of the stream that computed it
    return tensor.to(device)


def _as_tensor(operand: Operand, beside: torch.device) -> torch.Tensor:
    if ADAPTER.owns(operand):
        return operand.raw
    if operand.is_on_gpu():
        # PyTorch would neither wait for another library's stream, nor keep its memory from that stream's next work.
        direct = as_direct(operand)
        number = run_direct(_gpu_number, direct)
        device = (
            torch.device("cuda", number) if number >= 0 else beside if beside.type == "cuda" else torch.device("cuda")
        )
        return copy_beside(torch.empty(0, device=device), direct, native(operand.dtype))
    values = np.require(values_of(operand), native(operand.dtype), ["C", "A", "W"])
    bits = values.view(unsigned(values.dtype)) if is_bfloat16(values.dtype) else values
    tensor = torch.tensor(bits, device="cpu") if is_compiling() else torch.from_numpy(bits)
    return tensor.view(torch.bfloat16) if bits is not values else tensor


def _gpu_number(array: Placeholder) -> int | None:
    return array.home.adapter.view_of(array.home.symbol).storage.gpu
