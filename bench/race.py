"""Times one case: prepares the contestants, checks the peers' results, and lets them all take turns."""

import contextlib
import functools
import statistics

import numpy as np

import segred

from . import peers
from .cases import Case
from .clocks import CLOCKS
from .peers import OURS, Call
from .suites import Suite

_HOPELESS = 4  # a peer this many times slower than the best one needs no exact figure
_PROBE, _LONGEST_CALL = 500, 3  # a divisor of the size, and seconds


def run(suite: Suite, case: Case, device: str, rounds: int) -> tuple[dict[str, float], dict[str, str]]:
    """Return the contestants' times, and the reasons why any were left out."""
    calls, failures = {}, {}
    for name in suite.contestants:
        try:
            _require_speed(suite, case, device, name)
            calls[name] = suite.warm_call(case, device, name)
        except NotImplementedError as error:
            if name == suite.baseline:
                return {}, {name: str(error)}
        except Exception as error:
            if name.startswith(OURS) or suite.baseline != OURS:  # only a peer's failure is no error of the run
                raise
            failures[name] = f"{type(error).__name__}: {error}"[:200]
    if OURS in calls and len(calls) > 1:
        failures |= _disagreements(suite, calls)
    calls = {name: call for name, call in calls.items() if name not in failures}
    return _take_turns(suite, calls, device, 1 if suite.is_long else rounds, suite.calls_per_turn(case)), failures


def _require_speed(suite: Suite, case: Case, device: str, name: str) -> None:
    """Try a peer's deterministic mode on a small input first. It may loop over the rows, and take minutes."""
    peer = peers.PEERS[device].get(name)
    if name != OURS and peer and peer.deterministic and suite.prepare is peers.prepare:
        call = suite.warm_call(case.scaled(1 / _PROBE), device, name)
        if (seconds := _PROBE * CLOCKS[device]().time(call)) > _LONGEST_CALL:
            raise TimeoutError(f"a call would take about {seconds:.0f} s")


def _disagreements(suite: Suite, calls: dict[str, Call]) -> dict[str, str]:
    """Check each peer's results against segred's. One that is wrong is reported, and not timed."""
    found, ours = {}, _results(suite, calls, OURS)
    for name in (name for name in calls if name != OURS):
        pairs = zip(ours, _results(suite, calls, name), strict=True)
        if (wrong := max(_wrong_share(*pair, suite.skips_nan) for pair in pairs)) > suite.wrong_share:
            found[name] = f"{100 * min(wrong, 1):.3g}% of its result differs from segred's"
    return found


def _results(suite: Suite, calls: dict[str, Call], name: str) -> list[np.ndarray]:
    with suite.context(name):
        result = calls[name]()
    return [segred.to_numpy(each) for each in (result if isinstance(result, tuple) else [result])]


def _wrong_share(ours: np.ndarray, theirs: np.ndarray, skips_nan: bool) -> float:
    if theirs.shape != ours.shape:
        return 1
    if skips_nan:
        ours, theirs = ours[~np.isnan(theirs)], theirs[~np.isnan(theirs)]
    wanted = ours.astype(np.float32)
    # An empty segment holds 0, or for a max the lowest value. Agreeing on those proves little.
    used = np.abs(wanted[(wanted != 0) & (np.abs(wanted) < 1e30)])
    allowed = (0.05 if ours.itemsize == 2 else 1e-3) * (np.abs(wanted) + (np.median(used) if used.size else 0))
    return int(np.sum(~(np.abs(theirs.astype(np.float32) - wanted) <= allowed))) / max(1, used.size)


def _take_turns(
    suite: Suite, calls: dict[str, Call], device: str, rounds: int, calls_per_turn: int
) -> dict[str, float]:
    clock, times = CLOCKS[device](), {name: list[float]() for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if not _is_hopeless_peer(name, times):
                with suite.context(name):
                    if suite.context is not contextlib.nullcontext:
                        # A user enters it once. Doing so rearranges the heap, and the next calls pay in page faults.
                        _repeat(call, calls_per_turn)
                    seconds = clock.time(functools.partial(_repeat, call, calls_per_turn))
                times[name].append(seconds / calls_per_turn)
    return {name: statistics.median(each) for name, each in times.items()}


def _is_hopeless_peer(name: str, times: dict[str, list[float]]) -> bool:
    if OURS not in times or name == OURS or len(times[name]) < 2:
        return False
    return min(times[name]) > _HOPELESS * min(min(each) for peer, each in times.items() if peer != OURS)


def _repeat(call: Call, times: int) -> None:
    for _ in range(times):
        call()
