"""The two changes made to numba-cuda: its cubins carry their PTX, and its errors carry vgpu's reasons."""

from __future__ import annotations

import copy
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from . import image, streams
from .errors import DriverError, Status


class _LastFailure(threading.local):
    error: BaseException | None = None


last_failure = _LastFailure()
_installed = False


def install() -> None:
    """Takes effect once numba-cuda is imported, which is before it can link a kernel."""
    global _installed
    dispatcher: Any = sys.modules.get("numba.cuda.dispatcher")
    if _installed or not hasattr(dispatcher, "CUDADispatcher"):
        return
    _installed = True
    numba_driver = sys.modules["numba.cuda.cudadrv.driver"]
    _keep_ptx(numba_driver._Linker)
    dispatcher.launch = _explained(_reporting_faults(dispatcher.launch))
    for owner, name in (
        (numba_driver.Driver, "_check_cuda_python_error"),
        (numba_driver.Context, "create_module_image"),
        (numba_driver.CudaPythonModule, "get_function"),
    ):
        setattr(owner, name, _explained(getattr(owner, name)))


def _keep_ptx(linker_class: Any) -> None:
    plain_options, plain_complete = linker_class._get_linker_options, linker_class.complete

    def options(self: Any, ptx: bool) -> Any:
        return dataclasses.replace(plain_options(self, ptx), ptxas_options=["-v"])

    def complete(self: Any) -> Any:
        cubin = plain_complete(self)
        units = [_text(code.code) for code in self._object_codes if code.code_type == "ptx"]
        if self._has_ltoir:  # what runs is the PTX after link-time optimisation, not inspect_asm()
            optimiser = copy.copy(self)
            optimiser._object_codes = [code for code in self._object_codes if code.code_type == "ltoir"]
            units.append(_text(optimiser.get_linked_ptx()))
        return cubin.from_cubin(image.attach(cubin.code, image.Image(units, self.info_log)), name=cubin.name)

    linker_class._get_linker_options, linker_class.complete = options, complete


def _text(code: bytes | bytearray | str) -> str:
    return code if isinstance(code, str) else code.decode()


def _reporting_faults(launch: Callable[..., None]) -> Callable[..., None]:
    def launch_and_check(*args: Any) -> None:
        launch(*args)
        streams.report_fault()

    return launch_and_check


def _explained(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the reason to an error that hardware gives too, and raises vgpu's own errors as they are."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            cause = last_failure.error
            if cause is None or f"CUDA_ERROR_{getattr(cause, 'status', Status.UNKNOWN).name}" not in str(error):
                raise
            last_failure.error = None
            if not isinstance(cause, DriverError):
                raise cause from None
            error.__notes__ = [f"vgpu: {cause}"]
            raise

    return call
