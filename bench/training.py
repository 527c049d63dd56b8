"""Median time of a forward and backward pass of a gather and an unsorted sum, on float32 tensors with int64 ids."""

from collections.abc import Callable, Iterator

import torch

import segred
from bench.cases import HEADLINE, Case
from bench.race import Contestants, race


def contestants(case: Case) -> Contestants:
    targets = torch.from_numpy(case.build()[1]).long()
    torch.manual_seed(0)
    sources, (nodes, cotangent) = targets[torch.randperm(case.rows)], torch.randn(2, case.segments, case.width)
    nodes.requires_grad_()

    def step(forward: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        return lambda: torch.autograd.grad(forward(), nodes, cotangent)[0]

    def ours() -> torch.Tensor:
        with segred.deterministic_mode(True):
            return segred.unsorted_segment_sum(segred.gather(nodes, sources), targets, case.segments)

    def theirs() -> torch.Tensor:
        return torch.zeros_like(nodes).index_add_(0, targets, nodes.index_select(0, sources))

    return {"segred": step(ours), "PyTorch": step(theirs)}


def measure() -> Iterator[dict[str, str]]:
    for case in HEADLINE[:2]:
        # PyTorch adds a long segment left to right, and loses digits.
        yield race(case, contestants(case), outliers=1e-4)
