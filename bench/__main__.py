"""Runs segred's benchmarks, prints their tables, and writes results.json, results.md and chart.png."""

import argparse
import json
import math
import re
import sys
from pathlib import Path

from . import chart, report, runner, sweep
from .peers import PEERS

_QUICK_SCALE, _QUICK_ROUNDS = 0.02, 2


def positive(text: str) -> float:
    if not float(text) > 0:
        raise ValueError(text)
    return float(text)


def expression(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None


def saved_run(path: str) -> report.Run:
    try:
        run = json.loads(Path(path).read_text())
        list(report.tables(run))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"{path} is no file of results: {error!r}") from None
    return run


def parser() -> argparse.ArgumentParser:
    defaults, parser = runner.Settings(), argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--device", choices=list(PEERS), default=defaults.device)
    parser.add_argument("-k", "--filter", type=expression, default="", help="a case's name, or a regular expression")
    parser.add_argument("--list", action="store_true", help="print the names of the selected cases instead")
    parser.add_argument("--quick", action="store_true", help="small inputs and few rounds, to see that all runs")
    parser.add_argument("--scale", type=positive, help="multiplies every size")
    parser.add_argument("--rounds", type=positive, help=f"turns for each contestant (default {defaults.rounds})")
    parser.add_argument("--seconds", type=float, default=defaults.seconds, help="start no case after this long")
    parser.add_argument("--output", type=Path, default=Path("bench-results"), metavar="FOLDER")
    parser.add_argument("--show", type=saved_run, metavar="JSON", help="write an earlier run's report instead")
    parser.add_argument("--compare", type=saved_run, nargs=2, metavar=("OLD", "NEW"), help="fail on a regression")
    parser.add_argument("--threshold", type=float, default=1.25, help="the ratio that counts as a regression")
    parser.add_argument(
        "--sweep", type=expression, nargs="?", const="", metavar="CONSTANTS", help="time other CUDA tuning instead"
    )
    return parser


def main() -> int:
    arguments, defaults = parser().parse_args(), runner.Settings()
    if arguments.list:
        print(*runner.select(arguments.device, arguments.filter), sep="\n")
        return 0
    if arguments.compare:
        old, new = arguments.compare
        table, regressions = report.compare(old, new, arguments.threshold)
        print(f"{table}\n\n{regressions} regressions")
        return int(regressions > 0)
    scale = arguments.scale or (_QUICK_SCALE if arguments.quick else defaults.scale)
    rounds = arguments.rounds or (_QUICK_ROUNDS if arguments.quick else defaults.rounds)
    settings = runner.Settings(arguments.device, arguments.filter, scale, math.ceil(rounds), arguments.seconds)
    arguments.output.mkdir(parents=True, exist_ok=True)
    if arguments.sweep is not None:
        runner.require_gpu()
        with (arguments.output / "sweep.md").open("w") as file:
            for line in sweep.table(sweep.run(arguments.sweep, scale, settings.rounds)):
                print(line)
                print(line, file=file, flush=True)
        return 0
    run = arguments.show or runner.run(settings)
    if not arguments.show:
        (arguments.output / "results.json").write_text(json.dumps(run, indent=1) + "\n")
    text = "\n\n".join(report.tables(run)) + "\n"
    (arguments.output / "results.md").write_text(text, encoding="utf-8")
    print(text)
    chart.draw(run, arguments.output / "chart.png")
    return int(bool(run["errors"]) or not any(result["values"] for result in run["results"]))


if __name__ == "__main__":
    sys.exit(main())
