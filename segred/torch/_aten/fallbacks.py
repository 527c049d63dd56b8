"""In deterministic mode, some Python functions avoid their operator on a GPU, and so would avoid its route.

They take slow code instead, which may need far more memory. Each looks that code up by name at every call.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decompositions

from segred.torch._internals import is_compiling


@functools.cache
def torchvisions_roi_align() -> ModuleType | None:
    """Have torchvision register its kernels now, since it would later put them over ours."""
    with contextlib.suppress(Exception):  # it is missing or broken, so no model can be using it
        return importlib.import_module("torchvision.ops.roi_align")
    return None


def _upsample_linear(input: Tensor, *arguments: Any) -> Tensor:
    aten = torch.ops.aten
    return (aten.upsample_bilinear2d if input.ndim == 4 else aten.upsample_trilinear3d).vec(input, *arguments)


def bypass(undo: contextlib.ExitStack) -> None:
    """Send CUDA tensors to the operators. A compiler gets the code that it expects."""
    detours: list[tuple[Any, str, Callable[..., Any]]] = [
        (torchvisions_roi_align(), "_roi_align", lambda *arguments: torch.ops.torchvision.roi_align(*arguments)),
        (decompositions, "_upsample_linear_vec", _upsample_linear),
        (decompositions, "_replication_pad", functools.partial(torch.ops.aten.pad, mode="replicate")),
        (decompositions, "max_pool3d_with_indices", torch.ops.aten.max_pool3d_with_indices),
    ]
    for module, name, operator in detours:
        if fallback := getattr(module, name, None):
            undo.callback(setattr, module, name, fallback)
            setattr(module, name, _either(operator, fallback, module is not decompositions))


def _either(operator: Callable[..., Any], fallback: Callable[..., Any], even_if_compiling: bool) -> Callable[..., Any]:
    def either(input: Tensor, *arguments: Any) -> Any:
        is_routed = input.is_cuda and (even_if_compiling or not is_compiling())
        return (operator if is_routed else fallback)(input, *arguments)

    return either
