"""Tensors in and out, with the gradient rules given to autograd and to torch.func."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from segred import _gradients
from segred._dispatch import with_known_bound
from segred._dtypes import DType, is_bfloat16, native, unsigned
from segred._engine.backend import HOST_IN_CAPTURE
from segred._engine.records import Array
from segred._frameworks import torch_op
from segred._frameworks.memory import is_published, publish
from segred._frameworks.torch_op import NUMPY_TYPES, TORCH_TYPES, device_of, parsed, spec_of
from segred._operands.arrays import natively
from segred._operands.devices import backend_for, on_host
from segred._operands.library import Foreign, Library
from segred._primitives.calls import batch_together, fields_of, put_together, take_apart
from segred._primitives.pointwise import Stack, Unstack
from segred._primitives.structure import STRUCTURAL


def _is_compiling() -> bool:
    # PyTorch 2.11 does not report the stages after Dynamo, which run on fake tensors.
    return torch.compiler.is_compiling() or torch._guards.active_fake_mode() is not None


class _Torch(Library):
    def require_usable(self, raw: torch.Tensor, name: str) -> None:
        if torch.jit.is_tracing():
            raise TypeError("torch.jit.trace cannot record segred's functions; use torch.compile or torch.export")
        if raw.layout != torch.strided or raw.is_nested:
            raise TypeError(f"{name} must be a dense tensor, not a {'nested one' if raw.is_nested else raw.layout}")
        if raw.dtype not in NUMPY_TYPES:
            raise TypeError(f"{name} has dtype {raw.dtype}, which segred does not take")
        if not (raw.is_cpu or raw.is_cuda or raw.is_meta):
            raise ValueError(f"{name} is on {raw.device}, but segred runs only on the CPU and on CUDA")

    def dtype(self, raw: torch.Tensor) -> DType:
        return NUMPY_TYPES[raw.dtype]

    def is_on_gpu(self, raw: torch.Tensor) -> bool | None:
        return None if raw.is_meta else raw.is_cuda

    def is_inert(self, raw: torch.Tensor) -> bool:
        if _is_compiling() or type(raw) not in (torch.Tensor, torch.nn.Parameter) or raw.is_meta:
            return False
        tracked = (raw.requires_grad and torch.is_grad_enabled()) or torch.func.debug_unwrap(raw) is not raw
        return not tracked and forward_ad.unpack_dual(raw).tangent is None

    def may_keep(self, raw: torch.Tensor) -> bool:
        # Work that is being captured in a CUDA graph has not run.
        return self.is_inert(raw) and not (raw.is_cuda and torch.cuda.is_current_stream_capturing())

    def publish(self, raw: torch.Tensor) -> None:
        publish(self.view(raw))

    def place_of(self, raw: torch.Tensor) -> torch.device:
        return raw.device

    def view(self, raw: torch.Tensor) -> Array:
        return torch_op.view(raw.resolve_conj().resolve_neg())

    def placed_like(self, array: Array, like: torch.Tensor) -> torch.Tensor:
        with _lasting():
            tensor = _as_tensor(array, like.device)
            # A module that is built on the meta device gets its parameters later, but not a matrix's indices.
            return tensor if like.is_meta else _moved(tensor, like.device)

    def default_setting(self, kind: str, raw: torch.Tensor) -> Any:
        if _is_compiling():
            return Foreign(torch_op.setting(kind, raw.detach()), self)
        return torch_op.current_setting(kind)

    def apply(self, call: Any) -> Sequence[torch.Tensor]:
        form, arrays, sizes = take_apart(with_known_bound(call) if _is_compiling() else call)
        own = [self.wraps(each) for each in arrays]
        device = device_of([each.raw for each in arrays if self.wraps(each)])
        tensors = [_as_tensor(each, device) for each in arrays]
        if not all(own) and torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            # Autograd would not notice a change to another library's array before the backward pass.
            tensors = [
                each if is_own or each.is_cuda else each.clone() for each, is_own in zip(tensors, own, strict=True)
            ]
        if isinstance(call, Stack):
            return [torch.stack([_moved(each, tensors[0].device) for each in tensors], call.axis)]
        if isinstance(call, Unstack):
            # torch.unbind_copy has no batching rule.
            return [each.clone(memory_format=torch.contiguous_format) for each in tensors[0].unbind(call.axis)]
        with _lasting() if isinstance(call, STRUCTURAL) else contextlib.nullcontext():
            return _Primitive.apply(repr(form), sizes, *tensors)


LIBRARY = _Torch()


def _lasting() -> contextlib.AbstractContextManager[Any]:
    """What a Segments or a matrix keeps must also serve later calls that train."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext()


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.device != device and (tensor.is_cuda or device.type == "cuda") and not _is_compiling():
        if "cpu" in (tensor.device.type, device.type) and torch.cuda.is_current_stream_capturing():
            raise ValueError(HOST_IN_CAPTURE)
        if tensor.is_cuda and is_published(tensor.data_ptr()):
            torch.cuda.synchronize(tensor.device)  # PyTorch's copy knows nothing of the stream that computed it
    return tensor.to(device)


