"""Checks and measures segred on a GPU within a time limit, the most informative first, and keeps the logs.

at once:  python -m segred, and then the same under compute-sanitizer
          the CUDA tests, a case of each before any second one
          a small benchmark, which compiles the kernels of the large one
alone:    the benchmark, a case of each family before any second one
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_CHECKS_SHARE = 0.6  # of the limit
_LAST_CASE = 40  # seconds, for the case in hand and the report
_SANITIZER_TOOLS = "memcheck", "racecheck", "synccheck"
_TOOLKIT = Path("/usr/local/cuda")
_ROOT = Path(__file__).parents[1]


class Steps:
    def __init__(self, output: Path) -> None:
        self.output, self.start, self.all_passed = output, time.monotonic(), True
        # Each process would otherwise take most of the GPU for JAX.
        self.environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | os.environ
        if _TOOLKIT.is_dir():  # NVVM comes from there if no package has it
            self.environment.setdefault("CUDA_HOME", str(_TOOLKIT))

    def left_until(self, deadline: float) -> float:
        return deadline - (time.monotonic() - self.start)

    def run(self, name: str, deadline: float, *command: str, is_required: bool = True) -> None:
        with (self.output / f"{name}.log").open("w") as log:
            # An interrupt lets pytest report what it has run so far.
            limit = "timeout", "--signal=INT", "--kill-after=10", f"{max(1, self.left_until(deadline)):.0f}"
            done = subprocess.run([*limit, *command], cwd=_ROOT, stdout=log, stderr=log, env=self.environment)
        verdict = {0: "passed", 124: "ran out of time"}.get(done.returncode, "failed")
        print(f"{-self.left_until(0):4.0f} s  {name}: {verdict}; see {log.name}", flush=True)
        if done.returncode and is_required:
            self.all_passed = False


def check_and_sanitize(steps: Steps, deadline: float) -> None:
    check = sys.executable, "-m", "segred", "--require-cuda"
    steps.run("segred", deadline, *check)
    folders = os.environ.get("PATH", ""), os.path.join(steps.environment.get("CUDA_HOME", ""), "bin")
    if not (sanitizer := shutil.which("compute-sanitizer", path=os.pathsep.join(folders))):
        return print("compute-sanitizer: not run, since it is neither on PATH nor in CUDA_HOME", flush=True)
    for i, tool in enumerate(_SANITIZER_TOOLS):
        later_tools = steps.left_until(deadline) * (1 - 1 / (len(_SANITIZER_TOOLS) - i))  # their seconds
        # segred asks the driver about host pointers, and expects the error that it gets.
        options = "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"
        steps.run(tool, deadline - later_tools, sanitizer, *options, *check)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench.gpu_runner",
        description=__doc__,
        epilog="Other options go to python -m bench.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--output", type=Path, default=Path("bench-results"), metavar="FOLDER")
    parser.add_argument("--limit", type=float, default=570, metavar="SECONDS")
    parser.add_argument("--tests", default="not test_bench", metavar="EXPRESSION", help="as for pytest -k")
    arguments, others = parser.parse_known_args()
    steps, deadline = Steps(arguments.output.resolve()), arguments.limit * _CHECKS_SHARE
    steps.output.mkdir(parents=True, exist_ok=True)

    workers = max(1, len(os.sched_getaffinity(0)) - 2)
    tests = sys.executable, "-m", "pytest", "-m", "cuda", "--require-cuda", "-k", arguments.tests, "--breadth-first"
    bench = sys.executable, "-m", "bench", "--device", "cuda"
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        warm_up = *bench, "--quick", "--rounds", "1", "--output", scratch, *others
        jobs = [
            pool.submit(check_and_sanitize, steps, deadline),
            pool.submit(steps.run, "tests", deadline, *tests, "-n", str(workers), "--maxschedchunk", "1"),
            pool.submit(steps.run, "warm-up", deadline, *warm_up, is_required=False),
        ]
        for job in jobs:
            job.result()
    seconds = f"{steps.left_until(arguments.limit - _LAST_CASE):.0f}"
    steps.run("bench", arguments.limit, *bench, "--output", str(steps.output), "--seconds", seconds, *others)
    return int(not steps.all_passed)


if __name__ == "__main__":
    sys.exit(main())
