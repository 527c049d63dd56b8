"""Device arrays. The CUDA stack is imported only when one of these functions, or a device array, needs it."""

import sys
from typing import Any

__all__ = ["is_available", "synchronize", "to_device"]


def is_available() -> bool:
    """Tell whether operations can run on a CUDA device. If not, `to_device` raises an error that says why.

    >>> put = segred.cuda.to_device if segred.cuda.is_available() else np.asarray
    >>> segred.to_numpy(segred.segment_sum(put([1.0, 2.0]), [0, 0]))
    array([3.])
    """
    try:
        from segred.cuda._driver import current_gpu, open_gpu

        open_gpu(current_gpu())
    except (ImportError, RuntimeError):
        return False
    return True


def to_device(array: Any) -> Any:
    """Copy an array or a list to the current CUDA device, and return a Numba device array.

    An array that is on a device already is returned as it is.
    """
    from segred._interop.numba import to_device

    return to_device(array)


def synchronize() -> None:
    """Wait for each GPU that segred has used, and raise the error of any check that ``validate="deferred"`` put off.

    >>> segred.cuda.synchronize()
    """
    if "segred.cuda._driver" in sys.modules:
        from segred.cuda import _deferred

        _deferred.synchronize()
