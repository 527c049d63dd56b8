"""Compiles native code into a cache keyed by content, which concurrent processes can share."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

NATIVE = Path(__file__).resolve().parent / "native"
_COMMON = ["-shared", "-fPIC", "-pipe", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fwrapv"]


def cache() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("VGPU_CACHE") or home / "vgpu").resolve()


@functools.cache
def _headers() -> str:
    return "".join(path.read_text() for path in sorted(NATIVE.glob("*.h")))


@functools.cache
def _cpu_flags() -> list[str]:
    return ["-mfma"] if "fma" in Path("/proc/cpuinfo").read_text().split() else []


def _compile(name: str, compiler: str, flags: list[str], source: str) -> Path:
    """Returns the library built from `source`, which is kept beside it."""
    key = hashlib.sha256("\0".join([compiler, *_COMMON, *flags, _headers(), source]).encode()).hexdigest()
    folder = cache() / f"{name.split('.')[0]}-{key[:24]}"
    library = folder / name
    if library.exists():
        return library
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock, tempfile.TemporaryDirectory(dir=folder) as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            text, output = folder / "source.c", Path(scratch) / name
            text.write_text(source)
            command = [compiler, str(text), f"-I{NATIVE}", *_COMMON, *flags, "-o", str(output)]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                raise RuntimeError(f"vgpu: {compiler} failed on {text}:\n{result.stderr[:4000]}")
            output.rename(library)
    return library


def runtime_library() -> Path:
    source = "".join(path.read_text() for path in sorted(NATIVE.glob("*.cpp")))
    flags = ["-std=c++20", "-O2", "-fvisibility=hidden", "-Wl,-Bsymbolic-functions", *_cpu_flags()]
    return _compile("runtime.so", "g++", flags, source)


def kernel_library(source: str) -> Path:
    flags = ["-O1", "-fno-plt", "-Werror=implicit-function-declaration", "-lm", *_cpu_flags()]
    return _compile("kernel.so", "gcc", flags, source)


def driver_folder(functions: Iterable[str]) -> Path:
    """Returns a folder that holds the stand-in driver under both of its names."""
    source = (NATIVE / "libcuda.c").read_text() + "".join(f"ENTRY({name})\n" for name in sorted(functions))
    library = _compile("libcuda.so.1", "gcc", ["-O1", "-Wl,-soname,libcuda.so.1", "-ldl"], source)
    with contextlib.suppress(FileExistsError):
        library.with_name("libcuda.so").symlink_to(library.name)
    return library.parent


def cudart_library() -> Path:
    return _compile("vgpu-cudart.so", "gcc", ["-O1", "-ldl"], (NATIVE / "cudart.c").read_text())
