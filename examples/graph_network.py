"""Trains a graph attention network in PyTorch, twice at each of two thread counts, and prints a hash of the weights.

Each node belongs to one of a few communities. Its own features hardly show which, but most of its edges stay inside.
Every sum over edges or nodes is segred's, so that no sum depends on how threads share the work.
"""

import hashlib
import os

import torch

import segred

NODES, EDGES, CLASSES, WIDTH, HEADS, STEPS = 4000, 120_000, 4, 16, 4, 40


def make_graph() -> tuple[torch.Tensor, torch.Tensor, segred.Segments, segred.Segments]:
    labels, sources = torch.arange(NODES) % CLASSES, torch.randint(NODES, (EDGES,))
    strays = torch.randint(CLASSES, (EDGES,)) * (torch.rand(EDGES) < 0.3)
    targets = (sources + CLASSES * torch.randint(NODES, (EDGES,)) + strays) % NODES
    features = torch.randn(NODES, WIDTH) + torch.randn(CLASSES, WIDTH)[labels] / 4
    return features, labels, segred.Segments(sources, NODES), segred.Segments(targets, NODES)


class Linear(torch.nn.Module):
    """A dense layer whose weight gradient, a sum over nodes, does not depend on the BLAS library's threads."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)
        self.columns, self.starts = torch.arange(inputs).repeat(NODES), torch.arange(NODES + 1) * inputs

    def forward(self, nodes: torch.Tensor) -> torch.Tensor:
        rows = segred.CSR((nodes.reshape(-1), self.columns, self.starts), shape=nodes.shape)
        return segred.sparse_dense_matmul(rows, self.weight)


class Attention(torch.nn.Module):
    """Each head averages its share of the neighbours' columns, by scores that both ends of an edge add to."""

    def __init__(self) -> None:
        super().__init__()
        self.values, self.as_source, self.as_target = Linear(WIDTH, WIDTH), Linear(WIDTH, HEADS), Linear(WIDTH, HEADS)

    def forward(self, nodes: torch.Tensor, sources: segred.Segments, targets: segred.Segments) -> torch.Tensor:
        scores = segred.gather(self.as_source(nodes), sources) + segred.gather(self.as_target(nodes), targets)
        shares = segred.unsorted_segment_softmax(torch.nn.functional.leaky_relu(scores, 0.25), targets)  # (E, H)
        messages = segred.gather(self.values(nodes).view(NODES, HEADS, -1), sources)  # (E, H, D)
        return segred.unsorted_segment_sum(messages, targets, weights=shares).view(NODES, WIDTH)


class Network(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention, self.classes = Attention(), Linear(WIDTH, CLASSES)

    def forward(self, nodes: torch.Tensor, sources: segred.Segments, targets: segred.Segments) -> torch.Tensor:
        hidden = self.attention(nodes, sources, targets).relu()
        return segred.unsorted_segment_mean(segred.gather(self.classes(hidden), sources), targets)


def train(threads: int) -> str:
    torch.set_num_threads(threads)
    os.environ["SEGRED_NUM_THREADS"] = str(threads)
    torch.manual_seed(0)
    (features, labels, sources, targets), network = make_graph(), Network()
    optimizer = torch.optim.Adam(network.parameters(), lr=0.03)
    for _ in range(STEPS):
        optimizer.zero_grad()
        scores = network(features, sources, targets)
        torch.nn.functional.cross_entropy(scores, labels).backward()
        optimizer.step()
    weights = b"".join(each.detach().numpy().tobytes() for each in network.parameters())
    accuracy = (scores.argmax(1) == labels).float().mean()
    return f"accuracy {accuracy:.3f}, hash {hashlib.sha256(weights).hexdigest()[:16]}"


def main() -> None:
    with segred.deterministic_mode(True):
        for threads in (1, 1, 4, 4):
            print(f"{threads} thread{'s' * (threads > 1)}: {train(threads)}")


if __name__ == "__main__":
    main()
