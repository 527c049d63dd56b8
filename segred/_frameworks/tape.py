"""The library behind `segred.vjp`: values that record the primitives applied to them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from segred import _gradients
from segred._determinism import resolve_setting
from segred._dispatch import apply, apply_all, copied, place_of, placed_like, settle
from segred._dtypes import is_integral, native
from segred._engine.records import Array, Shape
from segred._frameworks.traced import Traced, refuse
from segred._operands.arrays import exported, is_on_gpu
from segred._operands.library import Library
from segred._primitives.calls import Operand, Spec, arrays_of, map_arrays
from segred._primitives.pointwise import Map, Stack, Unstack

_levels = itertools.count(1)


class _Node(NamedTuple):
    inputs: Sequence[int]
    outputs: Sequence[int]
    pull: Callable[..., Iterable[Operand]]  # from the outputs' cotangents, None for 0, to the inputs' gradients


class Tape(Library):
    def __init__(self) -> None:
        self.level, self.is_open = next(_levels), True
        self._nodes: list[_Node] = []
        self._numbers = itertools.count()
        self._needed: set[int] = set()  # the values that gradients will read, or that belong to the caller

    def trace(self, primal: Operand) -> Traced:
        traced = Traced(self, primal, next(self._numbers))
        self._needed.add(traced._number)
        return traced

    def owns(self, value: Any) -> bool:
        return isinstance(value, Traced) and value._segred_library is self

    def release(self, traced: Traced) -> Operand:
        """Return a value that the caller may change without harm to the gradients."""
        if traced._number in self._needed:
            return copied(traced._value)
        self._needed.add(traced._number)
        return traced._value

    def gradients(self, cotangents: Iterable[tuple[Traced, Operand]], primals: Sequence[Traced]) -> list[Operand]:
        """Return each primal's gradient, or None for 0. Shares are added in the reverse of the order of use."""
        totals: dict[int, Operand] = {}

        def accumulate(shares: Iterable[tuple[int, Operand]]) -> None:
            for number, share in shares:
                if share is not None:
                    totals[number] = _gradients.add(totals.get(number), share)

        accumulate((traced._number, cotangent) for traced, cotangent in cotangents)
        for node in reversed(self._nodes):
            if any(number in totals for number in node.outputs):
                shares = node.pull(*(totals.pop(number, None) for number in node.outputs))
                accumulate(zip(node.inputs, shares, strict=True))
        return [totals.get(primal._number) for primal in primals]

    def require_usable(self, raw: Traced, name: str) -> None:
        if not self.is_open:
            raise TypeError(f"{name} was traced by a segred.vjp that has returned; use that call's output instead")

    def is_on_gpu(self, raw: Traced) -> bool | None:
        return is_on_gpu(raw._value)

    def is_inert(self, raw: Traced) -> bool:
        return False

    def place_of(self, raw: Traced) -> Hashable:
        return place_of(raw._value)

    def view(self, raw: Traced) -> Array:
        refuse("a conversion to NumPy")

    def placed_like(self, array: Array, like: Traced) -> Any:
        return array.raw if self.wraps(array) else exported(placed_like(array, like._value))

    def default_setting(self, kind: str, raw: Traced) -> Any:
        return resolve_setting(settle(None, [raw._value], kind))

    def reshape(self, raw: Traced, shape: Shape) -> Traced:
        original = raw.shape
        self._needed.add(raw._number)
        return self._record([raw], [raw._value.reshape(shape)], lambda cotangent: [cotangent.reshape(original)])[0]

    def transpose(self, raw: Traced) -> Traced:
        self._needed.add(raw._number)
        return self._record([raw], [raw._value.transpose()], lambda cotangent: [cotangent.transpose()])[0]

    def apply(self, call: Any) -> Sequence[Any]:
        plain = map_arrays(lambda each: each.raw._value if self.wraps(each) else each, call)
        results, inputs = apply_all(plain), [each.raw for each in arrays_of(call) if self.wraps(each)]
        if is_integral(results[0].dtype) if results else True:
            return list(map(exported, results))
        if isinstance(call, Stack):
            return self._record(inputs, results, _unstacker(call.axis, list(map(self.wraps, call.arrays))))
        if isinstance(call, Unstack):
            return self._record(inputs, results, _stacker(call.axis, results[0]))

        fields, result = [field for field, each in call._asdict().items() if self.wraps(each)], results[0]
        if len(fields) == 1 and not _gradients.needs_operand(call, fields[0]):
            plain = plain._replace(**{fields[0]: Spec.of(inputs[0])})
        else:
            self._needed.update(each._number for each in inputs)
        plain, kept = _gradients.unchecked(plain, result), result if _gradients.needs_result(call) else Spec.of(result)
        outputs = self._record(
            inputs, results, lambda cotangent: (_gradients.pullback(plain, kept, field, cotangent) for field in fields)
        )
        if kept is result:
            self._needed.add(outputs[0]._number)
        return outputs

    def _record(
        self, inputs: Sequence[Traced], results: Sequence[Operand], pull: Callable[..., Iterable[Operand]]
    ) -> list[Traced]:
        outputs = [Traced(self, result, next(self._numbers)) for result in results]
        self._nodes.append(_Node([each._number for each in inputs], [each._number for each in outputs], pull))
        return outputs


def zeros_like(array: Operand) -> Operand:
    zero = placed_like(np.zeros((), native(array.dtype)), array)
    return apply(Map("copy", zero, None, array.shape, zero.dtype))


def _unstacker(axis: int, wanted: list[bool]) -> Callable[..., Iterable[Operand]]:
    return lambda cotangent: itertools.compress(apply_all(Unstack(cotangent, axis)), wanted)


def _stacker(axis: int, like: Operand) -> Callable[..., Iterable[Operand]]:
    def pull(*cotangents: Operand) -> list[Operand]:
        zeros = zeros_like(like) if any(each is None for each in cotangents) else None
        return [apply(Stack(tuple(zeros if each is None else each for each in cotangents), axis))]

    return pull
