"""The cases that are measured."""

from dataclasses import replace

from .cases import Bags, Case, Crop, Matmul, Reduction, Softmax, Training

SUM_OF_WIDTH = {
    1: Reduction(10_000_000, 1, 1_000_000),
    3: Reduction(10_000_000, 3, 1_000_000),
    16: Reduction(2_000_000, 16, 200_000),
    64: Reduction(1_000_000, 64, 100_000),
    100: Reduction(500_000, 100, 50_000),
    512: Reduction(100_000, 512, 10_000),
}
MAIN_SUMS = [SUM_OF_WIDTH[width] for width in (1, 16, 64)]
SORTED_SUM = replace(SUM_OF_WIDTH[64], spread="sorted")
ZIPF_SUM = replace(SUM_OF_WIDTH[64], spread="Zipf")
WIDE_BAGS = Bags(1_000_000, 64, 1_000_000, 50_000)
SQUARE_MATMUL = Matmul(100_000, 100_000, 64, 2_000_000, "uniform")
ZIPF_MATMUL = replace(SQUARE_MATMUL, spread="Zipf")
FEATURE_CROP = Crop("crop", 2, (100, 152, 256), 512, 14)
PHOTO_CROP = Crop("crop", 8, (480, 640, 3), 64, 112)
GRAPH = Training(1_000_000, 64, 100_000)
SMALL_GRAPH = Training(1600, 64, 750)

_MAIN_SPREADS = "uniform", "Zipf", "sorted"
_ALL_SPREADS = *_MAIN_SPREADS, "one segment", "mostly empty"


def _with_gradients(crop: Crop) -> list[Crop]:
    return [crop, replace(crop, operation="image gradient"), replace(crop, operation="box gradient")]


REDUCTIONS = [
    *(replace(case, spread=spread) for case in SUM_OF_WIDTH.values() for spread in _ALL_SPREADS),
    *(replace(SUM_OF_WIDTH[width], segments=1000) for width in (1, 3)),
    *(replace(case, operation=operation) for case in MAIN_SUMS for operation in ("max", "mean")),
    *(replace(case, dtype=dtype) for case in MAIN_SUMS for dtype in ("float64", "float16", "bfloat16")),
    *(replace(case, spread=spread, grouped=True) for case in MAIN_SUMS for spread in _MAIN_SPREADS),
]
BAGS = [replace(WIDE_BAGS, width=width, spread=spread) for width in (16, 64) for spread in ("uniform", "Zipf")]
MATMULS = [
    replace(case, adjoint=adjoint)
    for case in (
        Matmul(2430, 615, 857, 65_779, "2% of rows"),
        SQUARE_MATMUL,
        ZIPF_MATMUL,
        Matmul(500_000, 500_000, 1, 10_000_000, "uniform"),
        Matmul(500_000, 500_000, 1, 10_000_000, "Zipf"),
    )
    for adjoint in (False, True)
]
CROPS = [*_with_gradients(FEATURE_CROP), *_with_gradients(PHOTO_CROP)]
GRADIENTS = [
    GRAPH,
    replace(GRAPH, spread="Zipf"),
    *(replace(GRAPH, operation=operation) for operation in ("mean", "max")),
    *(Softmax(1_000_000, 8, 100_000, spread) for spread in ("uniform", "Zipf")),
]
TRAINING_STEPS = [
    SMALL_GRAPH.scaled(edges / SMALL_GRAPH.edges)
    for edges in (50, 160, 500, 1600, 5000, 16_000, 50_000, 160_000, 500_000, 1_000_000)
]
VARIED = [*SUM_OF_WIDTH.values(), SORTED_SUM, WIDE_BAGS, SQUARE_MATMUL, *_with_gradients(FEATURE_CROP), GRAPH]
EXACT_SUMS = [
    *(replace(SUM_OF_WIDTH[width], spread=spread) for width in (1, 3, 16, 64) for spread in _MAIN_SPREADS),
    *(replace(case, spread=spread, dtype="float64") for case in MAIN_SUMS for spread in _MAIN_SPREADS),
    replace(SUM_OF_WIDTH[1], segments=1000),
    *(replace(SUM_OF_WIDTH[width], spread="one segment") for width in (1, 64)),
    SQUARE_MATMUL,
]
CLIFFS = [
    Reduction(4096, 2048, 4096),
    Reduction(16_384, 1024, 1000),
    Reduction(2_000_000, 8, 1000),
    *(replace(SUM_OF_WIDTH[width], dtype="float64", exact=True) for width in (1, 16)),
    replace(SUM_OF_WIDTH[16], exact=True),
]

_ONE_OF_EACH: list[Case] = [SORTED_SUM, WIDE_BAGS, ZIPF_MATMUL, *_with_gradients(FEATURE_CROP)]
_TYPICAL = [SUM_OF_WIDTH[1], SUM_OF_WIDTH[64], *_ONE_OF_EACH]
CHARTED = [*MAIN_SUMS, ZIPF_SUM, *_ONE_OF_EACH, GRAPH]
THREADED = [
    *(SUM_OF_WIDTH[width] for width in (3, 16)),
    *_TYPICAL,
    *(replace(SUM_OF_WIDTH[1], spread=spread) for spread in ("Zipf", "sorted")),
    replace(SUM_OF_WIDTH[1], segments=1000),
    ZIPF_SUM,
    replace(PHOTO_CROP, operation="image gradient"),
    Crop("image gradient", 1, (512, 512, 1), 20_000, 7),
]
GROWING = _TYPICAL
FIRST_CALLS = [case.scaled(0.01) for case in _TYPICAL]
MEMORY = [
    *_TYPICAL,
    SUM_OF_WIDTH[3],
    ZIPF_SUM,
    Reduction(100_000, 2048, 1, dtype="float16"),
    *(replace(case, exact=True) for case in (*MAIN_SUMS, SUM_OF_WIDTH[3], SORTED_SUM)),
    replace(ZIPF_SUM, dtype="float64", exact=True),
    replace(PHOTO_CROP, operation="image gradient"),
    Crop("image gradient", 1, (2, 2, 1024), 1000, 7),
]
