"""Gives the primitives' gradient rules to autograd and to torch.func."""

import collections
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

import torch

from segred._core.arrays import Shape
from segred._core.dtypes import DType, is_integral
from segred._core.tracing import Symbol, Untraceable
from segred._ops.pointwise import pushforward
from segred._ops.reduce.primitives import Gather, Reduce
from segred._ops.reduce.unique import on_selected_rows
from segred._runtime.adapters import Spec
from segred._runtime.autodiff import pullback
from segred._runtime.dispatch import apply_all, run_form
from segred._runtime.operands import wrap
from segred._runtime.plans import run_direct, run_keyed
from segred._runtime.primitive import batch_together, operands_in, unflatten
from segred._runtime.signatures import SIGNERS, register
from segred._runtime.tracer import Placeholder
from segred.torch import _operators
from segred.torch._internals import (
    bare_apply,
    dynamo_callback,
    hold_until_backward_ends,
    is_forward_mode_on,
    only_backends_follow,
    redispatch_below_autograd,
)
from segred.torch._migration import upgraded
from segred.torch._sparse import coalesced
from segred.torch._tensors import NUMPY_TYPES, TORCH_TYPES, device_of


class _Saving(NamedTuple):
    """What a backward pass knows of its call before it sees the sizes and the tensors."""

    form: str
    wanted: tuple[bool, ...]  # for each tensor
    unneeded: int | None  # the number of a tensor that the gradients do not read
    needs_result: bool
    unneeded_type: tuple[DType, int] | None  # its dtype and its rank
    is_ordinary: bool  # whether the gradients are real, and on their tensors' devices
    is_sparse: bool  # whether the first tensor's gradient is


def _saving(form: str, tensors: Sequence[torch.Tensor], result: torch.Tensor) -> _Saving:
    wanted = tuple(each.requires_grad for each in tensors)
    is_ordinary = not any(
        each.is_complex() or each.is_cpu != result.is_cpu for each in (result, *itertools.compress(tensors, wanted))
    )
    unneeded, needs_result, is_sparse = _what_to_save(form, wanted)
    kind = None if unneeded is None else (NUMPY_TYPES[tensors[unneeded].dtype], tensors[unneeded].ndim)
    return _Saving(form, wanted, unneeded, needs_result, kind, is_ordinary, is_sparse)


@functools.lru_cache(1024)
def _what_to_save(form: str, wanted: tuple[bool, ...]) -> tuple[int | None, bool, bool]:
    holes: Any = collections.defaultdict(lambda: None)
    call, names = unflatten(form, holes, holes), {i: name for i, name in operands_in(form).items() if wanted[i]}
    unneeded = [i for i, name in names.items() if len(names) == 1 and not call.needs_operand(name)]
    return unneeded[0] if unneeded else None, call.needs_result(), wanted[0] and call.has_sparse_gradient()


def _save(
    ctx: Any, saving: _Saving, sizes: tuple[int, ...], tensors: Sequence[torch.Tensor], result: torch.Tensor
) -> None:
    """Save no more than the gradients need, so that the rest can be freed or changed in place."""
    saved, shape = [*tensors, result if saving.needs_result else None], ()
    if saving.unneeded is not None:
        saved[saving.unneeded], shape = None, tensors[saving.unneeded].shape
    ctx.call = saving, sizes, shape, None if saving.is_ordinary else [each.device for each in tensors]
    ctx.save_for_backward(*saved)


