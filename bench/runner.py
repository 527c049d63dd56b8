"""Runs the asv classes in this process, with a case's contestants taking turns."""

import contextlib
import functools
import importlib.metadata
import itertools
import platform
import re
import statistics
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

import segred

from . import catalogue, peers, suites
from .cases import Case
from .clocks import CLOCKS, copy_bandwidth, peak_bytes
from .peers import OURS

_LIBRARIES = re.compile(r"segred|numba.*|numpy.*|scipy|torch|jax|tensorflow.*|cupy.*|dask|flox")
_COPIED_BYTES = 1 << 29
_HOPELESS = 4  # a peer this many times slower than the best one needs no exact figure
_TINY_BATCH = 200
_PROBE, _LONGEST_CALL = 500, 3  # a divisor of the size, and seconds


class Settings(NamedTuple):
    device: str = "cpu"
    pattern: str = ""  # a regular expression, for "suite: case"
    scale: float = 1
    rounds: int = 11
    seconds: float = float("inf")  # no case starts later than this


def run(settings: Settings) -> dict[str, Any]:
    start, jobs = time.monotonic(), list(_jobs(settings))
    if settings.device == "cuda" and not segred.cuda.is_available():
        raise SystemExit("there is no GPU that segred can use; segred.cuda.to_device([0]) says why")
    if not jobs:
        raise SystemExit(f"no benchmark matches {settings.pattern!r}")
    bandwidth = copy_bandwidth(settings.device, max(1 << 20, int(_COPIED_BYTES * settings.scale)))
    measured: dict[int, list[dict[str, Any]]] = {}
    errors = []
    progress = tqdm(breadth_first(jobs), unit="case")
    with contextlib.suppress(KeyboardInterrupt):  # Ctrl-C keeps what there is
        for i in itertools.takewhile(lambda i: time.monotonic() - start <= settings.seconds, progress):
            progress.set_postfix_str(_name(*jobs[i]))
            try:
                measured[i] = list(_measure(jobs[i][0], jobs[i][1], settings))
            except Exception:
                measured[i] = []
                errors.append(f"{_name(*jobs[i])}\n{traceback.format_exc()}")
    versions = {
        each.name: each.version
        for each in importlib.metadata.distributions()
        if _LIBRARIES.fullmatch(each.name.lower())
    }
    return {
        "device": settings.device,
        "hardware": CLOCKS[settings.device]().hardware(),
        "versions": {"python": platform.python_version(), **dict(sorted(versions.items()))},
        "scale": settings.scale,
        "rounds": settings.rounds,
        "copy_bandwidth": bandwidth,
        "results": [result for i in sorted(measured) for result in measured[i]],
        "skipped": [_name(*job) for i, job in enumerate(jobs) if i not in measured],
        "errors": errors,
    }


def breadth_first(jobs: list[tuple[Any, Case]]) -> list[int]:
    """Return the order in which to run jobs if time may run out: the families take turns, with charted cases first."""
    seen, turns = Counter[object](), {}
    for i in sorted(range(len(jobs)), key=lambda i: jobs[i][1] not in catalogue.CHARTED):
        suite, case = jobs[i]
        is_variant = suite in (suites.Variations, suites.ExactSums, suites.FirstCall)
        family = suite if is_variant else (suite, type(case), getattr(case, "operation", None))
        turns[i] = seen[family], is_variant
        seen[family] += 1
    return sorted(turns, key=turns.__getitem__)


def _name(suite: Any, case: Case) -> str:
    return f"{suite.__name__}: {case}"


def _jobs(settings: Settings) -> Iterator[tuple[Any, Case]]:
    for suite in vars(suites).values():
        if hasattr(suite, "params") and settings.device in suite.params[0]:
            yield from ((suite, case) for case in suite.params[1] if re.search(settings.pattern, _name(suite, case)))


