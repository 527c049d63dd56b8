"""Prints each measurement as a Markdown table."""

import argparse
import importlib
import importlib.metadata
import os
import platform
from collections.abc import Iterable

PARTS = ("speed", "matmul", "crop", "training", "tiny", "scratch", "crop_scratch", "first_call")
LIBRARIES = ("numpy", "numba", "scipy", "jax", "torch", "tensorflow-cpu")


def print_table(rows: Iterable[dict[str, str]]) -> None:
    for number, row in enumerate(rows):
        if not number:
            print("|", " | ".join(row), "|\n|" + " --- |" * len(row))
        print("|", " | ".join(row.values()), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    only = parser.parse_args().only
    versions = (f"{name} {importlib.metadata.version(name)}" for name in LIBRARIES)
    print(f"{platform.machine()}, {os.cpu_count()} CPUs, Python {platform.python_version()},", ", ".join(versions))
    for part in [only] if only else PARTS:
        module = importlib.import_module(f"bench.{part}")
        print(f"\n{module.__doc__}\n")
        print_table(module.measure())


main()
