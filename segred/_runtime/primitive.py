"""The few operations that everything is made of, and the flat form in which compilers and stored programs hold them."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Final, Self, TypeAlias, TypeVar, cast, dataclass_transform

import numpy as np

from segred._core.arrays import Array
from segred._core.device import Device
from segred._core.dtypes import named
from segred._core.tracing import Symbol
from segred._runtime.adapters import Operand, Spec

FORMAT = 2
EXACT: Final = "exact"

# Whether a call is deterministic; or `EXACT`, which also has sums rounded only once. Compiled code must not keep a
# stale default, so it holds the kind of function whose default counts, or an array in which that was put.
Setting: TypeAlias = bool | str | Operand

R = TypeVar("R", bound="Record")
_RECORDS: dict[str, type[Record]] = {}


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Record:
    """Named fields that hold constants, sizes, operands, other records, and tuples of those.

    Stored programs hold its `stored_as` and the names of its fields. A new field needs a default.
    """

    stored_as: ClassVar[str]
    sizes: ClassVar[tuple[str, ...]] = ()  # the fields whose integers may change from call to call of one plan
    defaults: ClassVar[dict[str, Any]]  # of every field, in order

    def __init_subclass__(cls, stored_as: str = "") -> None:
        # The first array decides the library of a result, so the setting comes last.
        fields = dataclasses.fields(dataclass(frozen=True)(cls))  # type: ignore[arg-type]
        cls.defaults = {
            each.name: each.default
            for each in sorted(fields, key=lambda each: (each.kw_only, each.name == "deterministic"))
        }
        cls.stored_as, _RECORDS[stored_as] = stored_as, cls

    def replace(self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)

    def items(self) -> Iterator[tuple[str, Any]]:
        return ((name, getattr(self, name)) for name in self.defaults)

    def named_arrays(self) -> Iterator[tuple[str, Operand]]:
        """Yield every operand, at any depth, with the name that errors give it."""
        for name, value in self.items():
            for each in value if type(value) is tuple else (value,):
                if isinstance(each, Record):
                    yield from each.named_arrays()
                elif isinstance(each, Operand):
                    yield name, each

    def arrays(self) -> list[Operand]:
        return [array for _, array in self.named_arrays()]

    def map_arrays(self, change: Callable[[Operand], Operand]) -> Self:
        return self._map(lambda each: each.map_arrays(change) if isinstance(each, Record) else change(each))

    def without_checks(self) -> Self:
        return self._map(lambda each: each.without_checks() if isinstance(each, Record) else each)

    def waits(self) -> bool:
        """Tell whether the host needs the values of ids, for which it waits on a GPU."""
        parts = (each for _, value in self.items() for each in (value if type(value) is tuple else (value,)))
        return any(each.waits() for each in parts if isinstance(each, Record))

    def _map(self, change: Callable[[Any], Any]) -> Self:
        def changed(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(change(each) if isinstance(each, Record | Operand) else each for each in value)
            return change(value) if isinstance(value, Record | Operand) else value

        return type(self)(**{name: changed(value) for name, value in self.items()})


class Primitive(Record):
    """A call that a device can plan.

    Its derivative in one operand is a chain of linear steps, which are primitives too. Forward mode takes the steps in
    order, and reverse mode takes their transposes backwards, so every front end computes the same bits.
    """

    deterministic: Setting = field(default=True, kw_only=True)

    operands: ClassVar[tuple[str, ...]] = ()  # the fields that have gradients, or that gain the axis of a batch
    is_structural: ClassVar[bool] = False  # whether its results say where terms belong, and may be kept
    is_move: ClassVar[bool] = False  # whether it only moves values, which a library that tracks them does itself
    can_batch: ClassVar[bool] = False

    @property
    def is_exact(self) -> bool:
        return isinstance(self.deterministic, str) and self.deterministic == EXACT

    def specs(self) -> Sequence[Spec]:
        """Describe the results without looking at any value."""
        raise NotImplementedError

    def plan(self, device: Device) -> Sequence[Array]:
        """List the steps that compute the results, which are new contiguous arrays."""
        raise NotImplementedError

    def derivative(self, operand: str, result: Operand) -> Chain:
        """Return the derivative in one operand. Unless a primitive says otherwise, it is linear in each."""
        return self.as_step(operand)

    def transpose(self, operand: str, cotangent: Operand) -> Operand:
        """Apply the transpose of a call that is linear in one operand. As in JAX, it does not conjugate."""
        raise NotImplementedError

    def needs_result(self) -> bool:
        """Tell whether a gradient depends on the result's values."""
        return False

    def needs_operand(self, operand: str) -> bool:
        """Tell whether an operand's own gradient depends on its values."""
        return False

    def has_sparse_gradient(self) -> bool:
        """Tell whether PyTorch gets the gradient of the first operand as a sparse tensor."""
        return False

    def batched(self, size: int) -> Self:
        """If it `can_batch`, return the call for operands that have gained a first axis."""
        raise NotImplementedError

    def has_open_shape(self) -> bool:
        """Tell whether `specs` needs a number of segments that only the values of ids give."""
        return False

    def with_bound(self, bound: int) -> Self:
        """Return the call with that number filled in."""
        return self

    def after_running(self, result: Operand) -> Self:
        """Return the call without the checks that it passed, and with the number of segments that it found."""
        return self.without_checks()

    def as_step(self, operand: str) -> list[LinearStep]:
        return [(self.replace(**{operand: Spec.of(getattr(self, operand))}), operand)]


