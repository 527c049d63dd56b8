"""The table of operators that segred takes over, and what their kernels share.

A kernel words no error. Whatever it cannot take, it declines before it has changed anything, and PyTorch's own kernel
then gets the call, with its own results and errors.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from segred._core.device import IndexOutOfRange
from segred._runtime.dispatch import on_placeholders
from segred._runtime.plans import run_keyed
from segred._runtime.signatures import SIGNERS
from segred.torch._tensors import NUMPY_TYPES

Kernel = Callable[..., Any]
ROUTES: dict[str, Kernel] = {}  # by the name of an overload, with its namespace unless that is aten

_OWN_CLASSES = torch.Tensor, torch.nn.Parameter
_TYPES = NUMPY_TYPES.keys() - {torch.uint16, torch.uint32, torch.uint64}  # for those PyTorch has no scatters


class Declined(Exception):
    """The call is for PyTorch's own kernel."""


def require(condition: object) -> None:
    if not condition:
        raise Declined


def route(name: str) -> Callable[[Kernel], Kernel]:
    return functools.partial(ROUTES.setdefault, name)


def route_gradient(name: str) -> Callable[[Kernel], Kernel]:
    """Route an operator whose first argument is a gradient, and any form of it that fills `grad_input`."""

    def decorate(kernel: Kernel) -> Kernel:
        def filling(grad: torch.Tensor, *args: Any, grad_input: torch.Tensor) -> torch.Tensor:
            require(grad_input.dtype == grad.dtype and grad_input.device == grad.device)
            return into(grad_input, kernel(grad, *args))

        route(f"{name}.grad_input")(filling)
        return route(name)(kernel)

    return decorate


def planned(planner: Callable[..., Any]) -> Callable[..., Any]:
    """Like `on_device`, for dense tensors below the dispatcher. The first argument is one, and sets the device.

    A planner's `require` becomes a guard, so the checks of shapes cost a later call next to nothing.
    """
    traced = on_placeholders(planner)

    def run(*arguments: Any) -> Any:
        key: list[Any] = [traced]
        values, device = [], arguments[0].get_device()
        for each in arguments:
            if isinstance(each, torch.Tensor):
                if (dtype := each.dtype) not in _TYPES or each.get_device() != device:
                    raise Declined
                each = each if type(each) in _OWN_CLASSES else each.as_subclass(torch.Tensor)
                key += dtype, each.ndim, each.is_contiguous(), device  # `layout_of`, without the cost of a call
            else:
                key.append(SIGNERS[type(each)](each))
            values.append(each)
        try:
            return run_keyed(tuple(key), tuple(values))
        except IndexOutOfRange:
            raise Declined from None

    return functools.wraps(planner)(run)


def into(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Fill the argument `out`. PyTorch resizes it, with its usual warning."""
    return torch.alias_copy(result, out=out)
