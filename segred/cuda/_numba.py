"""The one place that imports the CUDA stack."""

import contextlib
import functools
import gc
import importlib
import importlib.util
from collections.abc import Iterator

import numpy as np
from numba import config

INSTALL = "install segred with the extra that matches your driver, segred[cu12] or segred[cu13]"

# Without numba-cuda, `numba.cuda` is an older target that Numba ships.
if not importlib.util.find_spec("numba_cuda"):
    raise ImportError(f"segred needs numba-cuda to use a GPU: {INSTALL}")
if config.ENABLE_CUDASIM:
    raise ImportError("segred's kernels cannot run in Numba's simulator; unset NUMBA_ENABLE_CUDASIM")

# numba-cuda 0.30 registers an overload of np.row_stack, which NumPy 2.5 has removed.
if not hasattr(np, "row_stack"):
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        importlib.import_module("numba.cuda.np.arrayobj")
    finally:
        del vars(np)["row_stack"]

import numba_cuda
from cuda.bindings import driver, nvjitlink
from numba import cuda
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.cudadrv import dummyarray, nvrtc, nvvm
from numba.cuda.cudadrv.devicearray import DeviceNDArray
from numba.cuda.cudadrv.driver import MemoryPointer
from numba.cuda.cudadrv.driver import Stream as NumbaStream
from numba.cuda.descriptor import cuda_target
from numba.cuda.dispatcher import _Kernel as CompiledKernel
from numba.cuda.extending import intrinsic, models, register_model

__all__ = [
    "CompiledKernel",
    "DeviceNDArray",
    "MemoryPointer",
    "NumbaStream",
    "cuda",
    "driver",
    "dummyarray",
    "intrinsic",
    "models",
    "numba_cuda",
    "nvjitlink",
    "nvrtc",
    "nvvm",
    "quick_compiling",
    "register_model",
]


@contextlib.contextmanager
def quick_compiling() -> Iterator[None]:
    """Save a quarter of the time: Numba types each operator anew in every round, and its garbage is cheaper in bulk."""
    with global_compiler_lock:
        typing, was_collecting = cuda_target.typing_context, gc.isenabled()
        resolve = typing.resolve_function_type
        recall = functools.cache(lambda function, arguments: resolve(function, arguments, {}))
        typing.resolve_function_type = lambda function, arguments, keywords: (
            resolve(function, arguments, keywords) if keywords else recall(function, tuple(arguments))
        )
        gc.disable()
        try:
            yield
        finally:
            del typing.resolve_function_type
            gc.collect(0)  # its tracebacks reach the caller's frames, and so the caller's arrays
            if was_collecting:
                gc.enable()