def _copied_on_its_gpu(array: Array, beside: torch.device) -> torch.Tensor:
    """PyTorch would neither wait for another library's stream, nor keep its memory from that stream's next work."""
    from segred.cuda._device import device_holding

    is_anywhere = not array.size and beside.type == "cuda"
    device = beside if is_anywhere else torch.device("cuda", device_holding({"an operand": array}).number)
    tensor = torch.empty(array.shape, dtype=TORCH_TYPES[native(array.dtype)], device=device)
    out = torch_op.view(tensor)
    with torch.cuda.device(device), backend_for({"its copy": out, "an operand": array}) as backend:
        backend.assign(out, backend.contiguous(array, out.dtype, out.shape))
    return tensor


def _as_tensor(array: Array, beside: torch.device) -> torch.Tensor:
    if LIBRARY.wraps(array):
        return array.raw
    array = natively(array, "an operand from another library")
    if not on_host(array):
        return _copied_on_its_gpu(array, beside)
    values = np.require(array, native(array.dtype), ["C", "A", "W"])
    bits = values.view(unsigned(values.dtype)) if is_bfloat16(values.dtype) else values
    tensor = torch.tensor(bits, device="cpu") if _is_compiling() else torch.from_numpy(bits)
    return tensor.view(torch.bfloat16) if bits is not values else tensor


def _wrapped(tensor: torch.Tensor | None) -> Foreign | None:
    return None if tensor is None else Foreign(tensor, LIBRARY)


def _save(ctx: Any, form: str, sizes: Sequence[int], tensors: Sequence[torch.Tensor], result: torch.Tensor) -> None:
    """Save no more than the gradients need, so that the rest can be freed or changed in place."""
    ctx.form, ctx.sizes, ctx.specs = parsed(form), sizes, [spec_of(each) for each in (*tensors, result)]
    ctx.wanted = {i: field for i, field in fields_of(ctx.form).items() if tensors[i].requires_grad}
    ctx.devices, call = [each.device for each in tensors], put_together(ctx.form, ctx.specs, sizes)
    saved = [*tensors, result if _gradients.needs_result(call) else None]
    if len(ctx.wanted) == 1:
        ((only, field),) = ctx.wanted.items()
        saved[only] = saved[only] if _gradients.needs_operand(call, field) else None
    ctx.save_for_backward(*saved)


def _saved_call(ctx: Any) -> tuple[Any, Any]:
    *operands, result = (_wrapped(each) or spec for each, spec in zip(ctx.saved_tensors, ctx.specs, strict=True))
    return _gradients.unchecked(put_together(ctx.form, operands, ctx.sizes), result), result


