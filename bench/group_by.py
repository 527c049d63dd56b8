"""Group-bys of a column with missing values, beside the libraries that analysts use. Each is given ready codes."""

import functools
import importlib
import importlib.util
from dataclasses import dataclass
from typing import Any

import numpy as np

import segred

from .cases import Case, abbreviated
from .peers import OURS, Call

PLAIN, SKIPPING = "plain", "skipna"
_PEERS = {"pandas": "pandas", "numbagg": "numbagg", "numpy-groupies": "numpy_groupies"}
NAMES = OURS, *_PEERS


@dataclass(frozen=True)
class GroupBy(Case):
    operation: str
    rows: int
    groups: int
    sizes = ("rows", "groups")
    grows = "rows"

    @property
    def name(self) -> str:
        return f"{self.operation} of {abbreviated(self.rows)} float64 in {abbreviated(self.groups)} groups, 10% NaN"

    def build(self, rng: np.random.Generator) -> tuple[Any, ...]:
        values = np.where(rng.random(self.rows) < 0.1, np.nan, rng.random(self.rows))
        return values, rng.integers(0, self.groups, self.rows)


def _cases(operations: str) -> list[GroupBy]:
    return [GroupBy(each, 10_000_000, groups) for each in operations.split() for groups in (1000, 1_000_000)]


CASES, SKIPPING_CASES = _cases("mean std cumsum"), _cases("sum mean max std cumsum")


def _ours(case: GroupBy, values: Any, codes: Any, skipna: bool) -> Call:
    options = {"mean": {"fill_value": np.nan}, "std": {"fill_value": np.nan, "ddof": 1}}.get(case.operation, {})
    function = getattr(segred, f"unsorted_segment_{case.operation}")
    return functools.partial(function, values, codes, case.groups, skipna=skipna, **options)


def prepare_skipping(case: GroupBy, device: str, name: str) -> Call:
    """The plain reduction gets a column with nothing missing."""
    values, codes = case.inputs()
    return _ours(case, values if name == SKIPPING else np.nan_to_num(values), codes, name == SKIPPING)


def prepare(case: GroupBy, device: str, name: str) -> Call:
    (values, codes), operation = case.inputs(), case.operation
    if name == OURS:
        return _ours(case, values, codes, skipna=True)
    if not importlib.util.find_spec(_PEERS[name]) or (name, operation) == ("numbagg", "cumsum"):
        raise NotImplementedError(f"{name} is not installed, or has no such operation")
    library = importlib.import_module(_PEERS[name])
    if name == "pandas":
        groups = library.Series(values).groupby(
            library.Categorical.from_codes(codes, range(case.groups)), observed=False
        )
        return lambda: getattr(groups, operation)().to_numpy()
    if name == "numbagg":
        return functools.partial(getattr(library, f"group_nan{operation}"), values, codes, num_labels=case.groups)
    options = {"ddof": 1} if operation == "std" else {}
    return functools.partial(library.aggregate_nb, codes, values, f"nan{operation}", case.groups, np.nan, **options)
