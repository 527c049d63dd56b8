"""Hashes a value with all of segred's code and data that it reaches, alike in every process.

Docstrings, comments, line numbers and file names do not count, and other packages' code counts by its name alone.
A module's attribute counts if its name occurs in what was reached, so never build such a name from pieces.
"""

import dis
import functools
import hashlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any, ForwardRef, get_args, get_origin

import numpy as np
from llvmlite import ir
from numba import types

Registry = Mapping[type, object]

_PACKAGE = __name__.partition(".")[0]
_PLAIN = {type(None), type(...), bool, int, float, complex, bytes}
_GLOBAL, _IMPORT = dis.opmap["LOAD_GLOBAL"], dis.opmap["IMPORT_NAME"]
_REFERRING = {*dis.hasconst, _GLOBAL, _IMPORT}


def digest(root: object, registries: Sequence[Registry] = ()) -> str:
    """Hash `root`. Each class that it reaches brings along its entries in `registries`."""
    texts: dict[int, tuple[str, object]] = {}  # holds each value, so that its id is not used again
    reached: list[Any] = []  # functions and classes, which may form cycles and so go by their numbers
    modules: list[tuple[str, dict[str, object]]] = []  # each with the attributes that are not hashed yet
    names: set[str] = set()

    def text(value: Any) -> str:
        if (kind := type(value)) is str:
            names.add(value)
            return repr(value)
        if kind is tuple:
            return f"({','.join(map(text, value))})"
        if kind in _PLAIN:
            return repr(value)
        if id(value) not in texts:
            if kind is FunctionType or isinstance(value, type):
                result = f"#{len(reached)}"
                reached.append(value)
            elif kind is CodeType:
                result, mentioned, _ = _read(value)
                names.update(mentioned)
            elif isinstance(value, ModuleType):
                result = f"{value.__name__}#{len(modules)}"
                if _is_ours(value.__name__) or value.__spec__ is None:  # a kernel's namespace has no spec
                    modules.append((result, dict(vars(value))))
            else:
                result = text(kind) + text(_contents(value))
            texts[id(value)] = result, value
        return texts[id(value)][0]

    lines, done = [text(root)], 0
    while True:
        for each in reached[done:]:
            lines.append(text(_class_parts(each, registries) if isinstance(each, type) else _function_parts(each)))
            done += 1
        named = [(label, name, left.pop(name)) for label, left in modules for name in sorted(names & left.keys())]
        if not named and done == len(reached):
            return hashlib.sha256("\n".join(lines).encode()).hexdigest()
        lines += map(text, named)


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == _PACKAGE


def _function_parts(function: Any) -> tuple[object, ...]:
    # A cached kernel refers to functions and classes by module and name, so those count too.
    parts = function.__module__, function.__qualname__, *_members(function)
    parts += tuple(cell.cell_contents for cell in function.__closure__ or ())
    if not _is_ours((scope := function.__globals__).get("__name__", "")):
        return parts
    parts += function.__code__, function.__defaults__, function.__kwdefaults__, *function.__annotations__.items()
    return *parts, *(scope.get(each, each) for each in _read(function.__code__)[2])


def _class_parts(kind: type, registries: Sequence[Registry]) -> tuple[object, ...]:
    if not _is_ours(kind.__module__):
        return kind.__module__, kind.__qualname__
    entries = (registry.get(kind) for registry in registries)
    return kind.__module__, kind.__qualname__, kind.__bases__, inspect.get_annotations(kind), *entries, *_members(kind)


def _members(owner: object) -> Iterator[tuple[str, object]]:
    """Leave out Python's own records, such as docstrings and what it adds on first use."""
    for name, value in list(vars(owner).items()):
        is_method = callable(value) or isinstance(value, classmethod)
        if not name.startswith(("_abc_", "__annotat")) and (is_method or not name.startswith("__")):
            yield name, value


def _contents(value: Any) -> object:
    """Return what tells a value from others of its class, without the state that using it changes."""
    if isinstance(value, tuple | list):
        return tuple(value)
    if isinstance(value, set | frozenset):
        return tuple(sorted(value, key=repr))
    if isinstance(value, Mapping):
        return tuple(value.items())
    if isinstance(value, np.dtype | ir.Type | ir.Value | ForwardRef):
        return str(value)
    if isinstance(value, types.Type):
        return value.name, value.key
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, functools.cached_property):
        return value.func
    if get_origin(value):
        return get_origin(value), get_args(value)
    if hasattr(value, "__wrapped__"):  # a dispatcher, an intrinsic, or a cached function
        functions = (each for each in getattr(value, "__dict__", {}).values() if isinstance(each, FunctionType))
        return value.__wrapped__, getattr(value, "targetoptions", None), getattr(value, "locals", None), *functions
    return value.__reduce_ex__(2)  # raises for what cannot be pickled, which is safer than to skip it


@functools.cache
def _read(code: CodeType) -> tuple[str, frozenset[str], tuple[Any, ...]]:
    """Return a hash of code, its names and strings, and its globals and imports. `dis` would take far longer."""
    steps, names, constants = bytearray(code.co_code), set(code.co_names), []
    loaded: list[str | ModuleType] = []
    for i in [2 * i for i, operation in enumerate(steps[::2]) if operation in _REFERRING]:
        number = steps[i + 1] + (steps[i - 1] << 8 if steps[i - 2] == dis.EXTENDED_ARG else 0)
        if steps[i] == _GLOBAL:
            loaded.append(code.co_names[number >> 1])
        elif steps[i] != _IMPORT:
            steps[i + 1], constant = 0, code.co_consts[number]  # a docstring shifts the numbers of constants
            if isinstance(constant, CodeType):
                constant, inner_names, inner_loaded = _read(constant)
                names |= inner_names
                loaded += inner_loaded
            else:
                values = constant if isinstance(constant, tuple | frozenset) else [constant]
                names.update(each for each in values if isinstance(each, str))
            constants.append(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)
        elif _is_ours(code.co_names[number]):
            loaded.append(__import__(code.co_names[number], fromlist=code.co_names))
    variables = code.co_argcount, code.co_kwonlyargcount, code.co_varnames, code.co_freevars, code.co_names
    hashed = hashlib.sha256(repr((steps, constants, variables, code.co_exceptiontable)).encode()).hexdigest()
    return hashed, frozenset(names), tuple(dict.fromkeys(loaded))
