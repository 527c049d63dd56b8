"""The helper that code written for torch_scatter imports from this module."""

from torch import Tensor

from segred.torch_scatter._groups import lined_up


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """Expand an index to the shape of `other`. A 1-D one runs along `dim`, and any other along the first axes."""
    return lined_up(src, dim % other.ndim, other.ndim).expand_as(other)
