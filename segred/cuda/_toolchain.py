"""Checks that the installed compiler and linker can build kernels for a GPU, before a call finds that they cannot."""

import functools
import re

from segred.cuda._numba import INSTALL, nvjitlink, nvrtc, nvvm

_OLDEST = (7, 0)  # for match_any_sync, and for teams that take their own way within a warp
_EMPTY_MODULE = """
target triple = "nvptx64-nvidia-cuda"
target datalayout = "{layout}"
!nvvmir.version = !{{!0}}
!0 = !{{i32 {version[0]}, i32 {version[1]}}}
"""


@functools.cache
def _releases() -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, int]]:
    """Return the CUDA releases of NVVM and nvJitLink, and the oldest compute capability that they serve."""
    compiler = nvvm.NVVM()
    # NVVM names its release only in what it compiles.
    ptx = nvvm.compile_ir(_EMPTY_MODULE.format(layout=compiler.data_layout, version=compiler.get_ir_version()))
    (release,) = re.findall(rb"release (\d+)\.(\d+)", ptx)
    return tuple(map(int, release)), tuple(nvjitlink.version()), max(_OLDEST, nvrtc.get_lowest_supported_cc())


def require_toolchain(number: int, capability: tuple[int, int]) -> str:
    """Return all that a compiled kernel depends on outside segred and Numba."""
    try:
        compiler, linker, oldest = _releases()
    except Exception as error:  # each missing library has an error of its own
        raise RuntimeError(f"segred cannot use CUDA: {error}\nSet CUDA_HOME to a toolkit, or {INSTALL}") from error
    if linker < compiler:
        package = "nvidia-nvvm" if linker >= (13,) else "nvidia-cuda-nvcc-cu12"
        raise RuntimeError(
            f"segred cannot use CUDA: nvJitLink {_dotted(linker)} cannot link the code of NVVM {_dotted(compiler)}, "
            f"which is newer. Run: pip install '{package}=={_dotted(linker)}.*'"
        )
    if capability < oldest:
        cure = "; segred[cu12] serves it" if capability >= _OLDEST else ""
        raise RuntimeError(
            f"segred cannot use GPU {number}: its compute capability is {_dotted(capability)}, and with "
            f"CUDA {compiler[0]} that must be at least {_dotted(oldest)}{cure}"
        )
    return f"sm {capability}, NVVM {compiler}, nvJitLink {linker}"


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
