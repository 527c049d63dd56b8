"""The table of suites: for each, its cases and what is measured on them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import catalogue, costs, front_ends, group_by, models, notebook, out_of_core, peers, threads, variations, vision
from .peers import OURS, PEERS, Call


class Suite(NamedTuple):
    cases: Sequence[Any]
    contestants: Sequence[str] = peers.NAMES
    prepare: Callable[[Any, str, str], Call] = peers.prepare  # of a case, a device and a contestant
    baseline: str = OURS  # the contestant that the others are compared with
    devices: Sequence[str] = tuple(PEERS)
    calls_per_turn: Callable[[Any], int] = lambda case: 1
    is_long: bool = False  # whether a call is so long that it is made only once, with no warm-up
    is_scaled: bool = True
    wrong_share: float = 1e-3  # allowed in a peer's result, for the long sums in which it loses digits
    skips_nan: bool = False  # in a peer's result, as pandas has in a running sum's missing rows
    costs: Callable[[Any, str], dict[str, float]] | None = None  # gives each contestant's figure, in place of a timing
    unit: str = "seconds"
    # What a contestant's calls run within, where entering it should not be timed.
    context: Callable[[str], contextlib.AbstractContextManager[object]] = contextlib.nullcontext

    def warm_call(self, case: Any, device: str, contestant: str) -> Call:
        call = self.prepare(case, device, contestant)
        if not self.is_long:
            with self.context(contestant):
                call()
        return call


SUITES = {
    "Reductions": Suite(catalogue.REDUCTIONS),
    "EmbeddingBags": Suite(catalogue.BAGS),
    "Matmuls": Suite(catalogue.MATMULS),
    "Crops": Suite(catalogue.CROPS, wrong_share=0.01),  # TensorFlow's threaded image gradient loses updates
    "Gradients": Suite(catalogue.GRADIENTS),
    "TrainingStep": Suite(
        catalogue.TRAINING_STEPS,
        [OURS, "PyTorch"],
        devices=["cpu"],
        calls_per_turn=lambda case: min(200, 1 + 320_000 // case.edges),  # a lone small step would find threads asleep
        wrong_share=0,
    ),
    "Models": Suite(
        models.CASES, models.NAMES, models.prepare, calls_per_turn=models.steps_per_turn, context=models.context
    ),
    "Vision": Suite(
        vision.CASES, models.NAMES, vision.prepare, calls_per_turn=vision.passes_per_turn, context=models.context
    ),
    "VisionShapes": Suite(
        vision.OTHER_SHAPES, models.NAMES, vision.prepare, calls_per_turn=vision.passes_per_turn, context=models.context
    ),
    "GroupBys": Suite(group_by.CASES, group_by.NAMES, group_by.prepare, devices=["cpu"], skips_nan=True),
    "Skipping": Suite(
        group_by.SKIPPING_CASES, [group_by.PLAIN, group_by.SKIPPING], group_by.prepare_skipping, group_by.PLAIN, ["cpu"]
    ),
    "SparseGradients": Suite(
        models.SPARSE_CASES,
        [OURS, "PyTorch"],
        models.prepare_sparse,
        devices=["cpu"],
        calls_per_turn=models.steps_per_turn,
    ),
    "Variations": Suite(catalogue.VARIED, variations.NAMES, variations.prepare, "usual"),
    "Cliffs": Suite(catalogue.CLIFFS, variations.CLIFFS, variations.prepare_cliff, "usual", ["cpu"]),
    "Threads": Suite(catalogue.THREADED, threads.NAMES, devices=["cpu"], costs=threads.costs),
    "ExactSums": Suite(catalogue.EXACT_SUMS, ["deterministic", "exact"], variations.prepare_mode, "deterministic"),
    "OutOfCore": Suite(
        out_of_core.CASES, out_of_core.NAMES, out_of_core.prepare, "deterministic", ["cpu"], is_long=True
    ),
    "TinyCalls": Suite(
        [front_ends.CASE], front_ends.NAMES, front_ends.prepare, "np.add.at", ["cpu"], lambda case: 200, is_scaled=False
    ),
    "Memory": Suite(catalogue.MEMORY, [costs.PEAK, costs.SCRATCH], devices=["cpu"], costs=costs.memory, unit="bytes"),
    "Growth": Suite(catalogue.GROWING, costs.SIZES, devices=["cpu"], costs=costs.growth, unit="bytes"),
    "FirstCall": Suite(catalogue.FIRST_CALLS, costs.FIRST_CALLS, costs=costs.first_call),
    "Notebook": Suite([notebook.Notebook()], costs.FIRST_CALLS, devices=["cpu"], is_scaled=False, costs=costs.notebook),
}
