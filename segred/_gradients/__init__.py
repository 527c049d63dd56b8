"""The one registry of gradient rules, written in the primitives. It serves `vjp`, PyTorch and JAX alike.

A rule gives the derivative for one operand as a chain of linear steps. Forward mode takes the steps in order, and
reverse mode takes their transposes backwards, so every front end computes the same bits. A transpose does not
conjugate, which is JAX's convention. The steps are primitives too, and so can be differentiated in turn.
"""

from segred._gradients import crop, pointwise, statistics, sums  # noqa: F401  (they register their rules)
from segred._gradients.steps import add, needs_operand, needs_result, pullback, pushforward, transpose, unchecked

__all__ = ["add", "needs_operand", "needs_result", "pullback", "pushforward", "transpose", "unchecked"]
