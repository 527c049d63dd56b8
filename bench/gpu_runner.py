"""Runs segred's own check, the CUDA tests and the GPU benchmark within a time limit, and keeps their logs."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

_CHECK_SHARE, _TESTS_SHARE = 0.4, 0.55  # of the limit, by when each must have ended
_LAST_CASE = 40  # seconds, for the case in hand and the report
# Each process would otherwise take most of the GPU for JAX.
_ENVIRONMENT = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m bench.gpu_runner", description=__doc__, epilog="Other options go to python -m bench."
    )
    parser.add_argument("--output", type=Path, default=Path("bench-results"), metavar="FOLDER")
    parser.add_argument("--limit", type=float, default=570, metavar="SECONDS")
    parser.add_argument(
        "--tests", default="(cuda or gpu) and not test_bench", metavar="EXPRESSION", help="as for pytest -k"
    )
    arguments, others = parser.parse_known_args()
    output, root, start = arguments.output.resolve(), Path(__file__).parents[1], time.monotonic()
    output.mkdir(parents=True, exist_ok=True)

    def step(name: str, until: float, *command: str) -> bool:
        with (output / f"{name}.log").open("w") as log:
            # An interrupt lets pytest report what it has run so far.
            seconds = f"{max(1, until - (time.monotonic() - start)):.0f}"
            limited = ["timeout", "--signal=INT", "--kill-after=10", seconds, sys.executable, "-m", *command]
            status = subprocess.run(
                limited, cwd=root, stdout=log, stderr=subprocess.STDOUT, env=_ENVIRONMENT
            ).returncode
        print(f"{name}: {({0: 'passed', 124: 'ran out of time'}).get(status, 'failed')}; see {log.name}", flush=True)
        return not status

    matched = step("segred", arguments.limit * _CHECK_SHARE, "segred", "--require-cuda")
    tested = step(
        "tests", arguments.limit * _TESTS_SHARE, "pytest", "-n", "auto", "--require-cuda", "-k", arguments.tests
    )
    seconds = f"{arguments.limit - _LAST_CASE - (time.monotonic() - start):.0f}"
    measured = step(
        "bench", arguments.limit, "bench", "--device", "cuda", "--output", str(output), "--seconds", seconds, *others
    )
    return int(not (matched and tested and measured))


if __name__ == "__main__":
    sys.exit(main())
