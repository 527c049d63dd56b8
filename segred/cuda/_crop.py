"""Visits the samples of crops, each with a team of threads that share its channels."""

import functools
import math

from segred._codegen.crop_steps import CropVariant, crop_toolkit, crop_variant
from segred._codegen.row_dot import Sharing, team_sharing
from segred._dtypes import INT64
from segred._engine.crops import BOX_TERMS, CROPS, Crops
from segred._engine.records import Pointer
from segred.cuda._arrays import DeviceArray, aligned_lanes
from segred.cuda._intrinsics import GPU, WARP, quotient
from segred.cuda._jit import Kernel, kernel
from segred.cuda._numba import cuda
from segred.cuda._queue import Queue
from segred.cuda._survey import FAULT

_THREADS = 128


def sample(queue: Queue, job: str, crops: Crops, nearest: bool, report: DeviceArray) -> None:
    arrays = (each for each in (crops.pixels, crops.grads, crops.out) if each is not None)
    strides = crops.image_stride, crops.row_stride, crops.pixel_stride, crops.grad_stride
    lanes, sharing = math.gcd(aligned_lanes(*arrays), crops.depth, *strides), Sharing(1)
    if job == CROPS:
        # Every member works out the sample's place, so none should have only that to do.
        sharing = Sharing(lanes, min(WARP, 1 << ((crops.depth // lanes).bit_length() - 1)))
    elif job == BOX_TERMS:
        sharing = team_sharing(crops.depth, lanes)
    compiled = sample_kernel(crop_variant(job, crops, nearest, sharing))
    queue.cover(compiled, crops.samples * sharing.team, crops, report)


@functools.cache
def sample_kernel(variant: CropVariant) -> Kernel:
    steps, team = crop_toolkit(GPU, variant), variant.sharing.team

    @kernel(_THREADS, variant, report=INT64)
    def visit_samples(crops: Crops, report: Pointer) -> None:
        number = quotient(cuda.grid(1), team)
        rows = quotient(number, crops.crop_width)
        box = quotient(rows, crops.crop_height)
        if box < crops.count:
            image, spacing = steps.image_of(crops, box), steps.spacing_of(crops, box)
            if image < 0:
                report[FAULT] = 1
            row, column = rows - box * crops.crop_height, number - rows * crops.crop_width
            steps.visit(crops, box, image, spacing, row, column, cuda.threadIdx.x & (team - 1))

    return visit_samples
