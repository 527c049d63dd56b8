"""Compiles CUDA kernels, which take pointers and int64s, and need no device until they are launched."""

from collections.abc import Callable
from typing import Any

from segred._codegen.binding import Function, name_variant, parameter_types
from segred._codegen.cache import KernelCache
from segred._dtypes import DType
from segred.cuda._device import Device
from segred.cuda._numba import CompiledKernel, cuda, numba_cuda


def _rebuilt(context: Any, payload: dict[str, Any]) -> Any:
    return CompiledKernel._rebuild(**payload)


class Kernel:
    def __init__(self, function: Function, threads: int, parameters: tuple[Any, ...]) -> None:
        self.function, self.threads, self.parameters = function, threads, parameters
        self._loaded: dict[Device, Any] = {}

    def handle(self, device: Device) -> Any:
        """Return the kernel's handle on `device`, which is the current one."""
        if device not in self._loaded:
            dispatcher = cuda.jit(launch_bounds=self.threads, lto=False)(self.function)
            # A simulator's kernels carry what hardware's do not, and it has a name of its own.
            target = device.toolchain, device.name, numba_cuda.__version__
            dispatcher._cache = KernelCache(self.function, target, CompiledKernel._reduce_states, _rebuilt)
            library = dispatcher.compile(self.parameters).library
            self._loaded.setdefault(device, (library, library.get_cufunc().handle))
        return self._loaded[device][1]


def kernel(threads: int, variant: object = None, **pointees: DType | None) -> Callable[[Function], Kernel]:
    """Declare a kernel that runs in blocks of `threads`."""

    def decorate(function: Function) -> Kernel:
        name_variant(function, (variant, pointees))
        return Kernel(function, threads, parameter_types(function, pointees))

    return decorate
