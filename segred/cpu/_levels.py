"""Folds the results of a long segment's runs into one."""

import functools
from typing import Any

from segred._codegen.binding import Function, name_variant
from segred._codegen.toolkits import Variant, fold_toolkit
from segred._engine.records import RUN, Pointer
from segred.cpu._intrinsics import CPU


@functools.cache
def level_folder(variant: Variant) -> Function:
    ops = fold_toolkit(CPU, variant)

    def fold_levels(partials: Pointer, first: int, stride: int, count: int) -> Any:
        """Fold the runs of a segment of `count` terms, storing each level over the beginning of the one below."""
        total, level = ops.load(partials, first), (count + RUN - 1) // RUN
        while level > 1:
            for i in range(level):
                total = ops.combine(total if i % RUN else ops.identity(), ops.load(partials, first + i * stride))
                if i % RUN == RUN - 1 or i == level - 1:
                    ops.store(partials, first + i // RUN * stride, total)
            level = (level + RUN - 1) // RUN
        return total

    name_variant(fold_levels, variant)
    folder: Function = CPU.function(fold_levels)
    return folder