@torch.compiler.disable
def _gradients_of(ctx: Any, cotangent: torch.Tensor | None) -> list[torch.Tensor | None]:
    gradients: list[torch.Tensor | None] = [None] * len(ctx.devices)
    if cotangent is None:
        return gradients
    call, result = _saved_call(ctx)
    # PyTorch's gradient is the conjugate of JAX's, for the conjugate cotangent.
    for i, field in ctx.wanted.items():
        gradient = _gradients.pullback(call, result, field, _wrapped(cotangent.conj()))
        gradients[i] = _or_zeros(gradient, ctx.specs[i], cotangent).conj().resolve_conj().to(ctx.devices[i])
    return gradients


def _or_zeros(derivative: Foreign | None, spec: Any, like: torch.Tensor) -> torch.Tensor:
    return like.new_zeros(spec.shape, dtype=TORCH_TYPES[spec.dtype]) if derivative is None else derivative.raw


class _Primitive(torch.autograd.Function):
    """The operator's own autograd formula would give zeros in forward mode, and torch.func cannot use it."""

    @staticmethod
    def forward(form: str, sizes: Sequence[int], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        token = torch_op.is_wrapped.set(True)
        try:
            return tuple(torch_op.operator_for(form, tensors)(form, sizes, tensors))
        finally:
            torch_op.is_wrapped.reset(token)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        form, sizes, *tensors = inputs
        ctx.set_materialize_grads(False)
        _save(ctx, form, sizes, tensors, output[0])
        ctx.save_for_forward(*tensors, output[0])

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor | None, *unused: Any) -> tuple[torch.Tensor | None, ...]:
        return None, None, *_gradients_of(ctx, cotangent)

    @staticmethod
    def jvp(ctx: Any, form: None, sizes: None, *tangents: torch.Tensor | None) -> Any:
        call, result = _saved_call(ctx)
        given = {field: _wrapped(tangents[i]) for i, field in fields_of(ctx.form).items() if tangents[i] is not None}
        if not (result.raw.is_floating_point() or result.raw.is_complex()):
            return (None,) * len(call.specs())
        return _or_zeros(_gradients.pushforward(call, result, given), result, result.raw)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], form: str, sizes: Sequence[int], *tensors: torch.Tensor) -> Any:
        size, mapped = info.batch_size, [axis is not None for axis in axes[2:]]
        fronted = [
            each if axis is None else each.movedim(axis, 0) for each, axis in zip(tensors, axes[2:], strict=True)
        ]
        if (widened := batch_together(parsed(form), mapped)) is not None:
            for i in widened:
                fronted[i] = fronted[i].expand(size, *fronted[i].shape)
            return tuple(
                LIBRARY.apply(put_together(parsed(form), list(map(_wrapped, fronted)), sizes).batched(size))
            ), 0
        one_each = [
            spec_of(each.new_empty(each.shape[is_mapped:], device="meta"))
            for each, is_mapped in zip(fronted, mapped, strict=True)
        ]
        specs = put_together(parsed(form), one_each, sizes).specs()
        if not size:
            return tuple(
                torch.empty(0, *each.shape, dtype=TORCH_TYPES[each.dtype], device=device_of(tensors)) for each in specs
            ), 0
        results = [
            _Primitive.apply(
                form, sizes, *(each[i] if is_mapped else each for each, is_mapped in zip(fronted, mapped, strict=True))
            )
            for i in range(size)
        ]
        return tuple(map(torch.stack, zip(*results, strict=True))), 0


# For graphs that hold the operator itself, as exported ones do.
for _operator in (torch_op.primitive, torch_op.waiting_primitive):
    _operator.register_autograd(
        # PyTorch takes an empty list of sizes for one of tensors.
        lambda ctx, cotangents: (None, None if ctx.sizes else [], _gradients_of(ctx, cotangents[0])),
        setup_context=lambda ctx, inputs, output: _save(ctx, inputs[0], inputs[1], inputs[2], output[0]),
    )
