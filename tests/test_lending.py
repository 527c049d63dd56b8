"""The paths by which PyTorch, CuPy and XLA lend their memory and streams, with Numba standing in for them."""

import numpy as np
import pytest
from oracle import assert_same_bits, wild
from programs import ALL_PROGRAMS, by_vjp, hard_arguments

import segred
from segred._dispatch import raw_of, run, viewed
from segred._engine.records import c_strides
from segred._frameworks.jax_callback import run_into
from segred._frameworks.memory import Lender, borrowed
from segred._operands.arrays import as_array
from segred._operands.library import Library
from segred._primitives.structure import Unique

pytestmark = pytest.mark.cuda


class Lent:
    def __init__(self, library, memory, shape, dtype):
        self._segred_library, self.memory, self.shape, self.dtype = library, memory, shape, np.dtype(dtype)

    def reshape(self, shape):
        return Lent(self._segred_library, self.memory, shape, self.dtype)


class StandIn(Library):
    def __init__(self, cuda, preassigns):
        self.cuda, self.stream, self.preassigns = cuda, cuda.stream(), preassigns

    def empty(self, shape, dtype):
        return Lent(self, self.cuda.device_array(int(np.prod(shape)) * dtype.itemsize + 1, np.uint8), shape, dtype)

    def put(self, array):
        return Lent(
            self, self.cuda.to_device(np.frombuffer(array.tobytes() + b"0", np.uint8).copy()), array.shape, array.dtype
        )

    def is_on_gpu(self, raw):
        return True

    def view(self, raw):
        address = raw.memory.__cuda_array_interface__["data"][0]
        return borrowed(address, raw.shape, c_strides(raw.shape, raw.dtype), raw.dtype, raw, int(self.stream))

    def placed_like(self, array, like):
        raw = raw_of(array, self)
        return raw if isinstance(raw, Lent) else self.put(segred.to_numpy(raw))

    def apply(self, call):
        call = viewed(call)
        if not self.preassigns or isinstance(call, Unique):
            lender = Lender(self.empty, self.view, Lent.reshape)
            return run(call, lender, lender.deliver)
        call = call._replace(may_skip_order=False) if hasattr(call, "may_skip_order") else call
        outputs = [self.empty(spec.shape, spec.dtype) for spec in call.specs()]
        run_into([self.view(each) for each in outputs], call)
        return outputs


@pytest.mark.parametrize("preassigns", [False, True], ids=["pool", "buffers"])
@pytest.mark.parametrize("name", ["mean, weighted", "prod", "Segments", "unique", "stacks", "CSR", "crop"])
def test_results_and_work_are_the_lenders(rng, monkeypatch, name, preassigns):
    from segred.cuda._numba import cuda, driver
    from segred.cuda._queue import Queue

    program, library, streams, launch = ALL_PROGRAMS[name], StandIn(cuda, preassigns), set(), driver.cuLaunchKernel
    arguments = hard_arguments(program, np.float32, rng)
    _, wanted = by_vjp(program, arguments, np.random.default_rng(0))
    monkeypatch.setattr(driver, "cuLaunchKernel", lambda *args: streams.add(args[8]) or launch(*args))
    monkeypatch.setattr(*((Queue, "_allocate_unpooled") if preassigns else (driver, "cuMemAllocAsync")), None)
    for got, want in zip(by_vjp(program, arguments, np.random.default_rng(0), library.put)[1], wanted, strict=True):
        assert_same_bits(got, want)
    assert streams == {int(library.stream)}


def test_an_unchecked_step_makes_no_call_that_a_cuda_graph_cannot_hold(rng, monkeypatch, deterministic):
    from segred.cuda._numba import cuda, driver

    library, options = StandIn(cuda, preassigns=False), {"deterministic": deterministic, "validate": False}
    x, weights, ids, indptr = map(
        library.put, (wild(rng, (4, 3)), wild(rng, 4), np.int32([2, 0, 2, 3]), np.int32([0, 1, 1, 2, 4]))
    )

    def step(x):
        a = segred.CSR((segred.bincount(ids, weights, length=4, **options), ids, indptr), (4, 4), validate=False)
        rows = segred.gather(segred.sparse_dense_matmul(a, x, **options), segred.Segments(ids, 4, validate=False))
        return segred.unsorted_segment_mean(rows, ids, 4, **options)

    with monkeypatch.context() as patch:
        for name in ("cuStreamSynchronize", "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuMemAllocAsync"):
            patch.setattr(driver, name, None)
        out, pullback = segred.vjp(step, x)
        (gradient,) = pullback(out)
    assert np.isfinite(segred.to_numpy(gradient)).all()


def test_another_librarys_array_is_handed_over_as_it_is_viewed():
    from segred.cuda._numba import cuda

    array = np.float32([[1, 2], [4, 8]])
    view, library = as_array(segred.cuda.to_device(array), "b"), StandIn(cuda, preassigns=False)
    assert raw_of(view, library) is view.owner
    assert_same_bits(segred.to_numpy(raw_of(view.transpose(), library)), array.T)
    assert_same_bits(segred.to_numpy(raw_of(view.reshape((1, 4)), library)), array.reshape(1, 4))
