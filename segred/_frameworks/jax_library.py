"""JAX arrays in and out. One JAX primitive carries all of segred's, with their gradient rules."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from segred import _gradients
from segred._determinism import chosen_mode, resolve_setting
from segred._dispatch import is_inert, run, viewed, with_known_bound
from segred._dtypes import DType, is_bfloat16, is_supported, native, unsigned
from segred._engine.records import Array, c_strides
from segred._frameworks.jax_callback import result_specs, through_callback
from segred._frameworks.jax_types import for_narrow_result, result_type, unnarrowed
from segred._frameworks.memory import borrowed
from segred._operands.arrays import natively
from segred._operands.devices import backend_for, on_host
from segred._operands.library import Foreign, Library
from segred._primitives.calls import (
    Form,
    Spec,
    arrays_of,
    batch_together,
    fields_of,
    put_together,
    take_apart,
)
from segred._primitives.pointwise import Stack, Unstack
from segred._primitives.structure import STRUCTURAL, waits

# `deterministic_mode` sets this, so that jit does not reuse what it traced under another mode.
MODE = jax.make_user_context(None)

_primitive = Primitive("segred")
_primitive.multiple_results = True
_compiled = jax.jit(through_callback, static_argnames="form")


class _Jax(Library):
    def require_usable(self, raw: jax.Array, name: str) -> None:
        if not (isinstance(raw.dtype, np.dtype) and is_supported(raw.dtype)):
            raise TypeError(f"{name} has dtype {raw.dtype}, which segred does not take")

    def is_on_gpu(self, raw: jax.Array) -> bool | None:
        return next(iter(raw.devices())).platform != "cpu" if self.is_inert(raw) else None

    def is_inert(self, raw: jax.Array) -> bool:
        return not isinstance(raw, jax.core.Tracer)

    def view(self, raw: jax.Array) -> Array:
        if not self.is_inert(raw) or not self.is_on_gpu(raw):
            return np.asarray(raw)
        # Outside a computation JAX names no stream.
        raw = on_one_device(raw)
        address = raw.block_until_ready().unsafe_buffer_pointer()
        return borrowed(address, raw.shape, c_strides(raw.shape, raw.dtype), raw.dtype, raw, 0)

    def place_of(self, raw: jax.Array) -> Hashable:
        return self, _whole_beside(raw)

    def placed_like(self, array: Array, like: jax.Array) -> jax.Array:
        with jax.ensure_compile_time_eval():
            return jax.device_put(_as_jax(array), _whole_beside(like))

    def default_setting(self, kind: str, raw: jax.Array) -> Any:
        # JAX's cache cannot see the variables, so they are read when the computation runs.
        return kind if chosen_mode() is None else chosen_mode()

    def apply(self, call: Any) -> Sequence[jax.Array]:
        if isinstance(call, Stack):
            return [jnp.stack([_as_jax(each) for each in call.arrays], call.axis)]
        if isinstance(call, Unstack):
            return jnp.unstack(call.array.raw, axis=call.axis)
        if isinstance(call, STRUCTURAL) and all(map(is_inert, arrays_of(call))):
            return _run_now(call)  # even while tracing, since its results may decide shapes or be kept
        form, arrays, _ = take_apart(with_known_bound(for_narrow_result(call)))
        return _primitive.bind(*_varying_alike([_as_jax(each) for each in arrays]), form=form)


LIBRARY = _Jax()


def on_one_device(raw: jax.Array) -> jax.Array:
    """Return a sharded or replicated array as one buffer."""
    if raw.is_fully_replicated:
        return raw.addressable_data(0)
    with jax.ensure_compile_time_eval():
        return jax.device_put(raw, raw.addressable_shards[0].device)


def _whole_beside(raw: jax.Array) -> Any:
    """Return where to put a whole array that will be used with this one, or None for anywhere."""
    if not (LIBRARY.is_inert(raw) and raw.committed):
        return None
    if len(raw.devices()) == 1:
        return next(iter(raw.devices()))
    return jax.NamedSharding(raw.sharding.mesh, jax.P()) if isinstance(raw.sharding, jax.NamedSharding) else None


def _converted(array: Array, dtype: DType) -> Array:
    with backend_for({"array": array}) as backend:
        return array if array.dtype == dtype else backend.copy(array, dtype)


def _as_jax(array: Array) -> jax.Array:
    if LIBRARY.wraps(array):
        return array.raw
    values = natively(array, "an operand from another library")
    if on_host(values) or not values.size:
        return unnarrowed(values if on_host(values) else np.empty(values.shape, values.dtype))
    # JAX neither waits for the default stream nor keeps the memory alive, and the interface has no name for bfloat16.
    dtype = native(values.dtype)
    with backend_for({"array": values}) as backend:
        values = backend.contiguous(values, dtype, values.shape)
        backend.wait()
        copy = unnarrowed(values._replace(dtype=unsigned(dtype) if is_bfloat16(dtype) else dtype).interface())
    with jax.ensure_compile_time_eval():
        return copy.view(dtype) if is_bfloat16(dtype) else copy


def _varying_alike(operands: list[jax.Array]) -> list[jax.Array]:
    """Inside shard_map, mark the operands as varying over the same devices, so that JAX sums their gradients."""
    axes = [jax.typeof(each).manual_axis_type.varying for each in operands]
    missing = [tuple(frozenset().union(*axes) - own) for own in axes]
    return [
        jax.lax.pcast(each, more, to="varying") if more else each for each, more in zip(operands, missing, strict=True)
    ]


def _run_now(call: Any) -> list[jax.Array]:
    like, results = LIBRARY.first_in(arrays_of(call)), run(viewed(call))
    return [LIBRARY.placed_like(_converted(each, result_type(call, each.dtype)), like) for each in results]


def _wrapped(operand: Any) -> Any:
    return Spec.of(operand.aval) if ad.is_undefined_primal(operand) else Foreign(operand, LIBRARY)


@_primitive.def_impl
def _evaluate(*operands: jax.Array, form: Form) -> Sequence[jax.Array]:
    operands = tuple(map(jnp.asarray, operands))
    if any(map(LIBRARY.is_on_gpu, operands)):
        # XLA leaves a callback's error in its outputs, which a gradient may never read.
        results = _compiled(*operands, form=form)
        return jax.block_until_ready(results) if waits(form) else results
    # This compiles nothing for each new shape, and errors keep their types.
    return _run_now(put_together(form, list(map(_wrapped, operands))))


@_primitive.def_abstract_eval
def _describe(*operands: Any, form: Form) -> list[Any]:
    first = operands[0]
    layout = {"sharding": first.sharding.update(spec=jax.P()), "manual_axis_type": first.manual_axis_type}
    return [jax.core.ShapedArray(spec.shape, spec.dtype, **layout) for spec in result_specs(form, operands)]


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, form: Form) -> tuple[Any, list[Any]]:
    results, call = _primitive.bind(*operands, form=form), put_together(form, list(map(_wrapped, operands)))
    if all(map(LIBRARY.is_inert, results)):  # the call has run, and its gradient may come much later
        call = _gradients.unchecked(call, results[0])
        call = (
            call._replace(deterministic=resolve_setting(call.deterministic)) if hasattr(call, "deterministic") else call
        )
    # Otherwise the steps keep the checks, since XLA drops the call itself if only its gradient is used.
    given = {
        field: _wrapped(tangents[i]) for i, field in fields_of(form).items() if not isinstance(tangents[i], ad.Zero)
    }
    tangent = _gradients.pushforward(call, _wrapped(results[0]), given)
    return results, [tangent.raw] if tangent else [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results]


def _transpose(cotangents: Sequence[Any], *operands: Any, form: Form) -> list[Any]:
    call, fields = put_together(form, list(map(_wrapped, operands))), fields_of(form)
    return [
        _gradients.transpose(call, fields[i], _wrapped(cotangents[0])).raw
        if ad.is_undefined_primal(operand) and not isinstance(cotangents[0], ad.Zero)
        else None
        for i, operand in enumerate(operands)
    ]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, form: Form) -> tuple[Any, list[int]]:
    mapped = [axis is not None for axis in axes]
    fronted = [each if axis is None else jnp.moveaxis(each, axis, 0) for each, axis in zip(operands, axes, strict=True)]
    size = fronted[mapped.index(True)].shape[0]
    if (widened := batch_together(form, mapped)) is not None:
        for i in widened:
            fronted[i] = jnp.broadcast_to(fronted[i], (size, *fronted[i].shape))
        results = LIBRARY.apply(put_together(form, list(map(_wrapped, fronted))).batched(size))
    else:

        def one(slices: dict[int, Any]) -> Any:
            return _primitive.bind(*(slices.get(i, each) for i, each in enumerate(fronted)), form=form)

        results = jax.lax.map(one, {i: each for i, each in enumerate(fronted) if mapped[i]})
    return results, [0] * len(results)


mlir.register_lowering(_primitive, mlir.lower_fun(through_callback))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
