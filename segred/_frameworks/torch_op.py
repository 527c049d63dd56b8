"""The custom operators that PyTorch's compilers see: one for every primitive, and one that reads the setting."""

import ast
import contextlib
import functools
from collections.abc import Sequence

import torch

from segred._determinism import resolve_setting
from segred._dispatch import run
from segred._dtypes import DType, named
from segred._engine import Array, Shape
from segred._frameworks.memory import Lender, borrowed
from segred._primitives.calls import Form, Spec, put_together
from segred._primitives.structure import Unique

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


@torch.library.custom_op("segred::primitive", mutates_args=())
def primitive(form: str, sizes: Sequence[int], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    device = device_of(tensors)

    def empty(shape: Shape, dtype: DType) -> torch.Tensor:
        return torch.empty(shape, dtype=TORCH_TYPES[dtype], device=device)

    # Unlike a view, a tensor that was resized to the same size may be changed in place.
    lender = Lender(empty, view, torch.Tensor.resize_)
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        return run(put_together(parsed(form), [view(each) for each in tensors], sizes), lender, lender.deliver)


@primitive.register_fake
def _(form: str, sizes: Sequence[int], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    call = put_together(parsed(form), [spec_of(each) for each in tensors], sizes)
    specs = call.specs(torch.library.get_ctx().new_dynamic_size()) if isinstance(call, Unique) else call.specs()
    return [torch.empty(spec.shape, dtype=TORCH_TYPES[spec.dtype], device=device_of(tensors)) for spec in specs]


def current_setting(kind: str) -> bool:
    return resolve_setting(kind, by_library=torch.are_deterministic_algorithms_enabled())


@torch.library.custom_op("segred::setting", mutates_args=())
def setting(kind: str, anchor: torch.Tensor) -> torch.Tensor:
    """Read the default when compiled code runs, as a value that the backward pass inherits.

    Without `anchor`, a compiler could take this for a constant.
    """
    return torch.tensor(current_setting(kind), device="cpu")


@setting.register_fake
def _(kind: str, anchor: torch.Tensor) -> torch.Tensor:
    return torch.empty((), dtype=torch.bool, device="cpu")
