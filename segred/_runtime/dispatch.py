"""Sends a primitive to the library that must see it, and in the end to its plan."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import DType
from segred._core.layout import copy
from segred._core.settings import OTHERS, mode
from segred._core.tracing import Symbol
from segred._runtime.adapters import ADAPTERS, Operand, load_adapter
from segred._runtime.operands import as_flag, as_operand, wrap
from segred._runtime.plans import run_direct, run_public
from segred._runtime.primitive import EXACT, Primitive, Setting, flatten, unflatten
from segred._runtime.signatures import Static
from segred._runtime.tracer import Placeholder, device_holding

P = ParamSpec("P")
T = TypeVar("T")
ENTRIES: dict[str, Callable[..., Any]] = {}
_modules = sys.modules
_adapters: dict[str, Any] = ADAPTERS  # PyTorch's has hooks for its compiler


def entry(function: Callable[P, T]) -> Callable[P, T]:
    """Mark a function where users' arrays come in. It runs as a plan, and torch.compile calls it without reading it."""
    name = function.__name__
    ENTRIES[name] = function

    def enter(*args: P.args, **kwargs: P.kwargs) -> T:
        if "torch._dynamo" in _modules:
            if _modules["torch"].compiler.is_dynamo_compiling():
                _load_torch_adapter()
                return _adapters["torch"].call_unread(name, args, kwargs)
            # Dynamo may have given up on this frame, and would then try each one that it calls.
            adapter: Any = _adapters.get("torch") or load_adapter("torch")
            if adapter.is_dynamo_watching():
                return adapter.call_unwatched(name, args, kwargs)
        return run_public(function, (*args, *kwargs.values()), tuple(kwargs)) if kwargs else run_public(function, args)

    # torch.compile counts recompilations by code object.
    enter.__code__ = enter.__code__.replace(co_name=name)
    return functools.wraps(function)(enter)


def is_dynamo_reading() -> bool:
    return "torch._dynamo" in _modules and _modules["torch"].compiler.is_dynamo_compiling()


def _load_torch_adapter() -> None:
    load_adapter("torch")


# What torch.compiler.assume_constant_result does: Dynamo runs this function, since it cannot read an import.
vars(_load_torch_adapter)["_dynamo_marked_constant"] = True


@contextlib.contextmanager
def deterministic_mode(flag: bool) -> Iterator[None]:
    """Set the default of `deterministic` within a ``with`` block, for this thread or asyncio task.

    Determinism is on unless something turns it off, which on a GPU selects the atomic kernels. The innermost block wins
    over the environment variables, and an argument wins over the block.

    >>> with segred.deterministic_mode(False):
    ...     segred.segment_sum([1.0, 2.0, 4.0], [0, 0, 1])
    array([3., 4.])
    """
    token = mode.set(flag := as_flag(flag, "flag"))
    try:
        with load_adapter("jax").under_mode(flag) if "jax" in _modules else contextlib.nullcontext():
            yield
    finally:
        mode.reset(token)


def resolve_mode(
    deterministic: bool | None, arrays: Sequence[Operand | None], kind: str = OTHERS, exact: bool = False
) -> Setting:
    """Return the setting of a call on these arrays, which its gradient keeps."""
    flag = None if deterministic is None else as_flag(deterministic, "deterministic")
    if as_flag(exact, "exact"):
        return EXACT
    if flag is not None:
        return flag
    leader = leading([each for each in arrays if each is not None])
    return leader.adapter.default_setting(kind, leader.raw)


def leading(arrays: Sequence[Operand]) -> Operand:
    """Return an array of the library that a result belongs to: one that tracks an operand, or else the first."""
    if all(each.adapter is arrays[0].adapter for each in arrays):
        return arrays[0]
    tracked = (each for each in arrays if not each.is_concrete())
    return max(tracked, key=lambda each: each.adapter.level, default=arrays[0])


def apply_all(call: Primitive) -> list[Operand]:
    return list(map(wrap, leading(call.arrays()).adapter.apply(call)))


def apply(call: Primitive) -> Operand:
    return apply_all(call)[0]


def run(call: Primitive) -> tuple[Any, ...]:
    """Run a call of concrete arrays. The results belong to the library of the first on a GPU, or else the first."""
    form, sizes, arrays = flatten(call)
    return run_direct(run_form, form, *sizes, *map(as_direct, arrays))


def run_form(form: str, *values: Any) -> tuple[Placeholder, ...]:
    """What `run_direct` traces for a flattened call, whose sizes come before its arrays."""
    arrays = [wrap(each) for each in values if isinstance(each, Placeholder)]
    return tuple(arrays[0].adapter.apply(unflatten(form, values[: len(values) - len(arrays)], arrays)))


def run_form_into(form: str, count: Static, *values: Any) -> None:
    """Like `run_form`, with the last `count` values as the places of the results."""
    split = len(values) - cast(int, count)
    for out, result in zip(values[split:], run_form(form, *values[:split]), strict=True):
        out._segred_adapter.write_into(out, result)


def on_device(planner: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a function of a device and its arrays into one of direct arrays, sizes and `Static`s."""
    return functools.wraps(planner)(functools.partial(run_direct, on_placeholders(planner)))


def on_placeholders(planner: Callable[..., Any]) -> Callable[..., Any]:
    def traced(*values: Any) -> Any:
        arrays = [each for each in values if isinstance(each, Placeholder)]
        device, adapter = device_holding(*arrays), arrays[0]._segred_adapter
        returned = planner(device, *(each.array if isinstance(each, Placeholder) else each for each in values))
        if isinstance(returned, tuple):
            return tuple(map(adapter.result, returned))
        return adapter.result(returned) if isinstance(returned, Array) else returned

    return traced


def as_direct(operand: Operand, name: str = "an operand from another library") -> Any:
    """Return a concrete array as a plan takes it."""
    if not operand.is_concrete():
        raise TypeError(f"{name} is traced or needs a gradient, which would be lost here")
    return operand.adapter.as_direct(operand.raw)


@on_device
def copy_beside(device: Device, like: Array, array: Array, dtype: DType) -> Array:
    """Return a converted copy of an array in the library of `like`, and on its device."""
    return copy(device, array, dtype)


@on_device
def _download(device: Device, array: Array) -> Symbol:
    return device.download(array)


def to_numpy(array: Any) -> NDArray[Any]:
    """Return an array's values as a NumPy array. A device array is copied, once the work on its stream is done.

    >>> segred.to_numpy([1, 2])
    array([1, 2])
    """
    operand = as_operand(array, "array")
    direct = operand.adapter.as_direct(operand.raw)
    return direct if type(direct) is np.ndarray else _download(direct)


def values_of(operand: Operand, name: str = "an operand from another library") -> NDArray[Any]:
    return to_numpy(as_direct(operand, name))


def kept(operand: Operand) -> Any:
    """Return an array for a `Segments` or a matrix to hold, which later calls on any stream may read."""
    if operand.may_keep():
        operand.adapter.publish(operand.raw)
    return operand.raw


def placed_like(operand: Operand, like: Operand) -> Operand:
    """Return an array as the kind of `like`, on its device, unless another library is tracking it."""
    if operand.adapter is not like.adapter and not operand.is_concrete():
        return operand
    return wrap(like.adapter.placed_like(operand, like.raw))
