"""Marks the functions where users' arrays come in, so that torch.compile calls them without reading them."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
ENTRIES: dict[str, Callable[..., Any]] = {}


def is_dynamo_reading() -> bool:
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def entry(function: Callable[P, R]) -> Callable[P, R]:
    name = function.__name__
    ENTRIES[name] = function

    def enter(*args: P.args, **kwargs: P.kwargs) -> R:
        if "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        if is_dynamo_reading():
            from segred._frameworks.torch_compile import call_unread

            return call_unread(name, args, kwargs)
        # Dynamo may have given up on this frame, and would try each one that it calls.
        return _hidden_from_dynamo(name)(*args, **kwargs)

    # torch.compile counts recompilations by code object.
    enter.__code__ = enter.__code__.replace(co_name=name)
    return functools.wraps(function)(enter)


@functools.cache
def _hidden_from_dynamo(name: str) -> Callable[..., Any]:
    return sys.modules["torch"].compiler.disable(ENTRIES[name])
