"""Turns result files into Markdown tables, and compares two of them."""

import itertools
import statistics
from collections.abc import Iterable, Iterator
from typing import Any

from .peers import OURS, PEERS

Run = dict[str, Any]
Result = dict[str, Any]

_NOT_FLOAT32 = "float64", "float16"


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
    for suite, results in itertools.groupby(run["results"], lambda result: result["suite"]):
        yield f"### {suite}"
        yield _table(_ROWS.get(suite, _race_rows)(list(results), run))
    ratios = {each["case"]: peer[1] for each in run["results"] if (peer := best_peer(each))}
    ratios = {case: ratio for case, ratio in ratios.items() if not any(name in case for name in _NOT_FLOAT32)}
    # No peer has the sort that a Segments holds, so those cases count apart.
    for grouped, kind in ((False, "float32 cases"), (True, "more with a Segments")):
        if some := {case: ratio for case, ratio in ratios.items() if ("Segments" in case) == grouped}:
            worst, mean = min(some, key=some.__getitem__), statistics.geometric_mean(some.values())
            yield f"Over {len(some)} {kind}: geometric mean {mean:.2f}, lowest {some[worst]:.2f} ({worst})."
    took_part = {name for result in run["results"] for name in result["values"]}
    if ratios and (absent := [name for name in PEERS[run["device"]] if name not in took_part]):
        yield f"These peers were missing, or had none of these operations: {', '.join(absent)}."
    for result in run["results"]:
        yield from (f"Left out of {result['case']}: {name}, since {why}." for name, why in result["failures"].items())
    yield from (f"Not run, for lack of time: {name}." for name in run["skipped"])
    yield from (f"Failed: {error}" for error in run["errors"])


def _race_rows(results: list[Result], run: Run) -> Iterator[dict[str, str]]:
    for result in results:
        values, peer = result["values"], best_peer(result)
        yield {
            "Case": result["case"],
            OURS: _shown(values[OURS]),
            "Share of copy bandwidth": f"{result['floor'] / values[OURS] / run['copy_bandwidth']:.0%}",
            "Best peer": peer[0] if peer else "",
            "Its time / segred's": f"{peer[1]:.2f}" if peer else "",
        } | {
            name: f"{value / values[OURS]:.2f}"
            for name, value in values.items()
            if run["device"] == "cuda" and name != OURS
        }


def _variation_rows(results: list[Result], run: Run) -> Iterator[dict[str, str]]:
    for result in results:
        (first, usual), *others = result["values"].items()
        yield {"Case": result["case"], first: _shown(usual)} | {name: f"{value / usual:.2f}" for name, value in others}


def _tiny_rows(results: list[Result], run: Run) -> Iterator[dict[str, str]]:
    (first, usual), *others = results[0]["values"].items()
    return (
        {"Front end": name, "Time": _shown(value), f"Time / {first}": f"{value / usual:.1f}"}
        for name, value in [(first, usual), *others]
    )


def _tracked_rows(results: list[Result], run: Run) -> Iterator[dict[str, str]]:
    for case, methods in itertools.groupby(results, lambda result: result["case"]):
        yield {"Case": case} | {_title(each["method"]): _shown(each["values"][OURS], each["unit"]) for each in methods}


_ROWS = {
    "Variations": _variation_rows,
    "ExactSums": _variation_rows,
    "OutOfCore": _variation_rows,
    "TinyCalls": _tiny_rows,
    "Memory": _tracked_rows,
    "FirstCall": _tracked_rows,
}


def _title(method: str) -> str:
    return (
        "Peak, with the result"
        if method == "peakmem_call"
        else method.removeprefix("track_").replace("_", " ").capitalize()
    )


def _shown(value: float, unit: str = "seconds") -> str:
    if unit == "bytes":
        return f"{value / 1e6:.1f} MB"
    return f"{value:.2f} s" if value >= 1 else f"{value * 1e3:.1f} ms" if value >= 2e-3 else f"{value * 1e6:.0f} µs"


def _table(rows: Iterable[dict[str, str]]) -> str:
    rows = list(rows)
    columns = list(dict.fromkeys(itertools.chain(*rows)))
    lines = [columns, ["---"] * len(columns), *([row.get(column, "") for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def compare(old: Run, new: Run, threshold: float) -> tuple[str, int]:
    """Return a table of the figures in both runs, and how many grew by more than `threshold` times."""
    for field in ("device", "scale"):
        if old[field] != new[field]:
            raise SystemExit(
                f"the runs cannot be compared: one has the {field} {old[field]}, and the other {new[field]}"
            )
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
        f"{result['suite']}.{result['method']}: {result['case']}{f', {name}' * (name != OURS)}": value
        for result in run["results"]
        for name, value in result["values"].items()
        if name == OURS or (OURS not in result["values"] and name != "np.add.at")
    }
