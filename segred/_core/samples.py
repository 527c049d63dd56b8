"""What the kernels that sample images take: crops, grids of points, and regions that are pooled in bins."""

from typing import NamedTuple

from segred._core.arrays import Array
from segred._core.records import Pointer

# What a kernel writes for each sample.
VALUES = "values"  # out: its value in each channel; for a region, the mean of each bin's
TAPS = "taps"  # ids: the pixels that it reads, or -1; out: their weights, unless it reads only the nearest
BOX_TERMS = "box terms"  # of a crop. ids: its box; out: its share of that box's gradient
SLOPES = "slopes"  # of a grid. out: the gradient of its coordinates
COUNTS = "counts"  # of a region. out: how many of each bin's samples are listed

MODES, PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")  # as PyTorch numbers them


class Crops(NamedTuple):
    """Grids of samples in a batch of images, and the arrays that the sampling kernel reads and writes for them."""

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
    pixels: Pointer = None  # aligned and native, as are the grads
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


class Images(NamedTuple):
    """A batch of images or volumes, channels first, with any strides. An image has a depth of 1."""

    batch: int
    channels: int
    depth: int
    height: int
    width: int
    pixels: Pointer = None  # aligned and native
    image_stride: int = 0  # in elements, as are the next
    channel_stride: int = 0
    depth_stride: int = 0
    row_stride: int = 0
    pixel_stride: int = 0

    @property
    def pixel_count(self) -> int:
        return self.batch * self.depth * self.height * self.width

    def holding(self, pixels: Array) -> "Images":
        """`pixels` is channels last, and has the depth's axis."""
        image, depth, row, pixel, channel = (each // pixels.dtype.itemsize for each in pixels.strides)
        return Images(*self[:5], pixels, image, channel, depth, row, pixel)


class Interpolation(NamedTuple):
    """What a grid's kernels are compiled for, apart from types."""

    mode: str
    rank: int

    @property
    def tap_count(self) -> int:
        return {"nearest": 1, "bilinear": 2, "bicubic": 4}[self.mode] ** self.rank


class Grids(NamedTuple):
    """As many points in each image, from -1 to 1 along each axis."""

    images: Images
    points: int
    padding: int  # its place in `PADDINGS`
    align_corners: int
    grid: Pointer  # contiguous (batch, points, rank), x first
    # Like the grid. With one or both, each sample stands for its derivative as the points move that way.
    first_direction: Pointer = None
    second_direction: Pointer = None
    out: Pointer = None
    ids: Pointer = None
    grads: Pointer = None  # (batch, channels, points)
    grad_image_stride: int = 0
    grad_channel_stride: int = 0
    grad_point_stride: int = 0


class Regions(NamedTuple):
    """Boxes that are cut into bins, each of which is sampled on a regular grid."""

    images: Images
    boxes: Pointer  # contiguous rows of [image, x1, y1, x2, y2]
    count: int  # type: ignore[assignment]
    bins_down: int
    bins_across: int
    scale: int  # the bits of a float64
    ratio: int  # samples along each side of a bin, or 0 for about one to a pixel
    aligned: int
    out: Pointer = None
    ids: Pointer = None
    rows: Pointer = None  # the bin of each listed sample
    ends: Pointer = None  # without a ratio, the running sum of the `COUNTS`
    listed: int = 0  # samples

    @property
    def bins(self) -> int:
        return self.count * self.bins_down * self.bins_across
