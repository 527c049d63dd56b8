"""What the crop kernels read and write."""

from typing import NamedTuple

from segred._engine.records import Pointer

# What `Backend.sample` writes for each sample of each crop.
CROPS = "crops"  # out: its value in each channel
TAPS = "taps"  # ids: the pixels that it reads, or -1; out: their weights, if it is bilinear
BOX_TERMS = "box terms"  # ids: its box; out: its share of that box's gradient


class Crops(NamedTuple):
    """Grids of samples in a batch of images, and the arrays that `Backend.sample` reads and writes for them."""

    boxes: Pointer  # contiguous (count, 4) float32
    box_indices: Pointer
    count: int  # type: ignore[assignment]
    crop_height: int
    crop_width: int
    batch: int
    height: int
    width: int
    depth: int
    out: Pointer = None  # float32
    ids: Pointer = None
    fill: int = 0  # the bits of a sample outside the image
    pixels: Pointer = None  # from `Backend.readable`, as are the grads
    image_stride: int = 0  # in elements, as are the next
    row_stride: int = 0
    pixel_stride: int = 0
    channel_stride: int = 1
    grads: Pointer = None  # (samples, depth)
    grad_stride: int = 0
    # Contiguous (count, 4) float32. With one or both, each sample stands for its derivative as the boxes move that way.
    first_direction: Pointer = None
    second_direction: Pointer = None

    @property
    def samples(self) -> int:
        return self.count * self.crop_height * self.crop_width
