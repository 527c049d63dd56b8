"""The disk cache of kernels never gives the wrong code, and whatever goes wrong with it costs only a compile."""

import compileall
import copy
import os
import platform
import re
import shutil
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import pytest
from processes import python

import segred
from segred._codegen.digest import digest

PLACES = ["np.asarray", pytest.param("segred.cuda.to_device", marks=pytest.mark.cuda)]


def gather(folder, before="", place="np.asarray", **variables):
    """Run a call of one kernel in a new process. Return its result, and how often that was saved and loaded."""
    code = f"""
        import numpy as np, segred
        print(segred.to_numpy(segred.gather({place}([3.0, 4.0]), [1, 7], validate=False)))
    """
    printed = python(before, code, **{"NUMBA_CACHE_DIR": str(folder), "NUMBA_DEBUG_CACHE": "1"} | variables)
    return printed.splitlines()[-1], *(len(re.findall(f"data {verb}.*gather", printed)) for verb in ("saved", "loaded"))


COMPILED, LOADED, UNCACHED = ("[4. 0.]", 1, 0), ("[4. 0.]", 0, 1), ("[4. 0.]", 0, 0)


def copy_package(source):
    shutil.copytree(Path(segred.__file__).parent, source / "segred", ignore=shutil.ignore_patterns("__pycache__"))
    return f"import sys; sys.path.insert(0, {str(source)!r}); sys.dont_write_bytecode = True"


def edit(source, old, new):
    """Replace text in every file that has it."""
    paths = [path for path in source.rglob("*.py") if old in path.read_text("utf-8")]
    assert paths, old
    for path in paths:
        path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")


@pytest.mark.parametrize("place", PLACES)
def test_a_damaged_file_is_compiled_again(tmp_path, place):
    assert gather(tmp_path, place=place) == COMPILED
    (path,) = tmp_path.rglob("gather*")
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
    first, _ = tmp_path.rglob("gather*")
    first.unlink()
    assert sorted(map(on, processors)) == [LOADED, COMPILED]


def test_a_zip_that_is_upgraded_runs_its_new_code(tmp_path):
    source, home = tmp_path / "source", tmp_path / "home"
    copy_package(source)

    def from_zip(home):
        archive = shutil.make_archive(tmp_path / "packed", "zip", source)
        return gather("", f"import sys; sys.path.insert(0, {archive!r})", HOME=str(home), XDG_CACHE_HOME=str(home))

    assert [from_zip(home), from_zip(home)] == [COMPILED, LOADED]
    assert from_zip(tmp_path / "packed.zip" / "no folder") == UNCACHED
    # The kernel's own file stays the same.
    edit(source, "row.like(-1), row)", "row.like(0), row)")
    assert from_zip(home) == ("[4. 3.]", 1, 0)


@pytest.mark.parametrize("place", PLACES)
def test_edits_that_a_kernel_does_not_reach_keep_it(tmp_path, place):
    source, folder = tmp_path / "source", tmp_path / "cache"
    before = copy_package(source)
    assert gather(folder, before, place, PYTHONHASHSEED="1") == COMPILED
    edit(source, "\nimport functools\n", "\n# A comment.\n\nimport functools\n")
    edit(source, "Copies selected rows", "Copies rows")
    for header in ("out: Memory, stretch: Vec) -> Vec:\n", "pieces: int, flag: Pointer) -> None:\n"):
        edit(source, header, header + '        """A docstring for the kernel itself."""\n')
    edit(source, "Multiply floats in a way", "Multiply in a way")  # a method's docstring
    edit(source, "length = params.shape[axis]", "length = int(params.shape[axis])")  # the public function
    edit(source, "2 * out.nbytes", "3 * out.nbytes")  # the launchers
    edit(source, "compiled.threads * tuning.gather_batch", "tuning.gather_batch * compiled.threads")
    edit(source, "end - origin > RUN", "end - origin >= RUN")  # another kernel
    assert gather(folder, before, place, PYTHONHASHSEED="2") == LOADED


