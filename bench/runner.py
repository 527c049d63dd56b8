"""Selects cases by name, measures them in this process, and gathers the results."""

import contextlib
import importlib.metadata
import platform
import re
import time
import traceback
from collections import Counter
from typing import Any, NamedTuple

from tqdm import tqdm

import segred

from . import catalogue, race
from .cases import Case
from .clocks import CLOCKS, copy_bandwidth
from .suites import SUITES

_LIBRARIES = re.compile(r"segred|numba.*|numpy.*|scipy|torch.*|jax|tensorflow.*|cupy.*|dask|flox|pandas", re.IGNORECASE)
_COPIED_BYTES = 1 << 29
_SECONDARY_SUITES = (
    "Variations",
    "VisionShapes",
    "ExactSums",
    "FirstCall",
)  # each counts as one family, and has its turn last


class Settings(NamedTuple):
    device: str = "cpu"
    pattern: str = ""  # a job's name, or a regular expression for names
    scale: float = 1
    rounds: int = 11
    seconds: float = float("inf")  # no case starts later than this


class Job(NamedTuple):
    suite: str
    case: Case


def select(device: str, pattern: str = "") -> dict[str, Job]:
    """Return the job that `pattern` names, or else those that it matches, by their names: "Suite: case"."""
    on_device = {name: suite for name, suite in SUITES.items() if device in suite.devices}
    jobs = {f"{name}: {case.name}": Job(name, case) for name, suite in on_device.items() for case in suite.cases}
    names = [pattern] if pattern in jobs else [name for name in jobs if re.search(pattern, name)]
    if not names:
        raise SystemExit(f"no benchmark matches {pattern!r}; --list prints their names")
    return {name: jobs[name] for name in names}


def breadth_first(jobs: dict[str, Job]) -> list[str]:
    """Return the order in which to run jobs if time may run out: the families take turns, with charted cases first."""
    seen, turns = Counter[object](), {}
    for name, (suite, case) in sorted(jobs.items(), key=lambda item: item[1].case not in catalogue.CHARTED):
        is_secondary = suite in _SECONDARY_SUITES
        family = suite if is_secondary else (suite, type(case), getattr(case, "operation", None))
        turns[name] = seen[family], is_secondary
        seen[family] += 1
    return sorted(turns, key=turns.__getitem__)


def require_gpu() -> None:
    if not segred.cuda.is_available():
        raise SystemExit("there is no GPU that segred can use; segred.cuda.to_device([0]) says why")


def run(settings: Settings) -> dict[str, Any]:
    deadline, jobs = time.monotonic() + settings.seconds, select(settings.device, settings.pattern)
    if settings.device == "cuda":
        require_gpu()
    bandwidth = copy_bandwidth(settings.device, max(1 << 20, int(_COPIED_BYTES * settings.scale)))
    results, errors = {}, {}
    with contextlib.suppress(KeyboardInterrupt), tqdm(breadth_first(jobs), unit="case") as progress:
        for name in progress:  # Ctrl-C keeps what there is
            if time.monotonic() > deadline:
                break
            progress.set_postfix_str(name)
            try:
                results[name] = _measure(jobs[name], settings)
            except Exception:
                errors[name] = f"{name}\n{traceback.format_exc()}"
    installed = (each for each in importlib.metadata.distributions() if _LIBRARIES.fullmatch(each.name))
    return {
        "device": settings.device,
        "hardware": CLOCKS[settings.device]().hardware(),
        "versions": {"python": platform.python_version(), **dict(sorted((d.name, d.version) for d in installed))},
        "scale": settings.scale,
        "rounds": settings.rounds,
        "copy_bandwidth": bandwidth,
        "results": [results[name] for name in jobs if name in results],
        "skipped": [name for name in jobs if name not in results and name not in errors],
        "errors": list(errors.values()),
    }


def _measure(job: Job, settings: Settings) -> dict[str, Any]:
    suite = SUITES[job.suite]
    case = job.case.scaled(settings.scale) if suite.is_scaled else job.case
    if suite.costs:
        values, failures = suite.costs(case, settings.device), dict[str, str]()
    else:
        values, failures = race.run(suite, case, settings.device, settings.rounds)
    return {"suite": job.suite, "case": job.case.name, "floor": case.floor, "values": values, "failures": failures}
