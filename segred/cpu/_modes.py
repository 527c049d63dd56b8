"""Keeps subnormals in NumPy's conversions too, on a thread where another library flushes them."""

import contextlib
import functools
from collections.abc import Iterator

from segred._codegen.binding import Function
from segred.cpu._intrinsics import keep_subnormals, restore_modes
from segred.cpu._jit import kernel


@contextlib.contextmanager
def subnormals_kept() -> Iterator[None]:
    modes = _switch_kernel()(True, 0)
    try:
        yield
    finally:
        _switch_kernel()(False, modes)


@functools.cache
def _switch_kernel() -> Function:
    @kernel()
    def switch_modes(keeps: int, modes: int) -> int:
        if keeps:
            return keep_subnormals()
        restore_modes(modes)
        return 0

    return switch_modes