@pytest.mark.parametrize("place", PLACES)
def test_edits_that_a_kernel_reaches_compile_it_again(tmp_path, place):
    source, folder = tmp_path / "source", tmp_path / "cache"
    before = copy_package(source)
    assert gather(folder, before, place) == COMPILED
    edit(source, "_MOST_BYTES_AHEAD = 16,", "_MOST_BYTES_AHEAD = 8,")
    edit(source, "gather_batch: int = 4", "gather_batch: int = 2")
    assert gather(folder, before, place) == COMPILED
    edit(source, "super().__init__(manager, kind, kind.vector)", "super().__init__(manager, kind, be_type=kind.vector)")
    edit(source, "speed_level=2", "speed_level=1")
    assert gather(folder, before, place) == COMPILED
    edit(source, 'self._compare(">=", other)', 'self._compare(">=", self.like(other) - 1)')  # row 1 is now out of range
    assert gather(folder, before, place) == ("[0. 0.]", 1, 0)


def test_compiled_files_alone_load_what_the_source_compiled(tmp_path):
    source = tmp_path / "source"
    before = copy_package(source)
    assert gather(tmp_path, before) == COMPILED
    compileall.compile_dir(source, quiet=1, legacy=True)
    for path in source.rglob("*.py"):
        path.unlink()
    assert gather(tmp_path, before) == LOADED


RULES = """
    LIMIT = 1
    def used(): return LIMIT
    def by_string(): return "string"
    def unused(): return "unused"
"""
KERNEL = """
    import dataclasses, functools, typing, numba, numpy as np
    from numba.extending import intrinsic
    from segred._codegen.binding import namespace

    class Record(typing.NamedTuple):
        field: int = 2
    class Base:
        def inherited(self): return "inherited"
    @dataclasses.dataclass
    class Vector(Base):
        "Documented."
        scale: float
        @property
        def size(self): return "property"
        @classmethod
        def make(cls): return "classmethod"
    class Model:
        def lower(self): return "model"

    @intrinsic
    def instruction(context): return "intrinsic"
    @numba.njit(fastmath=False)
    def step(): return "dispatcher"
    @functools.cache
    def cached(): return "cached"
    def tool(): return "tool"
    def spare(): return "spare"

    TABLE = {"a": lambda: "table", "b": functools.partial(max, 3), "c": np.dtype("int8"), "d": np.arange(5000)}
    def build(width, ops):
        def kernel(record: Record, default=4, *, keyword=5):
            inner = lambda: rules.used() + getattr(rules, "by_string")()
            return inner, width, ops.tool, TABLE, instruction, step, cached, Vector(0.0), record in {"x", "y"}, VECTOR
        return kernel
    VECTOR = Vector(0.5)
    kernel = build(6, namespace(tool, spare))
"""


def made_up(old="", new=""):
    """Return a module that passes for one of segred's, after an edit."""
    assert old in RULES + KERNEL
    rules, module = ModuleType("segred.rules"), ModuleType("segred.kernels")
    module.rules = rules
    for each, text in ((rules, RULES), (module, KERNEL)):
        exec(textwrap.dedent(text.replace(old, new)), vars(each))
    return module


def key(module):
    return digest(module.kernel, [{module.Vector: module.Model}])


REACHED = [
    *((f'"{word}"', '"other"') for word in "string inherited property classmethod model intrinsic".split()),
    *((f'"{word}"', '"other"') for word in "dispatcher cached tool table y".split()),
    ("LIMIT = 1", "LIMIT = 1.0"),
    ("field: int = 2", "other: int = 2"),
    ("field: int = 2", "field: tuple[int, int] = 2"),
    ("fastmath=False", "fastmath=True"),
    ("max, 3", "min, 3"),
    ("int8", "uint8"),
    ("np.arange(5000)", "np.where(np.arange(5000) == 2500, 0, np.arange(5000))"),
    ("default=4", "default=0"),
    ("keyword=5", "keyword=0"),
    ("build(6", "build(0"),
    ("Vector(0.0)", "Vector(-0.0)"),
    ("Vector(0.5)", "Vector(1.5)"),
    ("used() +", "used() -"),
]


@pytest.mark.parametrize(("old", "new"), REACHED)
def test_the_key_covers_what_a_kernel_reaches(old, new):
    assert key(made_up(old, new)) != key(made_up())


@pytest.mark.parametrize("word", ["unused", "spare", "Documented."])
def test_the_key_leaves_out_the_rest(word):
    assert key(made_up(f'"{word}"', '"other"')) == key(made_up())


def test_use_does_not_change_the_key():
    module = made_up()
    before = key(module)
    module.cached(), module.step(), copy.copy(module.VECTOR), module.Base.__annotations__
    assert key(module) == before
