"""Turns rules over `Vec` into intrinsics, and annotated functions into typed kernels."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, get_args, get_origin

from numba import from_dtype, types

from segred._codegen.digest import Registry, digest
from segred._codegen.vec import Memory, Target, Vec, vector_type
from segred._core.dtypes import INT64, UINT8, DType
from segred._core.records import Pointer

Function = Callable[..., Any]


class VecType(types.Type):
    """A `Vec` as a kernel's variable holds it."""

    def __init__(self, dtype: DType, count: int) -> None:
        self.element, self.vector = dtype, vector_type(dtype, count)
        super().__init__(f"vec_{dtype.name}_{count}")


@dataclass(frozen=True, eq=False)
class Compiler:
    """The parts of Numba that a backend compiles with."""

    target: type[Target]
    intrinsic: Function  # the decorator of that name
    function: Function  # makes a Python function callable from kernels

    def bind(self, returns: types.Type = types.none) -> Function:
        """Make a decorated rule callable from kernels.

        The rule gets a `Target`, then integers as a `Vec` of one int64, pointers as `Memory`, and records of those.
        Other rules reach it as the result's `rule`.
        """

        def decorate(rule: Function) -> Function:
            def emit(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
                target = self.target(builder)

                def wrap(kind: Any, value: Any) -> Any:
                    if isinstance(kind, VecType):
                        return Vec(target, value, kind.element)
                    if isinstance(kind, types.CPointer):
                        return Memory(target, value)
                    if isinstance(kind, types.BaseTuple):
                        fields = (wrap(each, builder.extract_value(value, i)) for i, each in enumerate(kind))
                        return kind.instance_class(*fields) if isinstance(kind, types.BaseNamedTuple) else tuple(fields)
                    return target.scalar(context.cast(builder, value, kind, types.int64), INT64)

                result = rule(target, *map(wrap, signature.args, values))
                if isinstance(result, Vec):
                    return result.value if isinstance(returns, VecType) else result.first
                return context.get_dummy_value() if result is None else result

            def typed(context: Any, *arguments: Any) -> Any:
                return returns(*arguments), emit

            typed.__signature__, typed.__name__ = inspect.signature(rule), rule.__name__  # type: ignore[attr-defined]
            bound = self.intrinsic(typed)
            bound.rule = rule
            return bound

        return decorate


@functools.cache
def quotient_of(compiler: Compiler) -> Function:
    @compiler.bind(types.int64)
    def quotient(target: Target, dividend: Vec, divisor: Vec) -> Vec:
        """Divide non-negative integers, without the tests that `//` makes."""
        return (dividend.bits() / divisor.bits()).view(INT64)

    bound: Function = quotient
    return bound


def namespace(*functions: Function, **named: object) -> Any:
    """Bundle functions as a module, which is the one kind of namespace that Numba resolves as it compiles."""
    module = ModuleType("namespace")
    vars(module).update({function.__name__: function for function in functions}, **named)
    return module


def parameter_types(function: Function, pointees: Mapping[str, DType | None]) -> tuple[types.Type, ...]:
    """Type a kernel by its annotations: `int`, ints, a record, or a pointer to bytes unless `pointees` names it."""

    def type_of(name: str, annotation: Any) -> types.Type:
        if annotation is int:
            return types.int64
        if get_origin(annotation) is tuple:
            return types.UniTuple(types.int64, len(get_args(annotation)))
        assert annotation is Pointer or hasattr(annotation, "_fields"), f"{name} has no type that a kernel takes"
        if annotation is not Pointer:
            return types.BaseTuple.from_types(parameter_types(annotation, pointees), annotation)
        return types.CPointer(from_dtype(UINT8 if pointees.get(name) is None else pointees[name]))

    return tuple(type_of(*item) for item in inspect.get_annotations(function).items() if item[0] != "return")


def name_variant(function: Function, variant: object, *registries: Registry) -> None:
    """Name a function after all that shapes it, which gives each variant a cache file and symbols of its own.

    `registries` are Numba's tables of what goes with a class of types, such as its data model.
    """
    function.__qualname__ = f"{function.__name__}_{digest((function, variant), registries)[:16]}"
