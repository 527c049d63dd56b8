"""Life in a real process: imports, the disk cache, threads, fork and shutdown."""

import os
import platform
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from oracle import assert_same_bits, reduce, wild
from processes import python

import segred

FLUSH_BITS = {"x86_64": (7, 0x8040), "aarch64": (0, 1 << 24)}  # and their word of fenv_t
LARGE_CALL = """
import numpy as np, segred
data, ids = np.random.default_rng(0).standard_normal((50_000, 64), np.float32), np.arange(50_000) % 999
call = lambda: segred.unsorted_segment_sum(data, ids).tobytes()
first = call()
"""


def test_importing_compiles_nothing_and_loads_no_gpu_stack():
    assert python("""
        import sys
        from numba.core import event
        with event.install_recorder("numba:compile") as compiled:
            import segred
        heavy = {"numba.cuda", "numba_cuda", "cuda.bindings", "torch", "jax", "cupy", "dask", "ml_dtypes"}
        print(len(compiled.buffer), heavy & set(sys.modules))
    """).split() == ["0", "set()"]


def test_without_numba_cuda_the_cpu_works_and_the_error_says_what_to_install():
    printed = python("""
        import sys
        sys.modules["numba_cuda"] = None
        import segred
        print(segred.segment_sum([1.0, 2.0], [0, 0]), segred.cuda.is_available())
        try:
            segred.cuda.to_device([1.0])
        except ImportError as error:
            print(error)
    """)
    assert printed.startswith("[3.] False")
    assert "segred[cu12]" in printed


@pytest.mark.cuda
def test_cuda_works_again_after_numba_closes_it():
    assert python("""
        import segred
        for _ in range(2):
            print(segred.to_numpy(segred.segment_sum(segred.cuda.to_device([1.0, 2.0]), [0, 0], 1)))
            from numba import cuda
            cuda.close()
    """).split() == ["[3.]", "[3.]"]


def test_concurrent_callers(rng, monkeypatch):
    monkeypatch.setenv("SEGRED_NUM_THREADS", "3")
    data, all_ids = wild(rng, (30_000, 64)), [rng.integers(0, count, 30_000) for count in (2, 9, 999, 999)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda ids: segred.unsorted_segment_sum(data, ids, 999), all_ids * 5))
    for got, want in zip(results, [reduce("sum", data, ids, 999) for ids in all_ids] * 5, strict=True):
        assert_same_bits(got, want)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_has_threads_of_its_own():
    child = """
        import os, threading
        if not os.fork():
            print(call() == first, threading.active_count() > 1, flush=True)
            os._exit(0)
        os.wait()
    """
    assert python(LARGE_CALL, child).split() == ["True", "True"]


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_calls_work_after_many_interrupts():
    interrupts = """
        import random, signal
        random.seed(0)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(1500):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
                for _ in range(100):
                    call()
            except KeyboardInterrupt:
                pass
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(call() == first)
    """
    assert python(LARGE_CALL, interrupts).split() == ["True"]


def test_ids_that_change_during_a_call_crash_nothing():
    race = """
        import threading
        versions = np.zeros_like(ids), np.full_like(ids, 998), ids.copy()
        def refill():
            while True:
                for version in versions:
                    ids[:] = version
        threading.Thread(target=refill, daemon=True).start()
        print({segred.unsorted_segment_sum(rows, ids, 999).shape[0] for rows in [data, data[:, :16]] * 100})
    """
    assert python(LARGE_CALL, race).split() == ["{999}"]


def test_a_call_while_the_interpreter_exits():
    assert python(LARGE_CALL, "import atexit; atexit.register(lambda: print(call() == first))").split() == ["True"]


@pytest.mark.skipif(sys.platform != "linux" or platform.machine() not in FLUSH_BITS, reason="sets the mode by glibc")
def test_a_thread_that_flushes_subnormals_gets_the_same_bits():
    word, bits = FLUSH_BITS[platform.machine()]
    assert python(f"""
        import ctypes, numpy as np, segred
        tiny = np.uint32([1, 2]).view(np.float32)
        libm, environment = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
        libm.fegetenv(environment)
        environment[{word}] |= {bits}
        libm.fesetenv(environment)
        print(segred.segment_sum(tiny, [0, 0]).view(np.uint32)[0], (tiny + tiny).view(np.uint32)[0])
    """).split() == ["3", "0"]


def test_no_framework_is_imported_for_numpy_input():
    assert python("""
        import sys, segred
        with segred.deterministic_mode(True):
            segred.vjp(lambda x: segred.segment_sum(x, segred.Segments([0])), [1.0])[1]([1.0])
        print({"torch", "jax", "cupy", "scipy.sparse", "numba.cuda"} & set(sys.modules))
    """).split() == ["set()"]


def test_a_tensors_first_use_may_be_in_compiled_code():
    assert python("""
        import segred, torch
        f = torch.compile(lambda x: segred.segment_sum(x, [0, 0]), fullgraph=True, backend="aot_eager")
        print(f(torch.ones(2)).item())
    """).split() == ["2.0"]


def test_shard_map_sums_the_gradient_of_a_replicated_table():
    assert (
        python("""
        import jax, jax.numpy as jnp, segred
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 2)
        mesh = jax.sharding.Mesh(jax.devices(), "d")
        lookup = jax.shard_map(segred.gather, mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d"))
        gradient = jax.grad(lambda table: lookup(table, jnp.array([0, 0, 1, 2])).sum())
        print(*gradient(jnp.ones(3)), *jax.jit(gradient)(jnp.ones(3)))
    """).split()
        == ["2.0", "1.0", "1.0"] * 2
    )
