"""The rules of the three crop primitives."""

from typing import Any, TypeAlias

from segred._dispatch import apply
from segred._gradients.steps import (
    Chain,
    chain_of,
    fitted,
    itself,
    needs_operand,
    transpose,
)
from segred._primitives.calls import Operand, Spec
from segred._primitives.crop import BoxGradient, Crop, ImageGradient

_Call: TypeAlias = Crop | ImageGradient | BoxGradient


@needs_operand.register(_Call)
def _(call: Any, field: str) -> bool:
    return field == "boxes"


@chain_of.register(_Call)
def _(call: Any, field: str, result: Operand) -> Chain:
    call = call._replace(fill=0) if isinstance(call, Crop) else call
    if field != "boxes":
        return itself(call, field)
    # Between pixels a sample is bilinear in its place, so its third derivative is 0. A nearest one is constant.
    free = [name for name in ("first", "second") if getattr(call, name, ...) is None]
    return [(call._replace(**{free[0]: Spec.of(call.boxes)}), free[0])] if free and not call.sampling.nearest else None


@transpose.register(_Call)
def _(call: Any, field: str, cotangent: Operand) -> Operand:
    # The three are faces of one sum over grads, an image and directions. The cotangent fills in the call's own face.
    own = {Crop: "grads", ImageGradient: "image", BoxGradient: "second"}[type(call)]
    known = {name: each for name, each in (call._asdict() | {own: cotangent}).items() if name != field}
    directions = [known[name] for name in ("first", "second") if known.get(name) is not None]
    shared = call.boxes, call.sampling, call.deterministic
    if field == "grads":
        gradient = apply(Crop(known["image"], *shared, 0, *directions))
    elif field == "image":
        gradient = apply(ImageGradient(known["grads"], *shared, *directions))
    else:
        gradient = apply(BoxGradient(known["grads"], known["image"], *shared, *directions))
    return fitted(gradient, getattr(call, field))
