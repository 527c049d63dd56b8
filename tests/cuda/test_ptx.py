"""Every family of CUDA kernels compiles without a device, and the ordered ones keep to plain IEEE steps."""

import re
from unittest import mock

import numpy as np
import pytest
from oracle import bfloat16

from segred._codegen.fold import PER_ELEMENT, PER_ROW, UNWEIGHTED, Variant
from segred._codegen.grid import GridVariant
from segred._codegen.regions import RegionVariant
from segred._codegen.sampling import CropVariant
from segred._codegen.scan import ScanVariant
from segred._codegen.scatter import CellVariant, MoveVariant
from segred._core.dtypes import FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64, widened
from segred._core.records import SKIPPED, TALLIED, TO_NEAREST, TO_ODD, Fold
from segred._core.samples import BOX_TERMS, SLOPES, TAPS, VALUES, Interpolation

pytest.importorskip("numba_cuda")

from segred._codegen.elementwise import MapVariant
from segred._codegen.row_dot import DotVariant, Sharing
from segred.cuda import (
    _check,
    _deferred,
    _elementwise,
    _fold,
    _fold_atomic,
    _fold_narrow,
    _fold_scatter,
    _fold_wide,
    _gather,
    _grid,
    _group,
    _image_grad,
    _regions,
    _sample,
    _scan,
    _scatter,
    _softmax,
    _sort_pass,
)
from segred.cuda._numba import cuda

COMPLEX64, COMPLEX128, BFLOAT16 = map(np.dtype, (np.complex64, np.complex128, bfloat16))
FLOAT_ATOMIC = re.compile(r"\b(?:atom|red)\.\S*(?:\.b?f(?:16|32|64)|\.cas)")
# ptxas may fuse a multiplication that names no rounding.
FUSED_OR_FUSABLE = re.compile(r"\b(?:fma|mad)\.\S*f(?:16|32|64)|\bmul\.f(?:32|64)")
INEXACT = re.compile(r"\.approx|\.ftz|div\.full")


def variant(combine, dtype, vector_width, weighting=UNWEIGHTED, indices=None, exact=0):
    return Variant(Fold(combine, dtype, widened(dtype), dtype, exact), vector_width, indices, weighting)


def skipping(variant, missing):
    return variant._replace(fold=variant.fold._replace(missing=missing))


def ptx(kernel, capability=(9, 0)):
    # Numba asks the current device what to compile a kernel's helper functions for.
    with mock.patch("numba.cuda.dispatcher.get_current_device", lambda: mock.Mock(compute_capability=capability)):
        return cuda.compile_ptx(kernel.function, kernel.parameters, cc=capability)[0]


