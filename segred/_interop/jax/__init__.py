"""JAX arrays in and out. One JAX primitive carries all of segred's, with their gradient rules."""

import contextlib
import functools
from collections.abc import Hashable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive as JaxPrimitive
from jax.interpreters import ad, batching, mlir

from segred._core.arrays import Shape
from segred._core.dtypes import is_bfloat16, is_supported, native, unsigned
from segred._core.settings import OTHERS, SEGMENTS, is_deterministic_by_default, mode
from segred._interop.jax import pytrees  # noqa: F401  (it registers them)
from segred._interop.jax.callback import result_specs, through_callback
from segred._interop.jax.dtypes import for_narrow_result, result_type, unnarrowed
from segred._ops.pointwise import converted, pushforward
from segred._ops.stack import Stack, Unstack
from segred._runtime.adapters import ADAPTERS, Adapter, Operand, Spec
from segred._runtime.dispatch import as_direct, run, values_of
from segred._runtime.ids import with_known_bound
from segred._runtime.operands import wrap
from segred._runtime.primitive import Primitive, Setting, batch_together, flatten, operands_in, unflatten

# `deterministic_mode` sets this, so that jit does not reuse what it traced under another mode.
_MODE = jax.make_user_context(None)

_primitive = JaxPrimitive("segred")
_primitive.multiple_results = True
_compiled = jax.jit(_primitive.bind, static_argnames=("form", "sizes"))


class _Jax(Adapter):
    def require_usable(self, raw: jax.Array, name: str) -> None:
        if not (isinstance(raw.dtype, np.dtype) and is_supported(raw.dtype)):
            raise TypeError(f"{name} has dtype {raw.dtype}, which segred does not take")

    def is_on_gpu(self, raw: jax.Array) -> bool | None:
        return next(iter(raw.devices())).platform != "cpu" if self.is_concrete(raw) else None

    def is_concrete(self, raw: jax.Array) -> bool:
        return not isinstance(raw, jax.core.Tracer)

    def as_direct(self, raw: jax.Array) -> Any:
        if not self.is_concrete(raw) or not self.is_on_gpu(raw):
            return np.asarray(raw)
        from segred._interop.numba import borrowed_view

        # Outside a computation JAX names no stream, and reuses freed memory at once.
        raw = on_one_device(raw)
        address = raw.block_until_ready().unsafe_buffer_pointer()
        return borrowed_view(address, raw.shape, raw.dtype, raw)

    def place_of(self, raw: jax.Array) -> Hashable:
        return self, _whole_beside(raw)

    def placed_like(self, operand: Operand, like: jax.Array) -> jax.Array:
        with jax.ensure_compile_time_eval():
            return jax.device_put(_as_jax(operand), _whole_beside(like))

    def full(self, scalar: Operand, is_weak: bool, shape: Shape, like: jax.Array) -> jax.Array:
        return jnp.full(
            shape, scalar.raw, jax.dtypes.canonicalize_dtype(native(scalar.dtype)), device=_whole_beside(like)
        )

    def default_setting(self, kind: str, raw: jax.Array) -> Setting:
        # JAX's cache cannot see the variables, so they are read when the computation runs.
        return kind if (flag := mode.get()) is None else flag

    def under_mode(self, flag: bool) -> contextlib.AbstractContextManager[object]:
        return _MODE(flag)

    def apply(self, call: Primitive) -> Sequence[jax.Array]:
        if isinstance(call, Stack):
            return [jnp.stack([_as_jax(each) for each in call.parts], call.axis)]
        if isinstance(call, Unstack):
            return jnp.unstack(call.array.raw, axis=call.axis)
        if call.is_structural and all(each.is_concrete() for each in call.arrays()):
            return _run_now(call)  # even while tracing, since its results may decide shapes or be kept
        form, sizes, arrays = flatten(with_known_bound(for_narrow_result(call)))
        return _primitive.bind(*_varying_alike([_replicated(_as_jax(each)) for each in arrays]), form=form, sizes=sizes)


ADAPTER = ADAPTERS["jax"] = _Jax()


def on_one_device(raw: jax.Array) -> jax.Array:
    """Return a sharded or replicated array as one buffer."""
    if raw.is_fully_replicated:
        return raw.addressable_data(0)
    with jax.ensure_compile_time_eval():
        return jax.device_put(raw, raw.addressable_shards[0].device)


def _whole_beside(raw: jax.Array) -> Any:
    """Return where to put a whole array that will be used with this one, or None for anywhere."""
    if not (ADAPTER.is_concrete(raw) and raw.committed):
        return None
    if len(raw.devices()) == 1:
        return next(iter(raw.devices()))
    return jax.NamedSharding(raw.sharding.mesh, jax.P()) if isinstance(raw.sharding, jax.NamedSharding) else None


def _as_jax(operand: Operand) -> jax.Array:
    if ADAPTER.owns(operand):
        return operand.raw
    if not operand.is_on_gpu():
        return unnarrowed(values_of(operand))
    direct, dtype = as_direct(operand), native(operand.dtype)
    if not operand.size:
        return unnarrowed(np.empty(operand.shape, dtype))
    from segred._interop.numba import awaited_copy

    # JAX neither waits for the default stream nor keeps the memory alive, and the interface has no name for bfloat16.
    copy = unnarrowed(awaited_copy(direct, dtype, unsigned(dtype) if is_bfloat16(dtype) else dtype))
    with jax.ensure_compile_time_eval():
        return copy.view(dtype) if is_bfloat16(dtype) else copy


