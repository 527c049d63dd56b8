"""PyTorch's OpenMP threads. They spin for a while after each operator, so others would have to compete with them."""

import functools
import os
import sys
from pathlib import Path

import torch

from segred.torch._internals import openmp_parallel

_FORKED_WITHOUT_EXEC, _FLAGS_FIELD = 0x40, 6


class OpenMpTeam:
    def size(self) -> int:
        return torch.get_num_threads()

    def is_ready(self) -> bool:
        return self.size() > 1 and not _is_forked(os.getpid())

    def run(self, function: int, argument: int) -> None:
        openmp_parallel()(function, argument, 0, 0)  # a team of another size would end threads, or start them


@functools.lru_cache(1)
def _is_forked(process: int) -> bool:
    """OpenMP hangs in a forked child. Only the kernel knows of a fork that came before segred was imported."""
    return bool(
        int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[_FLAGS_FIELD]) & _FORKED_WITHOUT_EXEC
    )


TEAM = OpenMpTeam() if sys.platform == "linux" and torch.backends.openmp.is_available() else None
