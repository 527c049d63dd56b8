"""Trains an ordinary segmentation network twice under `segred.torch.enable`, and prints a hash of its weights.

It has pyramid pooling, bilinear upsampling, reflection padding and a loss for each pixel. Without the switch, PyTorch's
deterministic mode refuses some of their gradients on a GPU.
"""

import argparse
import hashlib
import os

import torch
from torch import nn
from torch.nn import functional

import segred.torch

CLASSES, WIDTH, PYRAMID = 3, 8, (1, 2, 3)


def make_pictures(count: int, side: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return noisy pictures of smooth regions, and the class of each pixel."""
    strengths = functional.interpolate(torch.randn(count, CLASSES, 4, 4), side, mode="bicubic")
    return strengths + torch.randn_like(strengths), strengths.argmax(1)


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, padding_mode="reflect")


def resized(features: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return functional.interpolate(features, like.shape[2:], mode="bilinear")


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(convolution(CLASSES, WIDTH, 2), nn.ReLU(), convolution(WIDTH, WIDTH), nn.ReLU())
        self.pools = nn.ModuleList(
            nn.Sequential(nn.AdaptiveAvgPool2d(each), nn.Conv2d(WIDTH, 2, 1)) for each in PYRAMID
        )
        self.head = convolution(WIDTH + 2 * len(PYRAMID), CLASSES)

    def forward(self, pictures: torch.Tensor) -> torch.Tensor:
        features = self.encoder(pictures)
        context = [resized(pool(features), features) for pool in self.pools]
        return resized(self.head(torch.cat([features, *context], 1)), pictures)


def train(device: str, side: int, steps: int) -> str:
    torch.manual_seed(0)
    (pictures, labels), network = (each.to(device) for each in make_pictures(8, side)), Network().to(device)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        scores = network(pictures)
        functional.cross_entropy(scores, labels).backward()
        optimizer.step()
    weights = b"".join(segred.to_numpy(each).tobytes() for each in network.parameters())
    accuracy = (scores.argmax(1) == labels).float().mean()
    return f"accuracy {accuracy:.3f}, hash {hashlib.sha256(weights).hexdigest()[:16]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=64)
    parser.add_argument("--steps", type=int, default=40)
    sizes = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() and segred.cuda.is_available() else "cpu"
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)  # for the convolutions, which stay PyTorch's
    segred.torch.enable(device)
    for _ in range(2):
        print(f"{device}: {train(device, sizes.side, sizes.steps)}")


if __name__ == "__main__":
    main()
