"""Tensors as plans see them: their signature, their memory, and PyTorch's allocator and streams."""

from collections.abc import Callable, Hashable, Sequence

import torch

from segred._core.arrays import Array, Storage
from segred._core.dtypes import named
from segred._core.settings import is_deterministic_by_default
from segred._core.tracing import Symbol, Untraceable
from segred._runtime.adapters import Spec
from segred._runtime.signatures import register, register_tuple
from segred.cpu._memory import prefer_huge_pages
from segred.torch._internals import current_stream, dispatch_keys, is_observed, only_backends_follow

_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 bfloat16 float16 float32 float64 complex64 complex128"
NUMPY_TYPES = {getattr(torch, name): named(name) for name in _NAMES.split()}
TORCH_TYPES = {dtype: kind for kind, dtype in NUMPY_TYPES.items()}


def spec_of(tensor: torch.Tensor) -> Spec:
    return Spec(tuple(tensor.shape), NUMPY_TYPES[tensor.dtype])


def device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    return next((each.device for each in tensors if not each.is_cpu), torch.device("cpu"))


def current_setting(kind: str) -> bool:
    return is_deterministic_by_default(kind, by_library=torch.are_deterministic_algorithms_enabled())


def layout_of(tensor: torch.Tensor) -> Hashable:
    return tensor.dtype, tensor.ndim, tensor.is_contiguous(), tensor.get_device()


def signature(tensor: torch.Tensor) -> Hashable:
    try:
        is_contiguous = tensor.is_contiguous()
    except RuntimeError:  # a compressed sparse tensor
        return None
    keys = dispatch_keys(tensor).raw_repr()
    return tensor.dtype, tensor.ndim, is_contiguous, tensor.get_device(), tensor.requires_grad, keys


def _has_own_values(tensor: torch.Tensor) -> bool:
    """Tell whether its memory holds its values: it is no subclass, wrapper, conjugate view, sparse or zero tensor."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and only_backends_follow(dispatch_keys(tensor))


def is_direct(tensor: torch.Tensor) -> bool:
    """Tell whether nothing but autograd needs to see what is done with it."""
    return not is_observed() and _has_own_values(tensor)


def is_tracked(tensor: Symbol) -> bool:
    if not (_has_own_values(tensor.value) and tensor.value.dtype in NUMPY_TYPES) or tensor.trace.lookup(is_observed):
        raise Untraceable("PyTorch must see this call")
    return bool(tensor.value.requires_grad and tensor.trace.lookup(torch.is_grad_enabled))


def as_direct_tensor(tensor: torch.Tensor) -> torch.Tensor:
    direct = (
        tensor if _has_own_values(tensor) else tensor.detach().resolve_conj().resolve_neg().as_subclass(torch.Tensor)
    )
    if not _has_own_values(direct):
        raise TypeError(f"this {type(tensor).__name__} on {tensor.device} has no values that can be read here")
    return direct


def view_of(tensor: Symbol) -> Array:
    given, address, dtype = tensor.value, tensor.get(".data_ptr()"), NUMPY_TYPES[tensor.value.dtype]
    storage = Storage(None, address, tensor, alignment=address)
    if given.is_cuda:
        storage.gpu, storage.stream = given.get_device(), tensor.trace.lookup(current_stream, given.get_device())
    # A signature tells the layout of an argument, but not that of a view which the plan makes of it.
    is_contiguous = tensor.get(".is_contiguous()") if tensor.operands else given.is_contiguous()
    strides = None if is_contiguous else tuple(each * dtype.itemsize for each in tensor.get(".stride()").items())
    return Array(storage, tensor.get(".shape").items(), dtype, strides)


def allocate(like: Symbol, array: Array) -> Symbol:
    # PyTorch parses separate lengths sooner than a tuple.
    template, lengths = f"{{}}({'{}, ' * max(len(array.shape), 1)}dtype={{}}, device={{}})", array.shape or ((),)
    made = like.trace.run(template, torch.empty, *lengths, TORCH_TYPES[array.dtype], like.value.device)
    array.storage.address, array.storage.owner = made.get(".data_ptr()"), made
    if array.is_on_host:
        prefer_huge_pages(like.trace, array)
    return made


def allocate_scratch(like: Symbol, size: int) -> Symbol:
    # In deterministic mode PyTorch fills each new tensor, but no storage.
    return like.trace.run("{}({}, device={})", torch.UntypedStorage, size, like.value.device).get(".data_ptr()")


def await_kept(wait: Callable[[int, int], bool], stream: int, *tensors: torch.Tensor) -> None:
    for each in tensors:
        if wait(each.data_ptr(), stream):
            each.record_stream(torch.cuda.current_stream(each.device))  # its owner may drop it while the work is queued


register(torch.Tensor, signature)
register(torch.nn.Parameter, signature)
register(torch.dtype, lambda dtype: dtype)
register_tuple(torch.Size)
