"""The custom operators that PyTorch's compilers see: two that carry every primitive, and one for the setting."""

import ast
import contextlib
import functools
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.autograd import forward_ad

from segred._determinism import resolve_setting
from segred._dispatch import run
from segred._dtypes import DType, named
from segred._engine.records import Array, Shape
from segred._frameworks.memory import Lender, borrowed, is_published
from segred._primitives.calls import Form, Spec, put_together
from segred._primitives.structure import Unique, waits

_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 bfloat16 float16 float32 float64 complex64 complex128"
NUMPY_TYPES = {getattr(torch, name): named(name) for name in _NAMES.split()}
TORCH_TYPES = {dtype: kind for kind, dtype in NUMPY_TYPES.items()}


@functools.lru_cache(1024)
def parsed(text: str) -> Form:
    return ast.literal_eval(text)


def spec_of(tensor: torch.Tensor) -> Spec:
    return Spec(tuple(tensor.shape), NUMPY_TYPES[tensor.dtype])


def view(tensor: torch.Tensor) -> Array:
    # Tensor.numpy has no bfloat16, and would forbid resizing the storage for good.
    dtype, stream = (
        NUMPY_TYPES[tensor.dtype],
        torch.cuda.current_stream(tensor.device).cuda_stream if tensor.is_cuda else None,
    )
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    return borrowed(tensor.data_ptr(), tuple(tensor.shape), strides, dtype, tensor, stream)


def device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    return next((each.device for each in tensors if not each.is_cpu), torch.device("cpu"))


# Whether autograd has been told of the call in hand. A graph that holds the bare operator has no forward mode.
is_wrapped = ContextVar("segred.is_wrapped", default=False)


def _run(form: str, sizes: Sequence[int], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    device = device_of(tensors)
    if min(sizes, default=0) < 0:
        raise ValueError(f"num_segments, or another size, is {min(sizes)}, but must be at least 0")
    if forward_ad._current_level >= 0 and not is_wrapped.get():
        raise NotImplementedError("an exported graph has no forward-mode derivative of segred; use the original module")
    for each in tensors:
        if each.is_cuda and is_published(each.data_ptr()):
            # Its owner may drop it while this work is still queued.
            each.record_stream(torch.cuda.current_stream(each.device))

    def empty(shape: Shape, dtype: DType) -> torch.Tensor:
        return torch.empty(shape, dtype=TORCH_TYPES[dtype], device=device)

    # Unlike a view, a tensor that was resized to the same size may be changed in place.
    lender = Lender(empty, view, torch.Tensor.resize_)
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        return run(put_together(parsed(form), [view(each) for each in tensors], sizes), lender, lender.deliver)


def _has_open_shape(call: Any) -> bool:
    return hasattr(call, "by") and call.by.bound is None and not getattr(call, "is_per_term", False)


def _describe(form: str, sizes: Sequence[int], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    call = put_together(parsed(form), [spec_of(each) for each in tensors], sizes)
    if isinstance(call, Unique):
        specs = call.specs(torch.library.get_ctx().new_dynamic_size())
    elif _has_open_shape(call) and not tensors[0].is_meta:
        specs = call._replace(by=call.by._replace(bound=torch.library.get_ctx().new_dynamic_size())).specs()
    else:
        specs = call.specs()
    return [torch.empty(spec.shape, dtype=TORCH_TYPES[spec.dtype], device=device_of(tensors)) for spec in specs]


_UNCAPTURABLE = (torch.Tag.cudagraph_unsafe,)
primitive = torch.library.custom_op("segred::primitive", _run, mutates_args=())
waiting_primitive = torch.library.custom_op("segred::waiting_primitive", _run, mutates_args=(), tags=_UNCAPTURABLE)
primitive.register_fake(_describe)
waiting_primitive.register_fake(_describe)


def operator_for(form: str, tensors: Sequence[torch.Tensor]) -> Any:
    """Choose the operator that tells a compiler whether the call can be part of a CUDA graph."""
    on_both = len({each.is_cuda for each in tensors}) > 1
    return waiting_primitive if on_both or (tensors[0].is_cuda and waits(parsed(form))) else primitive


def current_setting(kind: str) -> bool:
    return resolve_setting(kind, by_library=torch.are_deterministic_algorithms_enabled())


@torch.library.custom_op("segred::setting", mutates_args=(), tags=_UNCAPTURABLE)
def setting(kind: str, anchor: torch.Tensor) -> torch.Tensor:
    """Read the default when compiled code runs, as a value that the backward pass inherits.

    Without `anchor`, a compiler could take this for a constant.
    """
    return torch.tensor(current_setting(kind), device="cpu")


@setting.register_fake
def _(kind: str, anchor: torch.Tensor) -> torch.Tensor:
    return torch.empty((), dtype=torch.bool, device="cpu")


setting.register_vmap(lambda info, axes, kind, anchor: (setting(kind, anchor), None))
