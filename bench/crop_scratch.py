"""Peak memory of the image gradient beyond its result, against 100 bytes a crop cell and twice the result's size."""

import functools
from collections.abc import Iterator

import segred
from bench.cases import CROPS, CropCase
from bench.scratch import scratch_of

CROWDED = CropCase((1, 2, 2, 1024), 1000, (7, 7))


def measure() -> Iterator[dict[str, str]]:
    for case, channels_first in [*((case, False) for case in (*CROPS, CROWDED)), (CROPS[0], True)]:
        image, boxes, indices, grads = case.build()
        grads = grads.transpose(0, 3, 1, 2).copy().transpose(0, 2, 3, 1) if channels_first else grads
        out, scratch = scratch_of(
            functools.partial(segred.crop_and_resize_grad_image, grads, boxes, indices, image.shape)
        )
        yield {
            "Case": f"{case}{', channels first' * channels_first}",
            "Scratch": f"{scratch / 1e6:.2f} MB",
            "Scratch / allowance": f"{scratch / (100 * grads[..., 0].size + 2 * out.nbytes):.2f}",
        }
