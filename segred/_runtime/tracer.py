"""The placeholders that a function gets for its arrays while it is traced, and what becomes of its primitives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from segred._core.arrays import ALIGNMENT, ANY_GPU, NO_GPU, Array, Shape, Storage
from segred._core.device import Device, Team
from segred._core.dtypes import DType, is_integral
from segred._core.layout import copy, reshaped
from segred._core.settings import is_deterministic_by_default
from segred._core.tracing import Symbol, Trace, Untraceable, is_same
from segred._runtime.adapters import Adapter, Operand, Spec, adapter_of
from segred._runtime.primitive import EXACT, Primitive, Setting, flatten, unflatten
from segred._runtime.signatures import placeholder_maker
from segred.cpu._device import CpuDevice


class _Input(NamedTuple):
    symbol: Symbol
    adapter: Adapter


@dataclass(eq=False)
class Placeholder:
    _segred_adapter: Tracer
    shape: Shape
    dtype: DType
    home: _Input  # the array whose library and device it has
    symbol: Symbol | None = None  # the library's array, unless that is still to be made
    array: Any = None  # the device's view of it

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise Untraceable("a plan cannot depend on an array's values")


class Tracer(Adapter):
    """Stands for the libraries of all the arrays in one trace.

    It has each primitive list its steps on one device, so that they share their scratch. But if a library tracks an
    array, as autograd does, each primitive is finished by itself, and the library is told of its result.
    """

    def __init__(self, trace: Trace, is_public: bool) -> None:
        self.trace, self._is_public = trace, is_public
        self._inputs: list[Placeholder] = []
        self._tracker: Adapter | None = None
        self._device: Device | None = None
        self._home: _Input
        self._results: dict[Storage, tuple[Symbol, Shape]] = {}

    def substitute(self, argument: Symbol) -> Any:
        """Return what the traced function gets for an argument."""
        if maker := placeholder_maker(argument.value):
            return maker(argument, self.substitute)
        if (adapter := adapter_of(argument.value)) is None:
            return argument.value
        if self._is_public and adapter.is_tracked(argument):
            self._tracker = adapter
        self._inputs.append(self._from_library(argument, adapter))
        return self._inputs[-1]

    def _from_library(self, symbol: Symbol, adapter: Adapter) -> Placeholder:
        return Placeholder(
            self, symbol.get(".shape").items(), adapter.describe(symbol.value)[1], _Input(symbol, adapter), symbol
        )

    def device_for(self, arrays: Iterable[tuple[str, Placeholder]]) -> Device:
        """Return the device for a step on some named arrays, and choose the library of its results."""
        arrays = list(arrays)
        if self._device is None:
            for each in self._inputs:
                each.array = each.home.adapter.view_of(each.home.symbol) if each.array is None else each.array
        on_gpu = [(name, each) for name, each in arrays if not each.array.is_on_host]
        _require_one_gpu([(name, each.array.storage.gpu) for name, each in on_gpu])
        homes = [each.home for _, each in on_gpu + arrays] + [each.home for each in self._gpu_inputs()]
        self._home = next((home for home in homes if home.adapter.is_on_gpu(home.symbol.value)), homes[0])
        if self._device is None:
            self._device = self._open_device()
        return self._device

    def _gpu_inputs(self) -> list[Placeholder]:
        return [each for each in self._inputs if not each.array.is_on_host]

    def _open_device(self) -> Device:
        if not (on_gpu := self._gpu_inputs()):
            return CpuDevice(self.trace, self)
        from segred.cuda._device import CudaDevice
        from segred.cuda._driver import current_gpu

        numbers = [each.array.storage.gpu for each in on_gpu if each.array.storage.gpu >= 0]
        return CudaDevice(self.trace, self, numbers[0] if numbers else int(self.trace.lookup(current_gpu)))

    def result(self, array: Array) -> Placeholder:
        return Placeholder(self, array.shape, array.dtype, self._home, array=array)

    def finish(self, returned: Any) -> Any:
        """Return the symbols for what the traced function returned: an array, a symbol, None, or a tuple of those."""
        leaves = list(returned) if isinstance(returned, tuple) else [returned]
        if not all(each is None or isinstance(each, Placeholder | Symbol | int) for each in leaves):
            raise Untraceable("no array of the caller's took part")
        if self._device is not None:
            claimed: set[Storage] = set()
            for i, leaf in enumerate(leaves):
                if isinstance(leaf, Placeholder) and leaf.symbol is None:
                    leaves[i] = self._own_allocation(leaf.array, claimed)
            self._device.finish([each for each in leaves if isinstance(each, Array)])
        leaves = list(map(self._symbol_of, leaves))
        return tuple(leaves) if isinstance(returned, tuple) else leaves[0]

    def _own_allocation(self, array: Array, claimed: set[Storage]) -> Array:
        assert self._device is not None
        is_free = array.storage.address is None or array.storage in self._results
        if not (is_free and array.storage not in claimed and array.is_whole()):
            array = copy(self._device, array, array.dtype)
        claimed.add(array.storage)
        return array

    def _symbol_of(self, leaf: Any) -> Any:
        if not isinstance(leaf, Array):
            return leaf.symbol if isinstance(leaf, Placeholder) else leaf
        symbol, shape = self._results[leaf.storage]
        return (
            symbol
            if is_same(shape, leaf.shape)
            else self.trace.call(self._home.adapter.reshape_result, symbol, leaf.shape)
        )

    def write_into(self, out: Placeholder, result: Placeholder) -> None:
        """Have a result land in a given contiguous array, with no copy if it has no place yet."""
        assert self._device is not None
        storage, given = result.array.storage, out.array.storage
        is_aligned = out.array.is_readable() if out.array.is_on_host else given.alignment % ALIGNMENT == 0
        if storage.address is None and result.dtype == out.dtype and result.array.is_whole() and is_aligned:
            storage.address, storage.owner, storage.ndarray = given.address, given.owner, given.ndarray
            self._device.require_zeros(result.array)
        else:
            self._device.elementwise.assign(self._device, out.array, result.array)

    # What a device asks of its caller.

    def allocate_result(self, array: Array) -> None:
        assert self._device is not None
        self._results[array.storage] = self._home.adapter.allocate(self._device, self._home.symbol, array), array.shape

    def pool_scratch(self, size: int) -> Symbol | None:
        return self._home.adapter.allocate_scratch(self._home.symbol, size)

    def thread_team(self) -> Team | None:
        return self._home.adapter.team

    def streams(self) -> Sequence[Any]:
        on_gpu = sorted(self._gpu_inputs(), key=lambda each: each.home is not self._home)
        return [each.array.storage.stream for each in on_gpu]

    def await_operands(self, stream: Any) -> None:
        homes = [each.home for each in self._gpu_inputs() if is_integral(each.dtype)]
        for adapter in dict.fromkeys(home.adapter for home in homes):
            adapter.await_published(stream, [home.symbol for home in homes if home.adapter is adapter])

    # What the traced function asks of its arrays' library. The answers follow from the signature, or have a guard.

    def describe(self, raw: Placeholder) -> tuple[Shape, DType]:
        return raw.shape, raw.dtype

    def is_on_gpu(self, raw: Placeholder) -> bool | None:
        return raw.home.adapter.is_on_gpu(raw.home.symbol.value)

    def is_concrete(self, raw: Placeholder) -> bool:
        return self._tracker is None or raw.home.adapter.is_concrete(raw.home.symbol.value)

    def is_shared(self, raw: Placeholder) -> bool:
        return raw.home.adapter.is_shared(raw.home.symbol.value)

    def may_keep(self, raw: Placeholder) -> NoReturn:
        raise Untraceable("a plan cannot keep an array")

    def require_sparse_gradients(self, raw: Placeholder, name: str) -> None:
        raw.home.adapter.require_sparse_gradients(raw.home.symbol.value, name)

    def place_of(self, raw: Placeholder) -> Hashable:
        return raw.home.adapter.place_of(raw.home.symbol.value)

    def placed_like(self, operand: Operand, like: Placeholder) -> Placeholder:
        if not self.owns(operand) or operand.place() != self.place_of(like):
            raise Untraceable("only the libraries can move an array between them")
        return operand.raw

    def as_direct(self, raw: Placeholder) -> NoReturn:
        raw.__array__()

    def default_setting(self, kind: str, raw: Placeholder) -> bool:
        return bool(self.trace.lookup(raw.home.adapter.current_setting, kind))

    def reshape(self, raw: Placeholder, shape: Shape) -> Placeholder:
        return self._viewed(raw, raw.home.adapter.reshape, functools.partial(self._reshaped, raw), shape)

    def _reshaped(self, raw: Placeholder, array: Array, shape: Shape) -> Array:
        return array.try_reshape(shape) or reshaped(self.device_for([("the array", raw)]), array, shape)

    def transpose(self, raw: Placeholder) -> Placeholder:
        return self._viewed(raw, raw.home.adapter.transpose, Array.matrix_transpose)

    def without_repeats(self, raw: Placeholder) -> Placeholder:
        return self._viewed(raw, raw.home.adapter.without_repeats, Array.without_repeats)

    def _viewed(
        self, raw: Placeholder, by_library: Callable[..., Any], by_device: Callable[..., Array], *shape: Shape
    ) -> Placeholder:
        if self._tracker:
            return self._from_library(self.trace.call(by_library, raw.symbol, *shape), raw.home.adapter)
        raw.array = raw.home.adapter.view_of(raw.home.symbol) if raw.array is None else raw.array
        array = by_device(raw.array, *shape)
        return Placeholder(self, array.shape, array.dtype, raw.home, array=array)

    def apply(self, call: Primitive) -> Sequence[Placeholder]:
        arrays = [(name, each.raw) for name, each in call.named_arrays() if not isinstance(each, Spec)]
        if not all(isinstance(raw, Placeholder) for _, raw in arrays):
            raise Untraceable("an array was made of something that is no array")
        if self._tracker:
            return self._apply_tracked(self._tracker, call)
        device = self.device_for(arrays)
        device.deterministic = self._is_deterministic(call.deterministic)
        return list(map(self.result, call.plan(device)))

    def _apply_tracked(self, tracker: Adapter, call: Primitive) -> Sequence[Placeholder]:
        form, sizes, arrays = flatten(call)
        if call.is_structural or call.is_move or any(each.raw.home.adapter is not tracker for each in arrays):
            raise Untraceable("the library has its own way with this call")
        symbols, alone = [each.raw.symbol for each in arrays], Tracer(self.trace, is_public=False)
        result = alone.finish(
            alone.apply(unflatten(form, sizes, [Operand(alone.substitute(each), alone) for each in symbols]))[0]
        )
        return [self._from_library(tracker.track(form, sizes, symbols, result), tracker)]

    def _is_deterministic(self, setting: Setting) -> bool:
        if isinstance(setting, Operand):
            return bool(setting.raw.symbol)
        return (
            setting
            if isinstance(setting, bool)
            else setting == EXACT or bool(self.trace.lookup(is_deterministic_by_default, setting))
        )


def _require_one_gpu(numbers: Sequence[tuple[str, int]]) -> None:
    first_names: dict[int, str] = {}
    for name, number in numbers:
        if number == NO_GPU:
            raise ValueError(f"{name} does not point to device memory")
        if number != ANY_GPU:
            first_names.setdefault(number, name)
    if len(first_names) > 1:
        places = ", ".join(f"{name} is on GPU {number}" for number, name in first_names.items())
        raise ValueError(f"the arrays must be on one device, but {places}")


def device_holding(*arrays: Placeholder) -> Device:
    return arrays[0]._segred_adapter.device_for(("the array", each) for each in arrays)
