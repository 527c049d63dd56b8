"""The passes of `bench/vision.py`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from segred.torch._aten import fallbacks

from ..peers import Call, Peer
from ..vision import Layer
from .with_torch import tensor_of


def _forward(case: Layer) -> Callable[..., torch.Tensor]:
    if case.operation == "roi_align":
        if (module := fallbacks.torchvisions_roi_align()) is None:
            raise NotImplementedError("torchvision is not installed")
        return functools.partial(module.roi_align, output_size=7, sampling_ratio=2, aligned=True)
    functions: dict[str, Any] = {
        "grid_sample": functools.partial(functional.grid_sample, align_corners=False),
        "upsampling": functools.partial(functional.interpolate, scale_factor=case.size, mode="bilinear"),
        "adaptive_avg_pool2d": functools.partial(functional.adaptive_avg_pool2d, output_size=case.size),
    }
    return functions[case.operation]


def both_passes(case: Layer, peer: Peer) -> Call:
    forward, (images, *others) = _forward(case), (tensor_of(each, peer) for each in case.inputs())
    layout = torch.channels_last if case.channels_last else torch.contiguous_format
    images = images.contiguous(memory_format=layout)
    primals = [each.requires_grad_() for each in (images, *others * (case.operation == "grid_sample"))]
    cotangents: list[torch.Tensor] = []

    def passes() -> tuple[torch.Tensor, ...]:
        out = forward(images, *others)
        if not cotangents:
            drawn = torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
            cotangents.append(drawn.to(out.device).contiguous(memory_format=layout))
        return out.detach(), *torch.autograd.grad(out, primals, cotangents[0])

    return passes
