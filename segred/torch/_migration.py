"""Reads the primitives in programs of format 1, which are Python literals: tuples of a kind and its fields in order."""

import ast
import functools
import json
import re
from typing import Any

_SAMPLED = "boxes sampling deterministic"
# Each kind's name in today's format, and its fields' names there.
_KINDS = {
    "Reduce": ("reduce", "operation data weights rows by axis dtype deterministic fill"),
    "Gather": ("gather", "data weights rows axis dtype deterministic"),
    "RowDot": ("row dot", "left right left_rows right_rows axis rank deterministic destined"),
    "Others": ("exclusive product", "data tangents by axis"),
    "Statistic": ("statistic", "operation data by axis dtype deterministic ddof spreads"),
    "Center": ("center", "x shares by axis dtype deterministic transposed masks"),
    "Map": ("map", "rule x y shape dtype"),
    "Collapse": ("collapse", "x shape dtype exact"),
    "Crop": ("crop", f"image {_SAMPLED} fill first second"),
    "ImageGradient": ("image gradient", f"grads {_SAMPLED} first second"),
    "BoxGradient": ("box gradient", f"grads image {_SAMPLED} first"),
    "Sampling": ("sampling", "images crop_size image_shape nearest"),
    "Keep": ("keep", "all_ids"),
    "Group": ("group", "by may_skip_order"),
    "Sort": ("sort", "by other"),
    "Members": ("offsets to ids", "by"),
    "Unique": ("unique", "by grouped dtype"),
    "Index": (
        "",
        "argument shape bound values offsets order sorted_rows trusted "
        "validate may_drop may_exceed ascending advice least count",
    ),
}


def upgraded(form: str) -> str:
    """Return a primitive's form in today's format. Its arrays and sizes keep their numbers."""
    return _from_format_1(form) if form[0] == "(" else form


@functools.lru_cache(1024)
def _from_format_1(text: str) -> str:
    return json.dumps({"format": 2} | _translated(ast.literal_eval(text)))


def _translated(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    kind, *parts = value
    if kind in ("array", "size", "dtype"):
        return {kind: parts[0]}
    if kind == "tuple":
        return list(map(_translated, parts))
    name, names = _KINDS[kind]
    fields = dict(zip(names.split(), map(_translated, parts), strict=False))
    if kind == "Index":
        return _ids(fields)
    if kind == "Collapse":
        fields["deterministic"] = "exact" if fields.pop("exact") else True
    return {"is": name} | fields | ({"axis": 0} if kind == "Group" else {})


def _ids(index: dict[str, Any]) -> dict[str, Any]:
    def only(names: str) -> dict[str, Any]:
        return {name: index[name] for name in names.split()}

    # Errors are now worded from the name of the public function.
    function = "bincount" if index["count"] == "length" else ""
    if advice := re.search(r"unsorted_(\w+)", index["advice"]):
        function = "sparse_" * ("indices" in index["advice"]) + advice[1]
    rule = {"is": "rule", "function": function} | only("argument validate may_drop may_exceed ascending")
    if index["offsets"] is None:
        return {"is": "ids", "rule": rule} | only("values bound least")
    return {"is": "grouped ids", "rule": rule} | only("shape offsets order values sorted_rows trusted")
