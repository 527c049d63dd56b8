"""Turns result files into Markdown tables, and compares two of them."""

import itertools
import statistics
from collections.abc import Iterable, Iterator
from typing import Any

from .catalogue import SMALL_GRAPH
from .peers import OURS, PEERS
from .suites import SUITES

Run = dict[str, Any]
Result = dict[str, Any]
Row = dict[str, str]

_NOT_FLOAT32 = "float64", "float16"
_STEP_TARGETS = {SMALL_GRAPH.name: "at most 1.3"}
_SUMMED_APART = {"Models": "models", "Vision": "vision operators", "GroupBys": "group-bys"}
_NOT_OURS = "np.add.at", "flox"  # in suites whose other contestants are all segred


def best_peer(result: Result) -> tuple[str, float] | None:
    """Return the quickest peer, and its time over segred's."""
    values = result["values"]
    name = min(values.keys() - {OURS}, key=values.get, default=None)
    return (name, values[name] / values[OURS]) if name and OURS in values else None


def tables(run: Run) -> Iterator[str]:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    yield f"{run['hardware']}; a copy moves {run['copy_bandwidth'] / 1e9:.1f} GB/s. {versions}."
    if run["scale"] != 1:
        yield f"Every size is {run['scale']} times the one named."
    measured = [result for result in run["results"] if result["values"]]
    for suite, results in itertools.groupby(measured, lambda result: result["suite"]):
        yield f"### {suite}"
        yield _table(row for result in results for row in _ROWS.get(suite, _peer_rows)(result, run))
    for suite, kind in _SUMMED_APART.items():
        if ratios := [peer[1] for each in measured if each["suite"] == suite and (peer := best_peer(each))]:
            mean = statistics.geometric_mean(ratios)
            yield f"Over {len(ratios)} {kind}: geometric mean {mean:.2f}, lowest {min(ratios):.2f}."
    yield from _summary([result for result in measured if result["suite"] not in _ROWS], run["device"])
    for result in run["results"]:
        yield from (f"Left out of {result['case']}: {name}, since {why}." for name, why in result["failures"].items())
    yield from (f"Not run, for lack of time: {name}." for name in run["skipped"])
    yield from (f"Failed: {error}" for error in run["errors"])


def _summary(results: list[Result], device: str) -> Iterator[str]:
    ratios = {each["case"]: peer[1] for each in results if (peer := best_peer(each))}
    ratios = {case: ratio for case, ratio in ratios.items() if not any(name in case for name in _NOT_FLOAT32)}
    # No peer has the sort that a Segments holds, so those cases count apart.
    for grouped, kind in ((False, "float32 cases"), (True, "more with a Segments")):
        if some := {case: ratio for case, ratio in ratios.items() if ("Segments" in case) == grouped}:
            worst, mean = min(some, key=some.__getitem__), statistics.geometric_mean(some.values())
            yield f"Over {len(some)} {kind}: geometric mean {mean:.2f}, lowest {some[worst]:.2f} ({worst})."
    took_part = {name for result in results for name in result["values"]}
    if ratios and (absent := [name for name in PEERS[device] if name not in took_part]):
        yield f"These peers were missing, or had none of these operations: {', '.join(absent)}."


def _peer_rows(result: Result, run: Run) -> Iterator[Row]:
    values, peer = result["values"], best_peer(result)
    share = result["floor"] / values[OURS] / run["copy_bandwidth"]
    yield {
        "Case": result["case"],
        OURS: _shown(values[OURS]),
        **({"Share of copy bandwidth": f"{share:.0%}"} if share else {}),
        "Best peer": peer[0] if peer else "",
        "Its time / segred's": f"{peer[1]:.2f}" if peer else "",
    } | (_ratios_to(OURS, values) if run["device"] == "cuda" else {})


def _step_rows(result: Result, run: Run) -> Iterator[Row]:
    values, target = result["values"], _STEP_TARGETS.get(result["case"], "")
    ratio = f"{values[OURS] / values['PyTorch']:.2f}" if "PyTorch" in values else ""
    yield from (row | {"segred / PyTorch": ratio, "Target": target} for row in _figure_rows(result, run))


def _variation_rows(result: Result, run: Run) -> Iterator[Row]:
    values, baseline = result["values"], SUITES[result["suite"]].baseline
    yield {"Case": result["case"], baseline: _shown(values[baseline])} | _ratios_to(baseline, values)


def _front_end_rows(result: Result, run: Run) -> Iterator[Row]:
    values, baseline = result["values"], SUITES[result["suite"]].baseline
    for name, value in values.items():
        yield {"Front end": name, "Time": _shown(value), f"Time / {baseline}": f"{value / values[baseline]:.1f}"}


def _figure_rows(result: Result, run: Run) -> Iterator[Row]:
    unit = SUITES[result["suite"]].unit
    yield {"Case": result["case"]} | {name: _shown(value, unit) for name, value in result["values"].items()}


# The suites that are not named here have `_peer_rows`, and make up the summary.
_ROWS = {
    "TrainingStep": _step_rows,
    "Models": _peer_rows,
    "Vision": _peer_rows,
    "VisionShapes": _peer_rows,
    "GroupBys": _peer_rows,
    "Skipping": _variation_rows,
    "Notebook": _figure_rows,
    "SparseGradients": _peer_rows,
    "Variations": _variation_rows,
    "Cliffs": _variation_rows,
    "Threads": _figure_rows,
    "Growth": _figure_rows,
    "ExactSums": _variation_rows,
    "OutOfCore": _variation_rows,
    "TinyCalls": _front_end_rows,
    "Memory": _figure_rows,
    "FirstCall": _figure_rows,
}


def _ratios_to(baseline: str, values: dict[str, float]) -> Row:
    return {name: f"{value / values[baseline]:.2f}" for name, value in values.items() if name != baseline}


def _shown(value: float, unit: str = "seconds") -> str:
    if unit == "bytes":
        return f"{value / 1e6:.1f} MB"
    return f"{value:.2f} s" if value >= 1 else f"{value * 1e3:.1f} ms" if value >= 2e-3 else f"{value * 1e6:.0f} µs"


def _table(rows: Iterable[Row]) -> str:
    rows = list(rows)
    columns = list(dict.fromkeys(itertools.chain(*rows)))
    lines = [columns, ["---"] * len(columns), *([row.get(column, "") for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def compare(old: Run, new: Run, threshold: float) -> tuple[str, int]:
    """Return a table of the figures in both runs, and how many grew by more than `threshold` times."""
    for field in ("device", "scale"):
        if old[field] != new[field]:
            raise SystemExit(f"the runs cannot be compared: one has the {field} {old[field]}, the other {new[field]}")
    before, after = _figures(old), _figures(new)
    changes = {name: after[name] / before[name] for name in after if before.get(name)}
    if not changes:
        raise SystemExit("the runs have no benchmark in common")
    rows = (
        {
            "Benchmark": name,
            "New / old": f"{change:.2f}",
            "Verdict": "REGRESSION" if change > threshold else "better" if change < 1 / threshold else "",
        }
        for name, change in changes.items()
    )
    gone = "".join(f"\n\nMissing from the new run: {name}." for name in before if name not in after)
    return _table(rows) + gone, sum(change > threshold for change in changes.values())


def _figures(run: Run) -> dict[str, float]:
    """Return segred's figures, lower being better."""
    return {
        f"{result['suite']}: {result['case']}{f', {name}' * (name != OURS)}": value
        for result in run["results"]
        for name, value in result["values"].items()
        if name == OURS or (OURS not in result["values"] and name not in _NOT_OURS)
    }
