"""`enable` sends PyTorch's own scatters and vision operators to segred's ordered kernels.

Importing this also registers segred's operators with PyTorch, and lets `torch.load` read `Segments`, `CSR` and `COO`. A
process that loads an exported program or an AOTInductor package needs that. Any other gets it with its first tensor.
"""

import torch

from segred._ops.segments import Segments
from segred._ops.sparse.matrices import COO, CSR
from segred.torch import _adapter  # noqa: F401  (it enters itself)
from segred.torch._aten.switch import disable, enable

__all__ = ["disable", "enable"]

torch.serialization.add_safe_globals([Segments, CSR, COO])