def _replicated(array: jax.Array) -> jax.Array:
    """A kernel takes whole arrays. On a mesh with explicit axes JAX must be told so, and then reshards the gradient."""
    sharding = jax.typeof(array).sharding
    return jax.sharding.reshard(array, sharding.update(spec=jax.P())) if any(sharding.spec) else array


def _varying_alike(operands: list[jax.Array]) -> list[jax.Array]:
    """Inside shard_map, mark the operands as varying over the same devices, so that JAX sums their gradients."""
    axes = [jax.typeof(each).manual_axis_type.varying for each in operands]
    missing = [tuple(frozenset().union(*axes) - own) for own in axes]
    return [
        jax.lax.pcast(each, more, to="varying") if more else each for each, more in zip(operands, missing, strict=True)
    ]


def _run_now(call: Primitive) -> list[jax.Array]:
    like, results = next(each.raw for each in call.arrays() if ADAPTER.owns(each)), map(wrap, run(call))
    return [ADAPTER.placed_like(converted(each, result_type(call, each.dtype)), like) for each in results]


def _wrapped(operand: Any) -> Operand:
    if ad.is_undefined_primal(operand):
        return Spec.of(operand.aval)
    return Operand(jnp.asarray(operand) if isinstance(operand, int | float | complex) else operand, ADAPTER)


@_primitive.def_impl
def _evaluate(*operands: jax.Array, form: str, sizes: tuple[int, ...]) -> Sequence[jax.Array]:
    operands = tuple(map(jnp.asarray, operands))
    call = unflatten(form, sizes, list(map(_wrapped, operands)))
    if not any(map(ADAPTER.is_on_gpu, operands)):
        return _run_now(call)  # this compiles nothing for each new shape, and errors keep their types
    # XLA leaves a callback's error in its outputs, which a gradient may never read.
    results = _compiled(*operands, form=form, sizes=sizes)
    return jax.block_until_ready(results) if call.waits() else results


@_primitive.def_abstract_eval
def _abstract_eval(*operands: Any, form: str, sizes: tuple[int, ...]) -> list[Any]:
    first = operands[0]
    mesh = next((each for each in operands if not each.sharding.mesh.empty), first).sharding
    layout = {"sharding": mesh.update(spec=jax.P()), "manual_axis_type": first.manual_axis_type}
    return [jax.core.ShapedArray(spec.shape, spec.dtype, **layout) for spec in result_specs(form, sizes, operands)]


def _jvp_rule(
    operands: Sequence[Any], tangents: Sequence[Any], *, form: str, sizes: tuple[int, ...]
) -> tuple[Any, list[Any]]:
    results = _primitive.bind(*operands, form=form, sizes=sizes)
    call = unflatten(form, sizes, list(map(_wrapped, operands)))
    if all(map(ADAPTER.is_concrete, results)):  # the call has run, and its gradient may come much later
        call = call.after_running(_wrapped(results[0]))
        if call.deterministic in (SEGMENTS, OTHERS):
            call = call.replace(deterministic=is_deterministic_by_default(cast(str, call.deterministic)))
    # Otherwise the steps keep the checks, since XLA drops the call itself if only its gradient is used.
    given = {
        name: _wrapped(tangents[i]) for i, name in operands_in(form).items() if not isinstance(tangents[i], ad.Zero)
    }
    tangent = pushforward(call, _wrapped(results[0]), given)
    return results, [tangent.raw] if tangent else [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results]


def _transpose_rule(cotangents: Sequence[Any], *operands: Any, form: str, sizes: tuple[int, ...]) -> list[Any]:
    call, names = unflatten(form, sizes, list(map(_wrapped, operands))), operands_in(form)
    return [
        call.transpose(names[i], _wrapped(cotangents[0])).raw
        if ad.is_undefined_primal(operand) and not isinstance(cotangents[0], ad.Zero)
        else None
        for i, operand in enumerate(operands)
    ]


def _batching_rule(
    operands: Sequence[Any], axes: Sequence[int | None], *, form: str, sizes: tuple[int, ...]
) -> tuple[Any, list[int]]:
    mapped = [axis is not None for axis in axes]
    fronted = [each if axis is None else jnp.moveaxis(each, axis, 0) for each, axis in zip(operands, axes, strict=True)]
    size, sharding = (first := fronted[mapped.index(True)]).shape[0], jax.typeof(first).sharding
    fronted = list(map(_replicated, fronted))
    if (widened := batch_together(form, mapped)) is not None:
        for i in widened:
            fronted[i] = jnp.broadcast_to(fronted[i], (size, *fronted[i].shape))
        results = ADAPTER.apply(unflatten(form, sizes, list(map(_wrapped, fronted))).batched(size))
    else:

        def one(slices: dict[int, Any]) -> Any:
            return _primitive.bind(*(slices.get(i, each) for i, each in enumerate(fronted)), form=form, sizes=sizes)

        results = jax.lax.map(one, {i: each for i, each in enumerate(fronted) if mapped[i]})
    if sharding.spec[0]:  # vmap expects its axis to stay sharded as it was
        results = [jax.sharding.reshard(each, sharding.update(spec=jax.P(sharding.spec[0]))) for each in results]
    return results, [0] * len(results)


for _platform in ("cpu", "cuda"):
    mlir.register_lowering(
        _primitive, mlir.lower_fun(functools.partial(through_callback, platform=_platform)), _platform
    )
ad.primitive_jvps[_primitive] = _jvp_rule
ad.primitive_transposes[_primitive] = _transpose_rule
batching.primitive_batchers[_primitive] = _batching_rule
