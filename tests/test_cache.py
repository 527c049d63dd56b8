"""The disk cache of kernels never gives the wrong code, and whatever goes wrong with it costs only a compile."""

import os
import platform
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from processes import python

import segred

PLACES = ["np.asarray", pytest.param("segred.cuda.to_device", marks=pytest.mark.cuda)]


def gather(folder, before="", place="np.asarray", **variables):
    """Run a call of one kernel in a new process. Return its result, and how many kernels were saved and loaded."""
    code = f"""
        import numpy as np, segred
        print(segred.to_numpy(segred.gather({place}([3.0, 4.0]), [1, 7], validate=False)))
    """
    printed = python(before, code, **{"NUMBA_CACHE_DIR": str(folder), "NUMBA_DEBUG_CACHE": "1"} | variables)
    return printed.splitlines()[-1], printed.count("data saved"), printed.count("data loaded")


COMPILED, LOADED, UNCACHED = ("[4. 0.]", 1, 0), ("[4. 0.]", 0, 1), ("[4. 0.]", 0, 0)


@pytest.mark.parametrize("place", PLACES)
def test_a_damaged_file_is_compiled_again(tmp_path, place):
    assert gather(tmp_path, place=place) == COMPILED
    (path,) = (each for each in tmp_path.rglob("*") if each.is_file())
    whole = path.read_bytes()
    for damaged in (b"", whole[:-999] + bytes(999)):
        path.write_bytes(damaged)
        assert gather(tmp_path, place=place) == COMPILED
    assert gather(tmp_path, place=place) == LOADED


@pytest.mark.skipif(os.name != "posix", reason="limits the size of files")
def test_a_full_disk_leaves_nothing_behind(tmp_path):
    assert gather(tmp_path, "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))") == UNCACHED
    assert not [each for each in tmp_path.rglob("*") if each.is_file()]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
def test_two_kinds_of_processor_that_start_together_share_no_file(tmp_path):
    def on(processor):
        return gather(tmp_path, **processor)

    processors = {}, {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""}
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(on, processors)) == [COMPILED] * 2
    first, _ = (each for each in tmp_path.rglob("*") if each.is_file())
    first.unlink()
    assert sorted(map(on, processors)) == [LOADED, COMPILED]


def test_a_zip_that_is_upgraded_runs_its_new_code(tmp_path):
    source, home = tmp_path / "source", tmp_path / "home"
    shutil.copytree(Path(segred.__file__).parent, source / "segred", ignore=shutil.ignore_patterns("__pycache__"))

    def from_zip(home):
        archive = shutil.make_archive(tmp_path / "packed", "zip", source)
        return gather("", f"import sys; sys.path.insert(0, {archive!r})", HOME=str(home), XDG_CACHE_HOME=str(home))

    assert [from_zip(home), from_zip(home)] == [COMPILED, LOADED]
    assert from_zip(tmp_path / "packed.zip" / "no folder") == UNCACHED
    # The kernel's own file stays the same.
    rules = source / "segred" / "_codegen" / "toolkits.py"
    rules.write_text(rules.read_text().replace("row.like(-1), row)", "row.like(0), row)"))
    assert from_zip(home) == ("[4. 3.]", 1, 0)
