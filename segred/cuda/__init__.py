"""Device arrays. The CUDA stack is imported only when one of these functions, or a device array, needs it."""

from typing import Any

__all__ = ["is_available", "to_device"]


def is_available() -> bool:
    """Tell whether operations can run on a CUDA device. If not, `to_device` raises an error that says why.

    >>> put = segred.cuda.to_device if segred.cuda.is_available() else np.asarray
    >>> segred.to_numpy(segred.segment_sum(put([1.0, 2.0]), [0, 0]))
    array([3.])
    """
    try:
        from segred.cuda._device import device_holding

        device_holding({})
    except (ImportError, RuntimeError):
        return False
    return True


def to_device(array: Any) -> Any:
    """Copy an array or a list to the current CUDA device, and return a Numba device array.

    An array that is on a device already is returned as it is.
    """
    from segred._dtypes import native
    from segred._operands.arrays import as_array, natively
    from segred._operands.devices import on_host
    from segred.cuda._arrays import exported
    from segred.cuda._backend import CudaBackend

    values = natively(as_array(array, "array"), "array")
    if not on_host(values):
        return array
    with CudaBackend({}) as backend:
        uploaded = backend.copy(values, native(values.dtype))
        backend.wait()
        return exported(uploaded)
