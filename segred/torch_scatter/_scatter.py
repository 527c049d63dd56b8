"""The reductions by an index in any order."""

from torch import Tensor

from segred.torch_scatter._groups import by_index
from segred.torch_scatter._reductions import by_name, extreme, mean, total


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduce the elements of `src` along `dim` into the positions that `index` names.

    Args:
        src: The values.
        index: Positions from 0. They are 1-D along `dim`, or line up with the first axes of `src` and broadcast.
        dim: The axis that the positions count along.
        out: A tensor to reduce into, in place, which is then returned.
        dim_size: Without `out`, the result's length along `dim`. By default it is the largest index + 1.
        reduce: "sum" or "add", "mul", "mean", "min" or "max".
    """
    function = by_name(reduce, sum=scatter_sum, mul=scatter_mul, mean=scatter_mean, min=scatter_min, max=scatter_max)
    return function(src, index, dim, out, dim_size)


def scatter_sum(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Sum as in `scatter`, in the dtype of `src`."""
    return total(by_index(src, index, dim, out, dim_size), out)


def scatter_mul(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Multiply as in `scatter`. An empty position holds 1."""
    return total(by_index(src, index, dim, out, dim_size), out, "prod")


def scatter_mean(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Average as in `scatter`. Integers are rounded down. `out` adds to the sum, and not to the count."""
    return mean(by_index(src, index, dim, out, dim_size), out, "floor")


def scatter_min(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return the minima and their places, as `scatter_max` does."""
    return extreme(by_index(src, index, dim, out, dim_size), out, is_max=False)


def scatter_max(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return the maxima, and the place along `dim` of the first element that has each, which gets all of its gradient.

    NaN is passed over. Where nothing exceeds `out`, or else the lowest finite value, the result is `out` or 0, and the
    place is ``src.size(dim)``.

    >>> import torch, segred.torch_scatter
    >>> segred.torch_scatter.scatter_max(torch.tensor([3.0, 1.0, 3.0]), torch.tensor([0, 2, 0]))
    (tensor([3., 0., 1.]), tensor([0, 3, 1]))
    """
    return extreme(by_index(src, index, dim, out, dim_size), out, is_max=True)


scatter_add = scatter_sum
