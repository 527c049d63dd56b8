"""Compiles kernels that are one rule over `Vec`. They skip Numba's passes, which take most of a compile's time.

That matters for those with a variant for each type, width and operation.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, get_args, get_origin

from llvmlite import binding, ir
from numba.core.compiler_lock import global_compiler_lock

from segred._codegen.binding import Function, name_variant
from segred._codegen.cache import KernelCache
from segred._codegen.vec import I8, I32, I64, Memory, Target, Vec
from segred._core.dtypes import INT64
from segred._core.records import Pointer
from segred.cpu._intrinsics import CPU, keep_subnormals, processor, restore_modes
from segred.cpu._jit import Kernel


def routine(variant: object, **records: type) -> Callable[[Function], Kernel]:
    """Compile a rule now, or load it from disk.

    It takes a `Target`, and then `Vec`s of one int64, `Memory`, and the `records` that are named, made of those. It may
    return such a `Vec`. Subnormals are kept while it runs.
    """

    def decorate(rule: Function) -> Kernel:
        name_variant(rule, (variant, records, _object_code))
        cache = KernelCache(rule, processor(), bytes, lambda context, code: code)
        with global_compiler_lock:
            engine = _engine()
            if not engine.get_function_address(name := rule.__qualname__):
                if (code := cache.load_overload(None, None)) is None:
                    cache.save_overload(None, code := _object_code(_machine(), rule, records))
                engine.add_object_file(binding.ObjectFileRef.from_data(code))
                engine.finalize_object()
            return engine.get_function_address(name)

    return decorate


def _machine() -> binding.TargetMachine:
    triple, name, features = processor()
    return binding.Target.from_triple(triple).create_target_machine(name, features, opt=3, jit=True)


@functools.cache
def _engine() -> binding.ExecutionEngine:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())


def _object_code(machine: binding.TargetMachine, rule: Function, records: dict[str, type]) -> bytes:
    module = ir.Module()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    _, *kinds = (each for name, each in (inspect.get_annotations(rule) | records).items() if name != "return")
    # As from Numba, the first two words say where to put the result and an exception.
    words = [I64.as_pointer(), I64, *(word for kind in kinds for word in _words_of(kind))]
    function = ir.Function(module, ir.FunctionType(I32, words), rule.__qualname__)
    target, arguments = CPU.target(ir.IRBuilder(function.append_basic_block())), iter(function.args[2:])
    modes = keep_subnormals.rule(target)
    result = rule(target, *(_argument(target, kind, arguments) for kind in kinds))
    restore_modes.rule(target, modes)
    target.builder.store(I64(0) if result is None else result.astype(INT64).first, function.args[0])
    target.builder.ret(I32(0))

    parsed, options = binding.parse_assembly(str(module)), binding.create_pipeline_tuning_options(speed_level=2)
    parsed.verify()
    options.slp_vectorization = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_object(parsed)


def _parts_of(kind: Any) -> list[Any]:
    if get_origin(kind) is tuple:
        return list(get_args(kind))
    return list(inspect.get_annotations(kind).values()) if hasattr(kind, "_fields") else []


def _words_of(kind: Any) -> Iterator[ir.Type]:
    for part in _parts_of(kind):
        yield from _words_of(part)
    if not _parts_of(kind):
        yield I8.as_pointer() if kind in (Pointer, Memory) else I64


def _argument(target: Target, kind: Any, words: Iterator[ir.Value]) -> Any:
    if parts := tuple(_argument(target, part, words) for part in _parts_of(kind)):
        return kind._make(parts) if hasattr(kind, "_fields") else parts
    assert kind in (Pointer, Memory, int, Vec), "a routine takes no such argument"
    return Memory(target, next(words)) if kind in (Pointer, Memory) else target.scalar(next(words), INT64)
