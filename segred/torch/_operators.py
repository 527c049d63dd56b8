"""The operators that compilers and stored programs see: two that carry every primitive, and one for the setting."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from segred._runtime.dispatch import run_form
from segred._runtime.plans import run_keyed
from segred._runtime.primitive import unflatten
from segred._runtime.tracer import Placeholder
from segred.torch._internals import is_forward_mode_on
from segred.torch._migration import upgraded
from segred.torch._tensors import TORCH_TYPES, as_direct_tensor, current_setting, device_of, layout_of, spec_of

LIBRARY = torch.library.Library("segred", "DEF")

# Whether autograd has been told of the call in hand. A graph that holds the bare operator has no forward mode.
is_wrapped = ContextVar("segred.is_wrapped", default=False)
NO_FORWARD_MODE = "an exported graph has no forward-mode derivative of segred; use the original module"


def _run_below_autograd(form: str, sizes: Sequence[int], tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    return run(form, sizes, list(map(as_direct_tensor, tensors)))


def run(form: str, sizes: Sequence[int], tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    if is_forward_mode_on() and not is_wrapped.get():
        raise NotImplementedError(NO_FORWARD_MODE)
    # The dispatcher has resolved all that a signature tells beyond the layout.
    return run_keyed((_run_form, form, len(sizes), *map(layout_of, tensors)), (form, *sizes, *tensors))


def _run_form(form: str, *values: Any) -> tuple[Placeholder, ...]:
    return run_form(upgraded(form), *values)


def _describe(form: str, sizes: Sequence[int], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    call = unflatten(upgraded(form), sizes, list(map(spec_of, tensors)))
    if call.has_open_shape() and not tensors[0].is_meta:
        call = call.with_bound(torch.library.get_ctx().new_dynamic_size())
    return [torch.empty(spec.shape, dtype=TORCH_TYPES[spec.dtype], device=device_of(tensors)) for spec in call.specs()]


def _read_setting(kind: str, anchor: torch.Tensor) -> torch.Tensor:
    """Read the default when compiled code runs, as a value that the backward pass inherits.

    Without `anchor`, a compiler could take this for a constant.
    """
    return torch.full((), current_setting(kind), dtype=torch.bool, device="cpu")


def _define(schema: str, kernel: Callable[..., Any], describe: Callable[..., Any], *tags: torch.Tag) -> Any:
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"segred::{name}", describe, lib=LIBRARY)
    return getattr(torch.ops.segred, name).default


_CALL, _UNCAPTURABLE = "(str form, SymInt[] sizes, Tensor[] tensors) -> Tensor[]", torch.Tag.cudagraph_unsafe
primitive = _define(f"primitive{_CALL}", _run_below_autograd, _describe)
waiting_primitive = _define(f"waiting_primitive{_CALL}", _run_below_autograd, _describe, _UNCAPTURABLE)
setting = _define(
    "setting(str kind, Tensor anchor) -> Tensor",
    _read_setting,
    lambda kind, anchor: torch.empty((), dtype=torch.bool, device="cpu"),
    _UNCAPTURABLE,
)
LIBRARY.impl("setting", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_vmap(setting, lambda info, axes, kind, anchor: (setting(kind, anchor), None), lib=LIBRARY)


def operator_for(form: str, sizes: Sequence[int], tensors: Sequence[torch.Tensor]) -> Any:
    """Choose the operator that tells a compiler whether the call can be part of a CUDA graph."""
    on_both = len({each.is_cuda for each in tensors}) > 1
    waits = tensors[0].is_cuda and unflatten(form, sizes, list(map(spec_of, tensors))).waits()
    return waiting_primitive if on_both or waits else primitive
