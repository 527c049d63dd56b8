"""What the switch needs of torchvision: its operators, and a way round the fallback in its `roi_align`."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch


@functools.cache
def load() -> ModuleType | None:
    """Have torchvision register its kernels now, since it would later put them over ours. Return roi_align's module."""
    try:
        return importlib.import_module("torchvision.ops.roi_align")
    except (ImportError, RuntimeError):  # it is missing, or was built for another PyTorch
        return None


@contextlib.contextmanager
def without_fallback(module: Any) -> Iterator[None]:
    """In deterministic mode `roi_align` of CUDA tensors avoids its operator, for code that takes far more memory."""
    fallback = module._roi_align

    def roi_align(input: torch.Tensor, *arguments: Any) -> torch.Tensor:
        return (torch.ops.torchvision.roi_align if input.is_cuda else fallback)(input, *arguments)

    module._roi_align = roi_align
    yield
    module._roi_align = fallback
