"""Says what segred finds on this machine, and checks that each device gives the pinned bits."""

import argparse
import importlib.metadata
import platform
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import segred
from segred._core.settings import OTHERS, SEGMENTS, default_with_source, thread_limit
from segred.cpu._threads import usable_cpus
from segred.testing._pinned import FAMILIES, inputs

_LIBRARIES = "numpy numba numba-cuda llvmlite ml_dtypes scipy torch jax cupy cupy-cuda12x cupy-cuda13x dask"


def _describe_settings() -> bool:
    try:
        for title, kind in (("segment functions", SEGMENTS), ("other functions", OTHERS)):
            flag, source = default_with_source(kind)
            print(f"Determinism of {title}: {'on' if flag else 'off'}, from {source}")
        print(f"CPU: {platform.machine()}, up to {thread_limit() or usable_cpus()} threads")
    except ValueError as error:
        print(f"FAILED: {error}")
        return False
    return True


def _gpus() -> dict[str, Any]:
    """Return each GPU's name, with a context in which it is current."""
    try:
        segred.cuda.to_device([0])
    except (ImportError, RuntimeError) as error:
        print(f"CUDA: unavailable. {error}")
        return {}
    from segred.cuda._numba import cuda

    gpus = {f"GPU {gpu.id}": gpu for gpu in cuda.gpus}
    for title, gpu in gpus.items():
        print(f"{title}: {gpu.name}, compute capability {'.'.join(map(str, gpu.compute_capability))}")
    return gpus


def _check(device: str, put: Callable[[Any], Any]) -> int:
    failures = 0
    for name, family in FAMILIES.items():
        try:
            found = family.found(inputs(put))
            verdict = "ok" if found == family.pinned else f"MISMATCH: {found} in place of {family.pinned}"
        except Exception as error:  # a bug report should show every family
            verdict = f"FAILED: {type(error).__name__}: {error}"
        failures += verdict != "ok"
        print(f"{device}, {name}: {verdict}", flush=True)
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m segred", description=__doc__)
    parser.add_argument("--require-cuda", action="store_true", help="fail if no GPU can be used")
    requires_cuda = parser.parse_args().require_cuda

    installed = ((name, each) for name in _LIBRARIES.split() for each in importlib.metadata.distributions(name=name))
    print(f"segred {segred.__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(", ".join(dict.fromkeys(f"{name} {each.version}" for name, each in installed)))
    is_sound, gpus = _describe_settings(), _gpus()
    if not is_sound or (requires_cuda and not gpus):
        return 1

    print("\nChecking fingerprints. The first run compiles the kernels, which can take a minute.", flush=True)
    failures = _check("CPU", np.asarray)
    for title, gpu in gpus.items():
        with gpu:
            failures += _check(title, segred.cuda.to_device)
    print(f"{failures} checks failed." if failures else "All fingerprints match.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
