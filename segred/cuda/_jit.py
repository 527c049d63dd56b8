"""Compiles CUDA kernels, which take pointers and int64s, and need no device until they are launched."""

import functools
from collections.abc import Callable
from typing import Any

from numba import types

from segred._codegen.binding import Function, name_variant, parameter_types
from segred._codegen.cache import KernelCache
from segred._core.dtypes import DType
from segred._core.records import Pointer
from segred.cuda._driver import Gpu
from segred.cuda._intrinsics import GPU
from segred.cuda._numba import CompiledKernel, cuda, models, numba_cuda, quick_compiling


def _rebuilt(context: Any, payload: dict[str, Any]) -> Any:
    return CompiledKernel._rebuild(**payload)


class Kernel:
    def __init__(self, function: Function, threads: int, parameters: tuple[Any, ...], blocks_per_sm: int = 0) -> None:
        self.function, self.threads, self.parameters = function, threads, parameters
        self.blocks_per_sm = blocks_per_sm
        self._loaded: dict[Gpu, Any] = {}

    def handle(self, gpu: Gpu) -> Any:
        if gpu not in self._loaded:
            bounds = (self.threads, self.blocks_per_sm) if self.blocks_per_sm else self.threads
            dispatcher = cuda.jit(self.function, launch_bounds=bounds, lto=False)  # the decorator form drops `lto`
            # A simulator's kernels carry what hardware's do not, and it has a name of its own.
            target = gpu.toolchain, gpu.name, numba_cuda.__version__
            dispatcher._cache = KernelCache(self.function, target, CompiledKernel._reduce_states, _rebuilt)
            with gpu.current(), quick_compiling():
                library = dispatcher.compile(self.parameters).library
                self._loaded.setdefault(gpu, (library, library.get_cufunc().handle))
        return self._loaded[gpu][1]


def kernel(
    threads: int, variant: object = None, blocks_per_sm: int = 0, **pointees: DType | None
) -> Callable[[Function], Kernel]:
    """Declare a kernel for blocks of `threads`. Without `blocks_per_sm`, ptxas may spill to fit more of them."""

    def decorate(function: Function) -> Kernel:
        compiling = kernel.__code__, Kernel.handle.__code__, parameter_types  # bare code brings none of its globals
        name_variant(
            function, (variant, pointees, threads, blocks_per_sm, compiling), models.cuda_data_manager._handlers
        )
        return Kernel(function, threads, parameter_types(function, pointees), blocks_per_sm)

    return decorate


@functools.cache
def gated(inner: Kernel) -> Kernel:
    """Return a kernel that takes a flag's address and another's arguments, and runs that one if the flag is set."""
    body = GPU.function(inner.function)

    def if_set(gate: Pointer, arguments: tuple[Any, ...]) -> None:
        if gate[0]:
            body(*arguments)

    name_variant(if_set, inner.function.__qualname__)
    return Kernel(
        if_set, inner.threads, (types.CPointer(types.int64), types.Tuple(inner.parameters)), inner.blocks_per_sm
    )
