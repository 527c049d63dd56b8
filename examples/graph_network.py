"""Trains a graph attention network in PyTorch several times, and prints a hash of the weights after each.

Each node belongs to one of a few communities. Its own features hardly show which, but most of its edges stay inside.
Every sum over edges or nodes is segred's, so that no sum depends on how threads share the work. It runs twice on a GPU
if there is one, and else twice at each of two thread counts.
"""

import argparse
import hashlib
import os

import torch

import segred

DEGREE, CLASSES, WIDTH, HEADS = 30, 4, 16, 4


def make_graph(nodes: int) -> tuple[torch.Tensor, ...]:
    edges = nodes * DEGREE
    labels, sources = torch.arange(nodes) % CLASSES, torch.randint(nodes, (edges,))
    strays = torch.randint(CLASSES, (edges,)) * (torch.rand(edges) < 0.3)
    targets = (sources + CLASSES * torch.randint(nodes, (edges,)) + strays) % nodes
    features = torch.randn(nodes, WIDTH) + torch.randn(CLASSES, WIDTH)[labels] / 4
    return features, labels, sources, targets


class Linear(torch.nn.Module):
    """A dense layer whose weight gradient, a sum over nodes, does not depend on the BLAS library's threads."""

    def __init__(self, nodes: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)
        columns, starts = torch.arange(inputs).repeat(nodes), torch.arange(nodes + 1) * inputs
        self.rows = segred.CSR((torch.zeros(nodes * inputs), columns, starts), shape=(nodes, inputs))

    def forward(self, nodes: torch.Tensor) -> torch.Tensor:
        return segred.sparse_dense_matmul(self.rows.with_values(nodes.reshape(-1)), self.weight)


class Attention(torch.nn.Module):
    """Each head averages its share of the neighbours' columns, by scores that both ends of an edge add to."""

    def __init__(self, nodes: int) -> None:
        super().__init__()
        self.values, self.as_source, self.as_target = (Linear(nodes, WIDTH, each) for each in (WIDTH, HEADS, HEADS))

    def forward(self, nodes: torch.Tensor, sources: segred.Segments, targets: segred.Segments) -> torch.Tensor:
        scores = segred.gather(self.as_source(nodes), sources) + segred.gather(self.as_target(nodes), targets)
        shares = segred.unsorted_segment_softmax(torch.nn.functional.leaky_relu(scores, 0.25), targets)  # (E, H)
        messages = segred.gather(self.values(nodes).view(len(nodes), HEADS, -1), sources)  # (E, H, D)
        return segred.unsorted_segment_sum(messages, targets, weights=shares).view_as(nodes)


class Network(torch.nn.Module):
    def __init__(self, nodes: int) -> None:
        super().__init__()
        self.attention, self.classes = Attention(nodes), Linear(nodes, WIDTH, CLASSES)

    def forward(self, nodes: torch.Tensor, sources: segred.Segments, targets: segred.Segments) -> torch.Tensor:
        hidden = self.attention(nodes, sources, targets).relu()
        return segred.unsorted_segment_mean(segred.gather(self.classes(hidden), sources), targets)


def train(device: str, threads: int, nodes: int, steps: int) -> str:
    torch.set_num_threads(threads)
    os.environ["SEGRED_NUM_THREADS"] = str(threads)
    torch.manual_seed(0)
    (features, labels, *ends), network = (each.to(device) for each in make_graph(nodes)), Network(nodes).to(device)
    sources, targets = (segred.Segments(each, nodes) for each in ends)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.03)
    for _ in range(steps):
        optimizer.zero_grad()
        scores = network(features, sources, targets)
        torch.nn.functional.cross_entropy(scores, labels).backward()
        optimizer.step()
    weights = b"".join(segred.to_numpy(each).tobytes() for each in network.parameters())
    accuracy = (scores.argmax(1) == labels).float().mean()
    return f"accuracy {accuracy:.3f}, hash {hashlib.sha256(weights).hexdigest()[:16]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=4000)
    parser.add_argument("--steps", type=int, default=40)
    sizes = parser.parse_args()
    if torch.cuda.is_available() and segred.cuda.is_available():
        runs = [(torch.cuda.get_device_name(), "cuda", 1)] * 2
    else:
        runs = [(f"CPU, {threads} thread{'s' * (threads > 1)}", "cpu", threads) for threads in (1, 1, 4, 4)]
    for title, device, threads in runs:
        print(f"{title}: {train(device, threads, sizes.nodes, sizes.steps)}")


if __name__ == "__main__":
    main()