class _Recorded(torch.autograd.Function):
    """Tells autograd of a call that has run. A `setup_context`, which only torch.func needs, would cost far more."""

    @staticmethod
    def forward(ctx: Any, call: tuple[_Saving, tuple[int, ...], torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
        saving, sizes, result = call
        _save(ctx, saving, sizes, tensors, result)
        return result

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *_gradients(ctx, cotangent)


_record = bare_apply(_Recorded)


def _is_recorded(tensors: Iterable[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def track(form: str, sizes: tuple[int, ...], arrays: Sequence[Symbol], result: Symbol) -> Symbol:
    if not _is_recorded(tensors := [each.value for each in arrays]):
        return result
    return result.trace.call(_record, (_saving(form, tensors, result.value), sizes, result), *arrays)


def run_eagerly(form: str, sizes: tuple[int, ...], *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
    """Run a flattened call of direct tensors."""
    results = run_direct(run_form, form, *sizes, *tensors)
    return (
        [_record((_saving(form, tensors, results[0]), sizes, results[0]), *tensors)]
        if _is_recorded(tensors)
        else results
    )


def _gradients(ctx: Any, cotangent: torch.Tensor) -> Sequence[torch.Tensor | None]:
    if torch.compiler.is_dynamo_compiling() or dynamo_callback():
        return _gradients_unwatched(ctx, cotangent)
    saving, sizes, shape, devices = ctx.call
    # PyTorch's gradient is the conjugate of JAX's, for the conjugate cotangent.
    tensors = cotangent if saving.is_ordinary else cotangent.conj().resolve_conj(), *ctx.saved_tensors
    key = _pullbacks, saving, *[SIGNERS[type(each)](each) for each in tensors]
    gradients = run_keyed(key, (saving, sizes, shape, *tensors), is_public=True)
    if saving.is_sparse:
        *gradients, rows = gradients
    if not saving.is_ordinary:
        gradients = [
            None if each is None else each.conj().resolve_conj().to(device)
            for each, device in zip(gradients, devices, strict=True)
        ]
    if saving.is_sparse:
        # Autograd forgets that a gradient is coalesced if it can take it over, and copies one that is still held.
        table_shape = shape if saving.unneeded == 0 else tensors[1].shape
        gradients[0] = coalesced(rows[None].to(gradients[0].device), gradients[0], table_shape)
        hold_until_backward_ends(gradients[0])
    return gradients


_gradients_unwatched = torch.compiler.disable(_gradients)


def _pullbacks(saving: _Saving, sizes: tuple[int, ...], shape: Shape, cotangent: Any, *saved: Any) -> tuple[Any, ...]:
    """Return each tensor's gradient, or None if it is not wanted. The shape is that of the unneeded one.

    For a sparse gradient return its values, and last of all its rows.
    """
    spec: Any = saving.unneeded_type and Spec(tuple(shape), saving.unneeded_type[0])
    seed, arrays = wrap(cotangent), [spec if each is None else wrap(each) for each in saved[:-1]]
    result, gradients = Spec.of(seed) if saved[-1] is None else wrap(saved[-1]), [None] * len(arrays)
    call = unflatten(saving.form, sizes, arrays).after_running(result)
    if call.has_sparse_gradient():  # the steps of its gradients have none
        call = call.replace(sparse_grad=False)
    if saving.is_sparse:
        rows, on_rows = on_selected_rows(cast(Gather | Reduce, call))
        gradients.append(rows.raw)
    for i, name in operands_in(saving.form).items():
        if saving.wanted[i] and (
            gradient := pullback(on_rows if saving.is_sparse and not i else call, result, name, seed)
        ):
            gradients[i] = gradient.raw
        elif saving.wanted[i]:
            if isinstance(cotangent, Placeholder):
                raise Untraceable("a gradient of zeros comes from PyTorch")
            gradients[i] = cotangent.new_zeros(arrays[i].shape, dtype=TORCH_TYPES[arrays[i].dtype])
    return tuple(gradients)


register(_Saving, lambda saving: saving)


class Transformable(torch.autograd.Function):
    """The operator's own autograd formula would give zeros in forward mode, and torch.func cannot use it."""

    @staticmethod
    def forward(form: str, sizes: Sequence[int], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        token = _operators.is_wrapped.set(True)
        try:
            return tuple(_operators.operator_for(form, sizes, tensors)(form, sizes, tensors))
        finally:
            _operators.is_wrapped.reset(token)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        form, sizes, *tensors = inputs
        ctx.set_materialize_grads(False)
        _save(ctx, _saving(form, tensors, output[0]), tuple(sizes), tensors, output[0])
        ctx.save_for_forward(*tensors, output[0])

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor | None, *unused: Any) -> tuple[torch.Tensor | None, ...]:
        return None, None, *([None] * len(ctx.call[0].wanted) if cotangent is None else _gradients(ctx, cotangent))

    @staticmethod
    def jvp(ctx: Any, unused_form: None, unused_sizes: None, *tangents: torch.Tensor | None) -> Any:
        ((form, *_), sizes, *_), (*arrays, result) = ctx.call, map(wrap, ctx.saved_tensors)
        call = unflatten(form, sizes, arrays).after_running(result)
        if is_integral(result.dtype):
            return (None,) * len(call.specs())
        given = {name: wrap(tangents[i]) for i, name in operands_in(form).items() if tangents[i] is not None}
        tangent = pushforward(call, result, given)
        return result.raw.new_zeros(result.shape) if tangent is None else tangent.raw

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], form: str, sizes: Sequence[int], *tensors: torch.Tensor) -> Any:
        size, mapped = info.batch_size, [axis is not None for axis in axes[2:]]
        fronted = [
            each if axis is None else each.movedim(axis, 0) for each, axis in zip(tensors, axes[2:], strict=True)
        ]
        if (widened := batch_together(form, mapped)) is not None:
            for i in widened:
                fronted[i] = fronted[i].expand(size, *fronted[i].shape)
            return tuple(
                each.raw for each in apply_all(unflatten(form, sizes, list(map(wrap, fronted))).batched(size))
            ), 0
        pairs = list(zip(fronted, mapped, strict=True))
        specs = unflatten(
            form, sizes, [Spec(tuple(each.shape[is_mapped:]), NUMPY_TYPES[each.dtype]) for each, is_mapped in pairs]
        ).specs()
        if not size:
            return tuple(
                torch.empty(0, *each.shape, dtype=TORCH_TYPES[each.dtype], device=device_of(tensors)) for each in specs
            ), 0
        results = [
            Transformable.apply(form, sizes, *(each[i] if is_mapped else each for each, is_mapped in pairs))
            for i in range(size)
        ]
        return tuple(map(torch.stack, zip(*results, strict=True))), 0


def _through_autograd(operator: Any, keys: Any, form: str, sizes: list[int], tensors: list[torch.Tensor]) -> Any:
    """The operators' kernel for the autograd keys, for graphs that hold them as exported and compiled ones do."""
    if _is_recorded(tensors):
        if is_forward_mode_on():
            raise NotImplementedError(_operators.NO_FORWARD_MODE)
        return Transformable.apply(upgraded(form), sizes, *tensors)
    if only_backends_follow(keys):  # a second trip through the dispatcher would cost more than the call
        return _operators.run(form, sizes, tensors)
    return redispatch_below_autograd(operator, keys, form, sizes, tensors)


for _operator in (_operators.primitive, _operators.waiting_primitive):
    _operators.LIBRARY.impl(_operator, functools.partial(_through_autograd, _operator), "Autograd", with_keyset=True)
