"""Every example in the docstrings, the manual and examples/ runs."""

import doctest
import importlib
import inspect
import operator
import re
from pathlib import Path

import numpy as np
import pytest
from processes import python

import segred

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("segred/**/*.py"))
    if ">>>" in path.read_text()
]


def run_example(name, *arguments, hides_gpu=False, **variables):
    command = [str(ROOT / "examples" / name), *arguments]
    return python(
        "import sys; sys.modules['numba_cuda'] = None" * hides_gpu,
        f"import runpy, sys; sys.argv = {command}; runpy.run_path(sys.argv[0], run_name='__main__')",
        **variables,
    ).splitlines()


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_docstring_examples(name):
    module, runner = importlib.import_module(name), doctest.DocTestRunner()
    # The public classes name segred as their module, so the finder would pass over them.
    own = [
        each
        for key, each in vars(module).items()
        if re.search(rf"(def|class) {key}\b", Path(module.__file__).read_text())
    ]
    for each in own:
        for test in doctest.DocTestFinder().find(each, module=False, globs={"np": np, "segred": segred}):
            runner.run(test)
    assert (runner.failures, runner.tries) == (0, Path(module.__file__).read_text().count(">>> "))


def test_every_public_name_has_an_example():
    names = [getattr(space, name) for space in (segred, segred.testing) for name in space.__all__]
    assert not [each for each in names if callable(each) and ">>>" not in each.__doc__]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_and_links(page):
    text = page.read_text()
    failed, tried = doctest.testfile(str(page), module_relative=False, globs={"np": np, "segred": segred})
    assert (failed, tried) == (0, text.count(">>> "))
    assert "```python" not in text, "such a block would not be run"
    for path, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or re.search(rf"^#+ {anchor.replace('-', '.')}$", target.read_text(), re.I | re.M)


@pytest.mark.parametrize("gpu_lines", [0, pytest.param(2, marks=[pytest.mark.cuda, pytest.mark.torch])])
def test_the_demo_prints_one_hash(gpu_lines):
    lines = run_example("embedding_gradient.py", hides_gpu=not gpu_lines)
    hashes = [line.split()[-1] for line in lines if line.startswith(("  CPU", "  GPU"))]
    assert (len(hashes), len(set(hashes))) == (4 + gpu_lines, 1)


def test_the_graph_network_trains_to_one_hash():
    runs = [line.split() for line in run_example("graph_network.py", "--steps=12", hides_gpu=True) if "hash" in line]
    assert len(runs) == 4
    assert len({words[-1] for words in runs}) == 1
    assert float(runs[0][runs[0].index("accuracy") + 1].rstrip(",")) > 0.9


@pytest.mark.cuda
@pytest.mark.torch
def test_the_graph_network_trains_to_one_hash_on_a_gpu():
    # The seed orders the simulator's threads and streams. Hardware needs no help to vary them.
    runs = [run_example("graph_network.py", "--nodes=200", "--steps=4", VGPU_SEED=seed) for seed in ("1", "2")]
    assert runs == [runs[0][:1] * 2] * 2
    assert not runs[0][0].startswith("CPU")


@pytest.mark.torch
def test_the_segmentation_network_trains_to_one_hash(device):
    # The seed orders the simulator's threads and streams.
    sizes = ["--side=16", "--steps=2"] if device.name == "cuda" else ["--side=32"]
    first, second = run_example("segmentation.py", *sizes, hides_gpu=device.name == "cpu", VGPU_SEED="1")
    assert first == second
    assert first.startswith(device.name)
    assert device.name == "cuda" or float(first.split()[2].rstrip(",")) > 0.8


def test_the_tour_runs_and_draws_its_pictures(device, monkeypatch):
    nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))
    if device.name == "cpu" and segred.cuda.is_available():
        pytest.skip("the tour would use the GPU")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    tour = nbclient.execute(nbformat.read(ROOT / "examples/tour.ipynb", 4), timeout=600)
    outputs = [output for cell in tour.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 4
    assert f"runs on the {'CPU' if device.name == 'cpu' else 'GPU'}" in outputs[0].text


def test_the_api_page_lists_every_public_signature():
    spaces = {
        "": segred,
        "cuda.": segred.cuda,
        "testing.": segred.testing,
        "torch.": pytest.importorskip("segred.torch"),
    }
    names = [prefix + name for prefix, space in spaces.items() for name in space.__all__]
    lines = set()
    for name in [*names, "Segments.from_offsets", "Segments.from_lengths", "CSR.with_values", "COO.with_values"]:
        if callable(function := operator.attrgetter(name)(segred)):
            parameters = dict(inspect.signature(function).parameters)
            shared = ("self", "deterministic", "validate") if "deterministic" in parameters else ("self",)
            own = [each.replace(annotation=each.empty) for each in parameters.values() if each.name not in shared]
            lines.add(f"{name}{inspect.Signature(own)}")
    listed = (ROOT / "docs/api.md").read_text().split("```text")[1].split("```")[0]
    assert set(filter(None, listed.splitlines())) == lines
