"""The adapter behind `segred.vjp`: values that record the primitives applied to them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from segred._core.arrays import Shape
from segred._core.dtypes import is_integral, native
from segred._core.settings import is_deterministic_by_default
from segred._ops.pointwise import Map, add, copied
from segred._ops.stack import Stack, Unstack
from segred._runtime.adapters import Adapter, Operand, Spec
from segred._runtime.autodiff import pullback
from segred._runtime.dispatch import apply, apply_all, placed_like, resolve_mode
from segred._runtime.operands import wrap
from segred._runtime.primitive import Primitive

_levels = itertools.count(1)


class Traced:
    """An array inside `segred.vjp`. It has a shape and a dtype, and can be passed to segred's functions."""

    __slots__ = ("_number", "_segred_adapter", "_value")

    def __init__(self, tape: Adapter, value: Operand, number: int) -> None:
        self._segred_adapter, self._value, self._number = tape, value, number

    shape = property(lambda self: self._value.shape)
    dtype = property(lambda self: self._value.dtype)
    ndim = property(lambda self: len(self.shape))

    def __repr__(self) -> str:
        return f"Traced(shape={self.shape}, dtype={self.dtype})"

    def __len__(self) -> int:
        return self.shape[0] if self.shape else refuse("len() of a scalar")

    def __deepcopy__(self, memo: object = None) -> Traced:
        return self

    __copy__ = __deepcopy__

    def __getattr__(self, name: str) -> NoReturn:
        raise (AttributeError if name.startswith("_") else _Unsupported)(_refusal(f".{name}"))


class _Unsupported(TypeError, AttributeError):
    """A TypeError like the other refusals, which `hasattr` also understands."""


def _refusal(what: str) -> str:
    return (
        f"segred.vjp traces only segred's own functions, and not {what}; use PyTorch or JAX to differentiate other code"
    )


def refuse(what: str) -> NoReturn:
    raise TypeError(_refusal(what))


_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift divmod".split()
_OTHER = "neg pos abs invert round lt le gt ge eq ne bool int float complex index iter contains getitem setitem".split()
for _name in (
    *_BINARY,
    *(f"r{name}" for name in _BINARY),
    *_OTHER,
    "reduce_ex",
    "array",
    "array_ufunc",
    "array_function",
):
    setattr(Traced, f"__{_name}__", lambda *args, _what=f"__{_name}__", **kwargs: refuse(_what))


class _Node(NamedTuple):
    inputs: Sequence[int]
    outputs: Sequence[int]
    pull: Callable[..., Iterable[Any]]  # from the outputs' cotangents, None for 0, to the inputs' gradients


class Tape(Adapter):
    def __init__(self) -> None:
        self.level, self.is_open = next(_levels), True
        self._nodes: list[_Node] = []
        self._numbers = itertools.count()
        self._needed: set[int] = set()  # the values that gradients will read, or that belong to the caller

    def trace(self, primal: Operand) -> Traced:
        traced = Traced(self, primal, next(self._numbers))
        self._needed.add(traced._number)
        return traced

    def traces(self, value: Any) -> bool:
        return isinstance(value, Traced) and value._segred_adapter is self

    def release(self, traced: Traced) -> Operand:
        """Return a value that the caller may change without harm to the gradients."""
        if traced._number in self._needed:
            return copied(traced._value)
        self._needed.add(traced._number)
        return traced._value

    def gradients(
        self, cotangents: Iterable[tuple[Traced, Operand]], primals: Sequence[Traced]
    ) -> list[Operand | None]:
        """Return each primal's gradient, or None for 0. Shares are added in the reverse of the order of use."""
        totals: dict[int, Operand] = {}

        def accumulate(shares: Iterable[tuple[int, Operand]]) -> None:
            for number, share in shares:
                if share is not None:
                    totals[number] = add(totals.get(number), share)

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
        return raw._value.is_on_gpu()

    def is_concrete(self, raw: Traced) -> bool:
        return False

    def place_of(self, raw: Traced) -> Hashable:
        return raw._value.place()

    def as_direct(self, raw: Traced) -> NoReturn:
        refuse("a conversion to NumPy")

    def placed_like(self, operand: Operand, like: Traced) -> Any:
        return operand.raw if self.owns(operand) else placed_like(operand, like._value).raw

    def default_setting(self, kind: str, raw: Traced) -> Any:
        setting = resolve_mode(None, [raw._value], kind)
        return is_deterministic_by_default(setting) if isinstance(setting, str) else setting

    def reshape(self, raw: Traced, shape: Shape) -> Traced:
        original = raw.shape
        self._needed.add(raw._number)
        return self._record([raw], [raw._value.reshape(shape)], lambda cotangent: [cotangent.reshape(original)])[0]

    def transpose(self, raw: Traced) -> Traced:
        self._needed.add(raw._number)
        return self._record([raw], [raw._value.transpose()], lambda cotangent: [cotangent.transpose()])[0]

    def apply(self, call: Primitive) -> Sequence[Any]:
        plain = call.map_arrays(lambda each: each.raw._value if self.owns(each) else each)
        results, inputs = apply_all(plain), [each.raw for each in call.arrays() if self.owns(each)]
        if is_integral(results[0].dtype) if results else True:
            return [each.raw for each in results]
        if isinstance(call, Stack):
            return self._record(inputs, results, _unstacker(call.axis, list(map(self.owns, call.parts))))
        if isinstance(call, Unstack):
            return self._record(inputs, results, _stacker(call.axis, results[0]))

        fields, result = [field for field in call.operands if self.owns(getattr(call, field))], results[0]
        if len(fields) == len(inputs) == 1 and not call.needs_operand(fields[0]):
            plain = plain.replace(**{fields[0]: Spec.of(inputs[0])})
        else:
            self._needed.update(each._number for each in inputs)
        plain, kept = plain.after_running(result), result if call.needs_result() else Spec.of(result)
        operands = [getattr(call, field).raw for field in fields]
        outputs = self._record(
            operands, results, lambda cotangent: (pullback(plain, kept, field, cotangent) for field in fields)
        )
        if kept is result:
            self._needed.add(outputs[0]._number)
        return outputs

    def _record(
        self, inputs: Sequence[Traced], results: Sequence[Operand], pull: Callable[..., Iterable[Any]]
    ) -> list[Traced]:
        outputs = [Traced(self, result, next(self._numbers)) for result in results]
        self._nodes.append(_Node([each._number for each in inputs], [each._number for each in outputs], pull))
        return outputs


def zeros_like(array: Operand) -> Operand:
    zero = placed_like(wrap(np.zeros((), native(array.dtype))), array)
    return apply(Map("copy", zero, None, array.shape, zero.dtype))


def _unstacker(axis: int, wanted: list[bool]) -> Callable[..., Iterable[Any]]:
    return lambda cotangent: itertools.compress(apply_all(Unstack(cotangent, axis)), wanted)


def _stacker(axis: int, like: Operand) -> Callable[..., Iterable[Any]]:
    def pull(*cotangents: Operand) -> list[Operand]:
        zeros = zeros_like(like) if any(each is None for each in cotangents) else None
        return [apply(Stack(tuple(zeros if each is None else each for each in cotangents), axis))]

    return pull
