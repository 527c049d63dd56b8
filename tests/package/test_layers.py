"""Imports go only downwards, those inside functions included."""

import ast
import graphlib
from pathlib import Path

import pytest

import segred

PACKAGE = Path(segred.__file__).parent
LAYERS = {"_core": 1, "_codegen": 2, "cpu": 3, "cuda": 3, "_runtime": 4, "_ops": 5, "_interop": 6, "torch": 6}
TOP = 7  # all else, and the public functions in cuda/__init__.py
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def place_of(module):
    folder = (*module.split("."), "")[1]
    return (TOP, "") if module == "segred.cuda" or folder not in LAYERS else (LAYERS[folder], folder)


def imports_in(source):
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape this test"
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in inner}
    return found & MODULES.keys()


def upward_imports(module, source):
    own = place_of(module)
    return {each for each in imports_in(source) if place_of(each) != own and place_of(each)[0] >= own[0]}


def test_imports_go_only_downwards():
    found = {module: upward_imports(module, path.read_text()) for module, path in MODULES.items()}
    assert {module: upward for module, upward in found.items() if upward} == {}


def test_no_import_closes_a_cycle():
    graph = {module: imports_in(path.read_text()) for module, path in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


@pytest.mark.parametrize("statement", ["from segred._ops import crop", "import segred.cuda._sort", "import segred"])
def test_a_wrong_import_inside_a_function_is_found(statement):
    assert upward_imports("segred.cpu._fold", f"def launch():\n    {statement}")
