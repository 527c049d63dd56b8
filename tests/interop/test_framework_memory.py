"""How CuPy and XLA lend their memory and streams. Numba stands in for them, so that the simulator can run this."""

import contextlib
import runpy
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from operations import CASES, by_vjp, hard_arguments
from oracle import assert_same_bits, reduce, wild

import segred
from segred._core.arrays import c_strides
from segred._core.settings import SEGMENTS
from segred._ops.reduce.folds import sum_type
from segred._ops.reduce.primitives import Reduce
from segred._runtime.adapters import ADAPTERS, Spec
from segred._runtime.dispatch import placed_like
from segred._runtime.ids import PlainIds, Rule
from segred._runtime.operands import wrap
from segred._runtime.primitive import flatten

pytestmark = pytest.mark.cuda


class Gpu(contextlib.nullcontext):
    id = 0


class Lent:
    """As much of a contiguous CuPy array as segred uses."""

    device, flags = Gpu(), SimpleNamespace(c_contiguous=True)

    def __init__(self, memory, shape, dtype):
        self.memory, self.shape, self.ndim, self.dtype = memory, shape, len(shape), np.dtype(dtype)
        self.data, self.strides = SimpleNamespace(ptr=memory.device_ctypes_pointer.value), c_strides(shape, self.dtype)

    def reshape(self, shape):
        return Lent(self.memory, shape, self.dtype)


@pytest.fixture
def cupy(monkeypatch, fresh_plans):
    from segred.cuda._numba import cuda

    stream = cuda.stream()
    module = SimpleNamespace(
        ndarray=Lent,
        stream=stream,
        cuda=SimpleNamespace(get_current_stream=lambda: SimpleNamespace(ptr=int(stream))),
        empty=lambda shape, dtype: Lent(
            cuda.device_array(int(np.prod(shape)) * dtype.itemsize + 1, "u1"), shape, dtype
        ),
        asarray=lambda array: array,
        put=lambda x: Lent(cuda.to_device(np.frombuffer(x.tobytes() + b"0", "u1").copy()), x.shape, x.dtype),
    )
    monkeypatch.setitem(sys.modules, "cupy", module)
    monkeypatch.setitem(ADAPTERS, "cupy", None)
    module.adapter_globals = runpy.run_module("segred._interop.cupy")
    return module


@pytest.mark.parametrize("name", ["mean, weighted", "prod", "Segments", "unique", "stacks", "CSR", "crop"])
def test_results_and_work_are_the_lenders(rng, monkeypatch, cupy, launch_streams, name):
    from segred.cuda._numba import driver

    arguments = hard_arguments(CASES[name], np.float32, rng)
    _, wanted = by_vjp(CASES[name], arguments, np.random.default_rng(0))
    monkeypatch.setattr(driver, "cuMemAllocAsync", None)
    for got, want in zip(by_vjp(CASES[name], arguments, np.random.default_rng(0), cupy.put)[1], wanted, strict=True):
        assert_same_bits(got, want)
    assert launch_streams == {int(cupy.stream)}


@pytest.mark.parametrize("validate", [False, "deferred"])
def test_a_step_that_does_not_wait_makes_no_call_that_a_cuda_graph_cannot_hold(
    rng, monkeypatch, cupy, deterministic, validate
):
    from segred.cuda._numba import driver

    options = {"deterministic": deterministic, "validate": validate}
    x, weights, ids, indptr = map(
        cupy.put, (wild(rng, (4, 3)), wild(rng, 4), np.int32([2, 0, 2, 3]), np.int32([0, 1, 1, 2, 4]))
    )

    def step(x):
        a = segred.CSR((segred.bincount(ids, weights, length=4, **options), ids, indptr), (4, 4), validate=validate)
        rows = segred.gather(segred.sparse_dense_matmul(a, x, **options), segred.Segments(ids, 4, validate=validate))
        return segred.unsorted_segment_mean(rows, ids, 4, **options)

    with monkeypatch.context() as patch:
        for name in "StreamSynchronize EventSynchronize MemcpyHtoDAsync MemcpyDtoHAsync MemAllocAsync".split():
            patch.setattr(driver, f"cu{name}", None)
        out, pullback = segred.vjp(step, x)
        (gradient,) = pullback(out)
    assert np.isfinite(segred.to_numpy(gradient)).all()


def test_another_librarys_array_is_taken_as_it_is_viewed(cupy):
    array, like = np.float32([[1, 2], [4, 8]]), wrap(cupy.put(np.zeros(1)))
    operand = wrap(segred.cuda.to_device(array))
    for view, want in (operand, array), (operand.transpose(), array.T), (operand.reshape((1, 4)), array.reshape(1, 4)):
        moved = placed_like(view, like).raw
        assert isinstance(moved, Lent)
        assert_same_bits(segred.to_numpy(moved), want)


@pytest.mark.parametrize("dtype", [np.float32, np.int32], ids=["in place", "narrowed"])
def test_a_callback_is_planned_ahead_and_runs_on_the_buffers_and_the_stream_of_xla(
    rng, monkeypatch, fresh_plans, launch_streams, dtype
):
    callback = pytest.importorskip("segred._interop.jax.callback")
    from segred.cuda._numba import cuda

    data, ids = (wild(rng, (600, 8)) * 99).astype(dtype), rng.integers(0, 3, 600, np.int32)
    by = PlainIds(Spec.of(ids), 3, Rule("segment_ids", validate=True, may_drop=True))
    form, sizes, specs = flatten(
        Reduce("sum", Spec.of(data), sum_type(data.dtype), by=by, axis=0, deterministic=SEGMENTS)
    )
    stream, (*operands, out) = cuda.stream(), map(cuda.to_device, (data, ids, np.ones((3, 8), dtype)))
    run_on_buffers = callback.Callback(form, sizes, specs, [Spec.of(out)]).plan_for_gpu(0)
    assert (len(fresh_plans), launch_streams) == (2, set())

    def tensor_in(capsule, name):
        return SimpleNamespace(
            contents=SimpleNamespace(data=capsule.device_ctypes_pointer.value, byte_offset=0, device_id=0)
        )

    monkeypatch.setattr(callback, "_capsule_pointer", tensor_in)
    monkeypatch.setattr("segred._runtime.plans._trace", None)
    *buffers, result = (SimpleNamespace(__dlpack__=lambda each=each: each) for each in (*operands, out))
    for flag in (False, True):
        with segred.deterministic_mode(flag):
            run_on_buffers(SimpleNamespace(stream=int(stream)), [result], *buffers)
    stream.synchronize()
    assert_same_bits(out.copy_to_host(), reduce("sum", data, ids, 3).astype(dtype))
    assert launch_streams == {int(stream)}