def _measure(suite: Any, named: Case, settings: Settings) -> Iterator[dict[str, Any]]:
    is_tiny = suite is suites.TinyCalls
    device, case = settings.device, named if is_tiny else named.scaled(settings.scale)
    settings = settings._replace(rounds=getattr(suite, "rounds", settings.rounds))
    entrants, failures = {}, {}
    for name in suite.params[2]:
        try:
            _require_speed(case, device, name)
            (benchmark := suite()).setup(device, case, name)
            entrants[name] = benchmark
        except NotImplementedError:
            continue
        except Exception as error:
            if name.startswith(OURS) or OURS not in suite.params[2]:
                raise
            failures[name] = f"{type(error).__name__}: {error}"[:200]
    if OURS in entrants and len(entrants) > 1:
        failures |= _disagreements(case, {name: each.call for name, each in entrants.items()})
    entrants = {name: each for name, each in entrants.items() if name not in failures}

    for method in (name for name in dir(suite) if name.startswith(("time_", "track_", "peakmem_"))):
        calls: dict[str, Callable[[], Any]] = {
            name: functools.partial(getattr(each, method), device, case, name) for name, each in entrants.items()
        }
        if method.startswith("time_"):
            calls = {name: each.call for name, each in entrants.items()}  # the clock does the waiting
            values, unit = _take_turns(calls, settings, _TINY_BATCH if is_tiny else 1, OURS in calls), "seconds"
        elif method.startswith("peakmem_"):
            # asv measures a whole process, which this one shares among all benchmarks.
            values, unit = {name: peak_bytes(call)[0] for name, call in calls.items()}, "bytes"
        else:
            values, unit = {name: call() for name, call in calls.items()}, getattr(suite, method).unit
        identity = {"suite": suite.__name__, "method": method, "case": repr(named)}
        yield identity | {"unit": unit, "floor": case.floor, "values": values, "failures": failures}
    for name, each in entrants.items():
        getattr(each, "teardown", lambda *params: None)(device, case, name)


def _require_speed(case: Case, device: str, name: str) -> None:
    """Try a peer's deterministic mode on a small input first. It may loop over the rows, and take minutes."""
    peer = peers.PEERS[device].get(name)
    if name != OURS and peer and peer.deterministic:
        call = peers.prepare(case.scaled(1 / _PROBE), device, name)
        call()
        if (seconds := _PROBE * CLOCKS[device]().time(call)) > _LONGEST_CALL:
            raise TimeoutError(f"a call would take about {seconds:.0f} s")


def _disagreements(case: Case, calls: dict[str, Callable[[], Any]]) -> dict[str, str]:
    """Check each peer's result against segred's. One that is wrong is reported, and not timed."""
    found, ours = {}, segred.to_numpy(calls[OURS]())
    wanted = ours.astype(np.float32)
    # An empty segment holds 0, or for a max the lowest value. Agreeing on those proves little.
    is_used = (wanted != 0) & (np.abs(wanted) < 1e30)
    typical = np.median(np.abs(wanted[is_used])) if is_used.any() else 0
    allowed = (0.05 if ours.itemsize == 2 else 1e-3) * (np.abs(wanted) + typical)
    for name in calls.keys() - {OURS}:
        theirs = segred.to_numpy(calls[name]()).astype(np.float32)
        close = np.abs(theirs - wanted) <= allowed if theirs.shape == wanted.shape else np.zeros_like(is_used)
        if (wrong := int(np.sum(~close)) / max(1, int(np.sum(is_used)))) > case.wrong_share:
            found[name] = f"{min(wrong, 1):.1%} of its result differs from segred's"
    return found


def _take_turns(
    calls: dict[str, Callable[[], Any]], settings: Settings, batch: int, has_peers: bool
) -> dict[str, float]:
    clock, times = CLOCKS[settings.device](), {name: list[float]() for name in calls}
    for _ in range(settings.rounds):
        for name, call in calls.items():
            best_peer = min((min(each) for other, each in times.items() if each and other != OURS), default=0)
            if not (has_peers and name != OURS and len(times[name]) > 1 and min(times[name]) > _HOPELESS * best_peer):
                times[name].append(clock.time(functools.partial(_repeat, call, batch)) / batch)
    return {name: statistics.median(each) for name, each in times.items()}


def _repeat(call: Callable[[], Any], times: int) -> None:
    for _ in range(times):
        call()
