"""Compiles CUDA kernels, which take pointers and int64s, and need no device until they are launched."""

from collections.abc import Callable
from typing import Any

from segred._codegen.binding import Function, name_variant, parameter_types
from segred._codegen.cache import KernelCache
from segred._core.dtypes import DType
from segred.cuda._driver import Gpu
from segred.cuda._numba import CompiledKernel, cuda, models, numba_cuda


def _rebuilt(context: Any, payload: dict[str, Any]) -> Any:
    return CompiledKernel._rebuild(**payload)


class Kernel:
    def __init__(self, function: Function, threads: int, parameters: tuple[Any, ...]) -> None:
        self.function, self.threads, self.parameters = function, threads, parameters
        self._loaded: dict[Gpu, Any] = {}

    def handle(self, gpu: Gpu) -> Any:
        if gpu not in self._loaded:
            dispatcher = cuda.jit(launch_bounds=self.threads, lto=False)(self.function)
            # A simulator's kernels carry what hardware's do not, and it has a name of its own.
            target = gpu.toolchain, gpu.name, numba_cuda.__version__
            dispatcher._cache = KernelCache(self.function, target, CompiledKernel._reduce_states, _rebuilt)
            with gpu.current():
                library = dispatcher.compile(self.parameters).library
                self._loaded.setdefault(gpu, (library, library.get_cufunc().handle))
        return self._loaded[gpu][1]


def kernel(threads: int, variant: object = None, **pointees: DType | None) -> Callable[[Function], Kernel]:
    """Declare a kernel that runs in blocks of `threads`."""

    def decorate(function: Function) -> Kernel:
        compiling = kernel.__code__, Kernel.handle.__code__, parameter_types  # bare code brings none of its globals
        name_variant(function, (variant, pointees, threads, compiling), models.cuda_data_manager._handlers)
        return Kernel(function, threads, parameter_types(function, pointees))

    return decorate
