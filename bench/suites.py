"""The benchmarks, as asv classes. Where there is a `contestant`, ``python -m bench`` lets them all take turns."""

import dataclasses
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, ClassVar

from . import catalogue, front_ends, out_of_core, peers
from .cases import Case
from .clocks import CLOCKS, peak_bytes
from .peers import OURS, PEERS

DEVICES = list(PEERS)
CONTESTANTS = list(dict.fromkeys(name for each in PEERS.values() for name in each))


class _Suite:
    param_names: ClassVar[list[str]] = ["device", "case", "contestant"]
    params: ClassVar[list[list[Any]]]
    timeout = 300

    def setup(self, device: str, case: Case, contestant: str) -> None:
        self.call, self.clock = peers.prepare(case, device, contestant), CLOCKS[device]()
        self.call()


class _Race(_Suite):
    def time_call(self, device: str, case: Case, contestant: str) -> None:
        self.call()
        self.clock.wait()


class Reductions(_Race):
    params: ClassVar = [DEVICES, catalogue.REDUCTIONS, CONTESTANTS]


class EmbeddingBags(_Race):
    params: ClassVar = [DEVICES, catalogue.BAGS, CONTESTANTS]


class Matmuls(_Race):
    params: ClassVar = [DEVICES, catalogue.MATMULS, CONTESTANTS]


class Crops(_Race):
    params: ClassVar = [DEVICES, catalogue.CROPS, CONTESTANTS]


class Gradients(_Race):
    params: ClassVar = [DEVICES, catalogue.TRAINING + catalogue.SOFTMAXES, CONTESTANTS]


class Variations(_Race):
    """segred against itself, on a case that differs from the usual one in one way."""

    params: ClassVar = [DEVICES, catalogue.VARIED, list(catalogue.VARIATIONS)]

    def setup(self, device: str, case: Case, contestant: str) -> None:
        super().setup(device, catalogue.VARIATIONS[contestant](case), OURS)


class ExactSums(_Race):
    params: ClassVar = [DEVICES, catalogue.FOR_EXACT, ["deterministic", "exact"]]

    def setup(self, device: str, case: Any, contestant: str) -> None:
        super().setup(device, dataclasses.replace(case, exact=contestant == "exact"), OURS)


class OutOfCore(_Race):
    params: ClassVar = [["cpu"], out_of_core.CASES, list(out_of_core.NAMES)]
    rounds, timeout = 1, 1200

    def setup(self, device: str, case: Any, contestant: str) -> None:
        self.call, self.clock = out_of_core.prepare(case, contestant), CLOCKS[device]()
        out_of_core.prepare(dataclasses.replace(case, rows=case.rows // 16), contestant)()


class TinyCalls(_Race):
    """An unsorted sum of 100 x 8 values through each front end."""

    params: ClassVar = [["cpu"], [front_ends.CASE], list(front_ends.NAMES)]

    def setup(self, device: str, case: Case, contestant: str) -> None:
        self.call, self.clock = front_ends.prepare(contestant), CLOCKS[device]()
        self.call()


class Memory(_Suite):
    params: ClassVar = [["cpu"], catalogue.FOR_MEMORY, [OURS]]

    def peakmem_call(self, device: str, case: Case, contestant: str) -> None:
        self.call()

    def track_scratch(self, device: str, case: Case, contestant: str) -> int:
        peak, result = peak_bytes(self.call)
        return peak - result.nbytes

    track_scratch.unit = "bytes"  # type: ignore[attr-defined]


class FirstCall(_Suite):
    """A new process's first call on a small input, without the import."""

    params: ClassVar = [DEVICES, catalogue.FOR_FIRST_CALL, [OURS]]
    _SCRIPT = """if True:
        import pickle, sys, time
        from bench.peers import OURS, prepare
        device, case = pickle.load(sys.stdin.buffer)
        call, start = prepare(case, device, OURS), time.perf_counter()
        call()
        print(time.perf_counter() - start)"""

    def setup(self, device: str, case: Case, contestant: str) -> None:
        peers.prepare(case, device, contestant)
        self.cache = tempfile.TemporaryDirectory()

    def teardown(self, device: str, case: Case, contestant: str) -> None:
        self.cache.cleanup()

    def track_compiling(self, device: str, case: Case, contestant: str) -> float:
        settings: dict[str, Any] = {
            "env": os.environ | {"NUMBA_CACHE_DIR": self.cache.name},
            "cwd": Path(__file__).parents[1],
        }
        return float(
            subprocess.check_output(
                [sys.executable, "-c", self._SCRIPT], input=pickle.dumps((device, case)), **settings
            )
        )

    def track_from_the_disk_cache(self, device: str, case: Case, contestant: str) -> float:
        if not os.listdir(self.cache.name):
            self.track_compiling(device, case, contestant)
        return self.track_compiling(device, case, contestant)

    track_compiling.unit = track_from_the_disk_cache.unit = "seconds"  # type: ignore[attr-defined]
