"""The CPU's thread pool: concurrent callers, fork, interrupts, shutdown and floating-point modes."""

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


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_during_a_compile_can_compile(tmp_path):
    forking = """
        import os, signal, threading, time, numpy as np, segred
        job = lambda: segred.segment_sum(np.ones(3), [0, 0, 0])[0]
        threading.Thread(target=job).start()
        for _ in range(2):
            time.sleep(0.1)
            if not os.fork():
                signal.alarm(120)
                print(job(), flush=True)
                os._exit(0)
        os.wait(), os.wait()
    """
    assert python(forking, NUMBA_CACHE_DIR=str(tmp_path)).split() == ["3.0", "3.0"]


TENSOR_CALL = """
import os, threading, numpy as np, torch
torch.set_num_threads(2)
data, ids = torch.randn(50_000, 64).exp(), torch.arange(50_000) % 999
def call():
    import segred
    same = segred.unsorted_segment_sum(data, ids).numpy().tobytes()
    threads = threading.active_count()
    print(threads, same == segred.unsorted_segment_sum(data.numpy(), ids.numpy()).tobytes(), flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only there are PyTorch's threads borrowed")
def test_tensors_use_pytorchs_threads_except_in_a_forked_child():
    in_both = """
        if not os.fork():
            call()
            os._exit(0)
        os.wait()
        call()
    """
    assert python(TENSOR_CALL, in_both, SEGRED_NUM_THREADS="2").split() == ["2", "True", "1", "True"]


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


def test_first_calls_from_many_threads_at_once(tmp_path):
    code = """
        import numpy as np, segred
        from concurrent.futures import ThreadPoolExecutor
        data, ids = np.random.default_rng(0).standard_normal(300_000), np.arange(300_000) % 99
        calls = [lambda: segred.unsorted_segment_sum(data, ids, exact=True), lambda: segred.bincount(ids, data)] * 4
        with ThreadPoolExecutor(8) as pool:
            print(list(pool.map(lambda call: call().tobytes(), calls)) == [call().tobytes() for call in calls])
    """
    assert python(code, NUMBA_CACHE_DIR=str(tmp_path)).split() == ["True"]


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_an_interrupt_stops_a_long_call_part_way():
    assert python("""
        import signal, numpy as np, segred
        from segred.cpu import _threads
        def call(rows):
            data = np.broadcast_to(np.ones(1024, np.float32), (rows, 1024))
            return segred.segment_sum(data, segred.Segments.from_offsets([0, rows]))[0, 0]
        call(9)
        run, jobs = _threads.run, []
        _threads.run = lambda job, *others: jobs.append(job) or run(job, *others)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            call(2**28)
        except KeyboardInterrupt:
            print(all(job[_threads._DONE] < job[_threads._TASKS] / 2 for job in jobs[-1:]), int(call(2**20)))
    """).split() == ["True", str(2**20)]
