"""Visits the samples of crops, whole rows of them to a thread."""

import functools

from segred._codegen.binding import Function
from segred._codegen.crop_steps import CropVariant, crop_toolkit, crop_variant
from segred._codegen.row_dot import Sharing, lone_sharing
from segred._engine.crops import BOX_TERMS, CROPS, TAPS, Crops
from segred.cpu import _threads
from segred.cpu._intrinsics import CPU, keep_subnormals, lanes_within, restore_modes, share
from segred.cpu._jit import kernel

_MOST_LANES = 16
_WORK_PER_SAMPLE, _WORK_PER_CHANNEL = 64, 16


def sample(job: str, crops: Crops, nearest: bool) -> bool:
    """Tell whether any box was bad."""
    sharing = Sharing(1)
    if job == CROPS:
        sharing = Sharing(lanes_within(min(crops.depth, _MOST_LANES)))
    elif job == BOX_TERMS:
        sharing = lone_sharing(crops.depth)
    work = crops.samples * (_WORK_PER_SAMPLE + (job != TAPS) * crops.depth * _WORK_PER_CHANNEL)
    return _threads.spread(_sample_kernel(crop_variant(job, crops, nearest, sharing)), work, crops)


@functools.cache
def _sample_kernel(variant: CropVariant) -> Function:
    steps = crop_toolkit(CPU, variant)

    @kernel(variant)
    def visit_samples(task: int, tasks: int, crops: Crops) -> int:
        modes, rows, faulty = keep_subnormals(), crops.count * crops.crop_height, False
        for number in range(share(rows, task, tasks), share(rows, task + 1, tasks)):
            box = number // crops.crop_height
            image, spacing = steps.image_of(crops, box), steps.spacing_of(crops, box)
            faulty |= image < 0
            for column in range(crops.crop_width):
                steps.visit(crops, box, image, spacing, number - box * crops.crop_height, column, 0)
        restore_modes(modes)
        return faulty

    return visit_samples