SOFTMAX = _softmax.SoftmaxVariant("log_softmax", FLOAT16, FLOAT16, 8, INT32, True)
ORDERED = {
    "wide": lambda: _fold_wide.wide_kernel(variant("add", FLOAT32, 4, PER_ROW, INT32), INT32, True),
    "wide half": lambda: _fold_wide.wide_kernel(variant("add", FLOAT16, 8, PER_ELEMENT), INT64, False),
    "wide complex": lambda: _fold_wide.wide_kernel(variant("multiply", COMPLEX64, 2), INT32, False),
    "wide exact": lambda: _fold_wide.wide_kernel(variant("add", FLOAT16, 8, PER_ROW, exact=TO_ODD), INT32, True),
    "exact fallback": lambda: _fold.exact_fallback_kernel(variant("add", COMPLEX128, 1, exact=TO_NEAREST), INT32),
    "narrow": lambda: _fold_narrow.narrow_kernel(variant("add", FLOAT64, 1, PER_ROW), 3, INT32, True),
    "narrow max": lambda: _fold_narrow.narrow_kernel(variant("max", BFLOAT16, 1), 1, INT32, False),
    "divide complex": lambda: _elementwise.map_kernel(
        MapVariant("sqrt_n", COMPLEX128, ((COMPLEX128, True), (COMPLEX128, False)))
    ),
    "divide integers": lambda: _elementwise.map_kernel(
        MapVariant("mean", INT64, ((INT64, True), (INT64, False), (FLOAT64, True)), 2)
    ),
    "multiply": lambda: _elementwise.map_kernel(MapVariant("multiply", FLOAT16, ((FLOAT32, True), (FLOAT16, True)), 4)),
    "exp": lambda: _gather.gather_kernel(
        variant("add", FLOAT32, 4, PER_ELEMENT, INT32)._replace(rule="exp of difference")
    ),
    "log": lambda: _elementwise.map_kernel(MapVariant("log", FLOAT64, ((FLOAT64, True),), 2)),
    "row dot": lambda: _gather.dot_kernel(
        DotVariant(variant("add", FLOAT32, 1), variant("add", FLOAT32, 1, indices=INT32), Sharing(4, 8))
    ),
    "exclusive product": lambda: _scan.scan_kernel(ScanVariant(COMPLEX64, True, INT32, 1)),
    "guard": lambda: _group.guard_kernel(INT32),
    "count": lambda: _sort_pass.count_kernel(INT64, INT32),
    "scan": lambda: _sort_pass.scan_kernel(INT32),
    "place": lambda: _sort_pass.place_kernel(INT32, UINT32, INT32),
    "boundaries": lambda: _group.boundaries_kernel(INT32, INT32),
    "search": lambda: _group.search_kernel(INT32, INT32),
    "record fault": lambda: _deferred.record_kernel(INT32),
    "id stats": lambda: _check.id_stats_kernel(INT64),
    "copy": lambda: _elementwise.copy_kernel(UINT64, INT64),
    "transpose": lambda: _elementwise.transpose_kernel(FLOAT16, FLOAT32),
    "gather": lambda: _gather.gather_kernel(variant("add", UINT32, 4, indices=INT64)),
    "offsets to ids": lambda: _group.offsets_to_ids_kernel(INT32, INT32),
    "changes": lambda: _group.changes_kernel(INT64, INT32),
    "number cells": lambda: _scatter.number_kernel(CellVariant(INT64, INT32, True, True), True),
    "move rows": lambda: _scatter.move_kernel(MoveVariant(UINT32, 4, INT32)),
    "crops": lambda: _sample.sample_kernel(
        CropVariant(VALUES, False, Sharing(4, 32), False, 1, INT32, FLOAT16, None, None)
    ),
    "taps": lambda: _sample.sample_kernel(CropVariant(TAPS, False, Sharing(1), False, 1, INT64, None, None, INT32)),
    "box terms": lambda: _sample.sample_kernel(
        CropVariant(BOX_TERMS, False, Sharing(4, 8), False, 1, INT32, FLOAT32, FLOAT32, INT32)
    ),
    "wide in pieces": lambda: _fold_wide.wide_kernel(
        variant("add", FLOAT32, 4, PER_ROW, INT32)._replace(pieces=4, piece_stride=32), INT32, False
    ),
    "short softmax": lambda: _softmax.short_kernel(SOFTMAX, INT32),
    "long softmax": lambda: _softmax.long_kernel(SOFTMAX),
    "walk": lambda: _image_grad.walk_kernel(CropVariant(TAPS, False, Sharing(3), False, 0, INT32, None, FLOAT32, None)),
    "wide tallied": lambda: _fold_wide.wide_kernel(skipping(variant("add", FLOAT32, 4), TALLIED), INT32, True),
    "running sums": lambda: _scan.running_sum_kernel(skipping(variant("add", FLOAT32, 4), SKIPPED), INT32, True),
    "grid slopes": lambda: _grid.grid_kernel(
        GridVariant(SLOPES, Interpolation("bicubic", 2), 1, 4, 1, False, FLOAT32, FLOAT16, FLOAT16, FLOAT32, None)
    ),
    "regions": lambda: _regions.region_kernel(RegionVariant(VALUES, 8, False, FLOAT32, FLOAT32, FLOAT32, None, None)),
    "region taps": lambda: _regions.region_kernel(RegionVariant(TAPS, 1, False, FLOAT64, None, FLOAT64, INT32, INT32)),
    "reset": lambda: _fold_atomic.reset_kernel(variant("min", FLOAT32, 1).fold),
    "finish": lambda: _fold_atomic.finish_kernel(variant("add", FLOAT16, 1).fold),
}


@pytest.mark.parametrize("name", ORDERED)
def test_ordered_kernels(name):
    text = ptx(ORDERED[name](), (7, 5))
    assert ".entry" in text
    for forbidden in (FLOAT_ATOMIC, FUSED_OR_FUSABLE, INEXACT):
        assert not forbidden.findall(text)
    assert ".local" not in text or name == "exact fallback", "an array that should be registers is in memory"


@pytest.mark.parametrize("build", [_fold_scatter.scatter_kernel, _fold_atomic.strips_kernel])
def test_atomic_kernels(build):
    assert FLOAT_ATOMIC.search(ptx(build(variant("add", FLOAT32, 1), INT32, False), (7, 5)))
    assert "red.global.add.v4.f32" in ptx(build(variant("add", FLOAT32, 4), INT32, True))


def test_the_hash_table_swaps_only_integers():
    text = ptx(_group.number_kernel(INT64), (7, 5))
    assert "atom.global.cas" in text
    assert not re.findall(r"\.f(?:32|64)", text)


def test_the_pattern_finds_a_fused_multiply_add():
    def fused(a):
        a[0] = a[1] * a[2] + a[3]

    assert FUSED_OR_FUSABLE.search(cuda.compile_ptx(fused, "void(float32[::1])", cc=(9, 0))[0])


def test_wide_rows_have_eight_vector_loads_in_flight():
    text = ptx(_fold_wide.wide_kernel(variant("add", FLOAT32, 4), INT32, True))
    assert len(re.findall(r"ld\.global\.v4", re.split(r"add(?:\.rn)?\.f32", text)[0])) >= 8
