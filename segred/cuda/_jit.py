"""Compiles CUDA kernels, which take pointers and int64s, and need no device until they are launched."""

import contextlib
from collections.abc import Callable
from typing import Any

from segred._codegen.binding import Function, VariantCache, name_variant, parameter_types
from segred._dtypes import DType
from segred.cuda._numba import CUDACache, cuda


class _Cache(VariantCache, CUDACache):
    pass


class Kernel:
    def __init__(self, function: Function, threads: int, parameters: tuple[Any, ...]) -> None:
        self.function, self.threads, self.parameters = function, threads, parameters
        self._loaded: dict[object, Any] = {}

    def handle(self, device: object) -> Any:
        """Return the kernel's handle on `device`, which is the current one."""
        if device not in self._loaded:
            dispatcher = cuda.jit(launch_bounds=self.threads, lto=False)(self.function)
            with contextlib.suppress(RuntimeError):  # there is no folder to write to
                dispatcher._cache = _Cache(self.function)
            library = dispatcher.compile(self.parameters).library
            self._loaded.setdefault(device, (library, library.get_cufunc().handle))
        return self._loaded[device][1]


def kernel(threads: int, variant: object = None, **pointees: DType | None) -> Callable[[Function], Kernel]:
    """Declare a kernel that runs in blocks of `threads`."""

    def decorate(function: Function) -> Kernel:
        name_variant(function, (variant, pointees))
        return Kernel(function, threads, parameter_types(function, pointees))

    return decorate
