"""Which overlaps of memory PyTorch refuses in an update, and whether a tensor's own elements overlap."""

from segred._core.arrays import Array
from segred._core.tracing import maximum, minimum
from segred.torch._aten.routes import require


def require_writable(out: Array, *operands: Array) -> None:
    """Decline what PyTorch refuses. Other overlaps with operands do no harm, since all is read before any write."""
    require(out.given_strides is None or all(stride for _, stride in _long_axes(out)))
    for each in operands:
        first, second = out.storage.address, each.storage.address
        if maximum(first, second) < minimum(first + out.nbytes, second + each.nbytes):
            require(not (_is_dense(out) and _is_dense(each)) and not is_same_view(out, each))


def is_same_view(a: Array, b: Array) -> bool:
    return a.storage.address == b.storage.address and a.shape == b.shape and a.strides == b.strides


def may_overlap_itself(array: Array) -> bool:
    """Tell whether two positions may be one element, as in the windows of `unfold`."""
    extent = array.dtype.itemsize
    for length, stride in () if array.given_strides is None else _long_axes(array):
        if stride < extent:
            return True
        extent += (length - 1) * stride
    return False


def _is_dense(array: Array) -> bool:
    extent = array.dtype.itemsize + sum((length - 1) * stride for length, stride in _long_axes(array))
    return extent == array.nbytes and not may_overlap_itself(array)


def _long_axes(array: Array) -> list[tuple[int, int]]:
    """Return the length and stride of each axis that has several elements, the least stride first."""
    return sorted(
        (axis for axis in zip(array.shape, array.strides, strict=True) if axis[0] > 1), key=lambda axis: axis[1]
    )
