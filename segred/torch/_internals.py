"""What segred needs of PyTorch that is not public, all in one place."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch._dynamo
from torch.autograd import forward_ad

_C = torch._C
_SEEN_THROUGH = "ADInplaceOrView AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA".split()

_only_backends: dict[int, bool] = {}  # by a set of dispatch keys

dispatch_keys = _C._dispatch_keys
dynamo_callback = _C._dynamo.eval_frame.get_eval_frame_callback


def is_observed() -> bool:
    """Tell whether a transform, a mode or a tracer must see each operator on this thread."""
    return bool(
        _C._are_functorch_transforms_active()
        or _C._len_torch_dispatch_stack()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
    )


def is_forward_mode_on() -> bool:
    return forward_ad._current_level >= 0


def is_compiling() -> bool:
    # PyTorch 2.11 does not report the stages after Dynamo, which run on fake tensors.
    return torch.compiler.is_compiling() or torch._guards.active_fake_mode() is not None


def only_backends_follow(keys: Any) -> bool:
    """Tell whether the dispatcher, apart from autograd and autocast, would go straight to a CPU or CUDA kernel."""
    if (known := _only_backends.get(bits := keys.raw_repr())) is None:
        for name in _SEEN_THROUGH:
            keys = keys.remove(getattr(_C.DispatchKey, name))
        known = _only_backends[bits] = keys.highestPriorityTypeId() in (_C.DispatchKey.CPU, _C.DispatchKey.CUDA)
    return known


def redispatch_below_autograd(operator: Any, keys: Any, *arguments: Any) -> Any:
    with _C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & _C._after_autograd_keyset, *arguments)


def bare_apply(function: type) -> Callable[..., torch.Tensor]:
    """Return a Function's `apply` without its Python, which serves only torch.func."""
    return super(torch.autograd.Function, function).apply


def hold_until_backward_ends(tensor: torch.Tensor) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(lambda: tensor)


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep Dynamo out of a function and all that it calls. `torch.compiler.disable` would slow every call."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def channels_last_format(tensor: torch.Tensor) -> torch.memory_format | None:
    """Return the format that PyTorch's kernels take a tensor for, unless that is the contiguous one."""
    if tensor.ndim not in (4, 5) or tensor.stride(1) > tensor.stride(-1):
        return None
    suggested = torch._prims_common.suggest_memory_format(tensor)
    return None if suggested == torch.contiguous_format else suggested


def unregister(library: torch.library.Library) -> None:
    library._destroy()


@functools.cache
def openmp_parallel() -> Callable[[int, int, int, int], None]:
    """Return the entry that a parallel region compiles to, in the OpenMP runtime that PyTorch has loaded."""
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    return signature(("GOMP_parallel", ctypes.CDLL(_C.__file__)))


def current_stream(gpu: int) -> int:
    return _C._cuda_getCurrentRawStream(gpu)