# A call, and the name of the operand that it is linear in. That operand is a `Spec`.
LinearStep: TypeAlias = tuple[Primitive, str]
Chain: TypeAlias = list[LinearStep] | None  # None for a derivative that is 0


def flatten(call: Primitive) -> tuple[str, tuple[int, ...], list[Operand]]:
    """Return a call's form, which is JSON with numbered holes, and the sizes and the arrays for the holes."""
    sizes: list[int] = []
    arrays: list[Operand] = []
    return (
        json.dumps({"format": FORMAT} | _encoded(call, False, sizes, arrays), separators=(",", ":")),
        tuple(sizes),
        arrays,
    )


def _encoded(value: Any, is_size: bool, sizes: list[int], arrays: list[Operand]) -> Any:
    if isinstance(value, Record):
        given = ((name, each) for name, each in value.items() if not _is_default(each, value.defaults[name]))
        return {"is": value.stored_as} | {
            name: _encoded(each, name in value.sizes, sizes, arrays) for name, each in given
        }
    if type(value) is tuple:
        return [_encoded(each, is_size, sizes, arrays) for each in value]
    if isinstance(value, Operand):
        arrays.append(value)
        return {"array": len(arrays) - 1}
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if is_size and value is not None:
        sizes.append(value)
        return {"size": len(sizes) - 1}
    return int(value) if isinstance(value, Symbol) else value


def _is_default(value: Any, default: Any) -> bool:
    return type(value) is type(default) and value == default


def unflatten(form: str, sizes: Sequence[int], arrays: Sequence[Operand]) -> Primitive:
    return _decoded(_parsed(form), sizes, arrays)


@functools.lru_cache(1024)
def _parsed(form: str) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(form)
    if fields.pop("format") != FORMAT:
        raise ValueError("this program was exported by a later release of segred; upgrade to run it")
    return fields


def _decoded(value: Any, sizes: Sequence[int], arrays: Sequence[Operand]) -> Any:
    if isinstance(value, list):
        return tuple(_decoded(each, sizes, arrays) for each in value)
    if not isinstance(value, dict):
        return value
    if "is" in value:
        return _RECORDS[value["is"]](
            **{name: _decoded(each, sizes, arrays) for name, each in value.items() if name != "is"}
        )
    if "dtype" in value:
        return named(value["dtype"])
    return arrays[value["array"]] if "array" in value else sizes[value["size"]]


@functools.lru_cache(1024)
def operands_in(form: str) -> dict[int, str]:
    """Return the name of each array that has a gradient, by its number."""
    fields = _parsed(form)
    return {
        fields[name]["array"]: name
        for name in cast(type[Primitive], _RECORDS[fields["is"]]).operands
        if fields.get(name)
    }


def batch_together(form: str, mapped: Sequence[bool]) -> list[int] | None:
    """If one `batched` call can stand for a batch of calls, return the arrays that must first gain the batch's axis."""
    numbers, kind = operands_in(form), cast(type[Primitive], _RECORDS[_parsed(form)["is"]])
    if not kind.can_batch or sum(mapped[i] for i in numbers) < sum(mapped):
        return None
    return [i for i in numbers if not mapped[i]]
