"""Tests of vgpu itself: `./run python -m pytest selftest.py`.

Every check is shown a planted fault, and the float instructions are compared with exact arithmetic.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import vgpu
from cuda.bindings import driver
from cuda.core import Device
from llvmlite import ir
from numba import cuda, float32, int32, types, uint32
from numba.cuda.extending import intrinsic

pytestmark = pytest.mark.filterwarnings("ignore:.*(Grid size|Host array)")
FULL = 0xFFFFFFFF
rng = np.random.default_rng(0)


def outcomes(kernel, grid, block, out, *inputs, runs=8) -> set[bytes]:
    """The distinct results of several launches."""
    results = [out.copy() for _ in range(runs)]
    for result in results:
        kernel[grid, block](result, *inputs)
    return {result.tobytes() for result in results}


def call(function, *args):
    status, *values = function(*args)
    assert status == driver.CUresult.CUDA_SUCCESS, status
    return values[0] if values else None


def run_ptx(body: str, *inputs, threads: int = 0, preamble: str = "") -> np.ndarray:
    """Runs PTX through the driver API with inputs a, b, c and result d, in registers such as a16 or d64."""
    columns = np.zeros((threads or len(inputs[0]), 4), np.uint64)
    for index, column in enumerate(inputs):
        columns[:, index] = np.asarray(column, np.uint64)
    loads = "".join(f"ld.b{n} {r}{n}, [row+{8 * i}];" for i, r in enumerate("abcd") for n in (16, 32, 64))
    ptx = f""".version 8.5
        .target sm_90
        .address_size 64
        {preamble}
        .visible .entry k(.param .u64 rows) {{
            .reg .b16 a16, b16, c16, d16; .reg .b32 a32, b32, c32, d32, i, n;
            .reg .b64 a64, b64, c64, d64, row, t; .reg .pred p;
            mov.u32 i, %ctaid.x; mov.u32 n, %tid.x; mad.lo.u32 i, i, 32, n;
            ld.param.u64 row, [rows]; mad.wide.u32 row, i, 32, row; {loads}
            {body}{";" * (not body.endswith("}"))}
            cvt.u64.u16 t, d16; or.b64 d64, d64, t; cvt.u64.u32 t, d32; or.b64 d64, d64, t; st.b64 [row+24], d64;
        }}"""
    rows = cuda.to_device(columns)
    kernel = call(driver.cuModuleGetFunction, call(driver.cuModuleLoadData, ptx.encode() + b"\0"), b"k")
    params = (rows.__cuda_array_interface__["data"][0],), (ctypes.c_void_p,)
    call(driver.cuLaunchKernel, kernel, -(-len(columns) // 32), 1, 1, min(32, len(columns)), 1, 1, 0, 0, params, 0)
    return rows.copy_to_host()[:, 3]


# Realistic kernels


@cuda.jit
def block_sums(out, data):
    partial = cuda.shared.array(8, float32)
    value = data[cuda.grid(1)]
    for distance in (16, 8, 4, 2, 1):
        value += cuda.shfl_down_sync(FULL, value, distance)
    if cuda.laneid == 0:
        partial[cuda.threadIdx.x // 32] = value
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        for warp in range(1, 8):
            value += partial[warp]
        out[cuda.blockIdx.x] = value


def test_shuffle_reduction_matches_the_same_tree_on_the_host():
    data = rng.standard_normal(64 * 256, np.float32)
    tree = data.reshape(64, 8, 32)
    while tree.shape[2] > 1:
        tree = np.add(*np.split(tree, 2, axis=2))
    expected = np.cumsum(tree[:, :, 0], axis=1)[:, -1]
    assert outcomes(block_sums, 64, 256, np.zeros(64, np.float32), data) == {expected.tobytes()}


@cuda.jit
def radix_pass(out, keys, starts):
    counts = cuda.shared.array((8, 256), int32)
    thread, key = cuda.threadIdx.x, keys[cuda.grid(1)]
    for warp in range(8):
        counts[warp, thread] = 0
    cuda.syncthreads()
    digit = key & 255
    peers = uint32(cuda.match_any_sync(FULL, digit))
    rank = cuda.popc(peers & cuda.lanemask_lt())
    if rank == 0:
        counts[thread // 32, digit] = cuda.popc(peers)
    cuda.syncthreads()
    position = starts[digit, cuda.blockIdx.x] + int32(rank)
    for warp in range(thread // 32):
        position += counts[warp, digit]
    out[position] = key


def test_radix_pass_is_stable():
    keys = rng.integers(0, 2**31, 256 * 256, np.int32)
    counts = np.bincount((keys & 255) * 256 + np.arange(keys.size) // 256, minlength=keys.size)
    starts = (np.cumsum(counts) - counts).reshape(256, 256)
    expected = keys[np.argsort(keys & 255, kind="stable")]
    assert outcomes(radix_pass, 256, 256, np.zeros_like(keys), keys, starts, runs=2) == {expected.tobytes()}


@cuda.jit
def chained_scan(state, data, use_ticket):
    if cuda.threadIdx.x == 0:
        tile = cuda.atomic.add(state, 0, 1) if use_ticket else cuda.blockIdx.x
        before = 0
        while tile > 0 and before == 0:
            before = cuda.atomic.add(state, tile, 0)
        cuda.atomic.exch(state, tile + 1, before + data[tile])
    cuda.syncthreads()


@pytest.mark.parametrize("tiles, use_ticket", [(1000, True), (20, False)])
def test_waiting_for_a_block_that_has_started_or_fits(tiles, use_ticket):
    data, state = rng.integers(1, 9, tiles), np.zeros(tiles + 1, np.int64)
    chained_scan[tiles, 64](state, data, use_ticket)
    assert np.array_equal(state[1:], np.cumsum(data))


@intrinsic
def load4(context, array, index):
    def generate(context, builder, signature, args):
        pointer = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        function = ir.FunctionType(ir.LiteralStructType([ir.FloatType()] * 4), [pointer.type])
        result = builder.asm(function, "ld.global.nc.v4.f32 {$0,$1,$2,$3}, [$4];", "=f,=f,=f,=f,l", [pointer], False)
        return context.make_tuple(builder, signature.return_type, [builder.extract_value(result, i) for i in range(4)])

    return types.UniTuple(float32, 4)(array, types.int64), generate


@cuda.jit
def sum4(out, data):
    a, b, c, d = load4(data, 4 * cuda.grid(1))
    out[cuda.grid(1)] = a + b + c + d


def test_vector_load_and_its_alignment():
    data, out = cuda.to_device(np.arange(132, dtype=np.float32)), np.zeros(32, np.float32)
    sum4[1, 32](out, data)
    assert np.array_equal(out, 16 * np.arange(32) + 6)
    with pytest.raises(vgpu.KernelFault, match="misaligned global load of 16 bytes"):
        sum4[1, 32](out, data[1:])


def test_half_complex_and_wide_atomics():
    @cuda.jit
    def kernel(halves, squares, totals, values):
        i = cuda.grid(1)
        halves[i] = values[i].real
        squares[i] = values[i] * values[i]
        cuda.atomic.add(totals, 0, i << 33)
        cuda.atomic.max(totals, 1, i << 33)

    values = (rng.integers(-5000, 5000, 64) + 1j * rng.integers(-9, 9, 64)).astype(np.complex128)
    halves, squares, totals = np.zeros(64, np.float16), np.zeros_like(values), np.zeros(2, np.int64)
    kernel[2, 32](halves, squares, totals, values)
    assert np.array_equal(halves, values.real.astype(np.float16))
    assert np.array_equal(squares, values * values)
    assert totals.tolist() == [2016 << 33, 63 << 33]


def test_cached_kernels_in_child_processes(tmp_path: Path):
    (tmp_path / "child.py").write_text(
        "import numpy as np\nfrom numba import cuda\n"
        "@cuda.jit(cache=True)\ndef fill(a): a[0] = 7\n"
        "a = np.zeros(1); fill[1, 1](a); print(a[0], len(fill.stats.cache_hits))\n"
    )
    command = [sys.executable, "-W", "ignore", str(tmp_path / "child.py")]
    assert [subprocess.check_output(command, text=True) for _ in range(2)] == ["7.0 0\n", "7.0 1\n"]


# Schedules


@cuda.jit
def atomic_sum(out, data):
    cuda.atomic.add(out, 0, data[cuda.grid(1)])


def test_float_atomics_vary_with_the_seed():
    arguments = atomic_sum, 16, 128, np.zeros(1, np.float32), rng.standard_normal(2048, np.float32)
    with vgpu.options(seed=1):
        first = outcomes(*arguments)
    with vgpu.options(seed=1):
        assert outcomes(*arguments) == first and len(first) > 1
    with vgpu.options(ordered=True):
        assert len(outcomes(*arguments)) == 1


@cuda.jit
def exchange(out, distance, synchronise):
    shared = cuda.shared.array(64, int32)
    shared[cuda.threadIdx.x] = cuda.threadIdx.x
    if synchronise:
        cuda.syncthreads()
    out[cuda.threadIdx.x] = shared[cuda.threadIdx.x ^ distance]


@pytest.mark.parametrize("distance", [1, 32])
def test_missing_barrier_gives_wrong_answers(distance):
    out, expected = np.zeros(64, np.int64), (np.arange(64) ^ distance).tobytes()
    assert outcomes(exchange, 1, 64, out, distance, True) == {expected}
    assert expected not in outcomes(exchange, 1, 64, out, distance, False)


def test_unprotected_update_is_lost():
    @cuda.jit
    def increment(out):
        out[0] += 1

    assert np.int64(256).tobytes() not in outcomes(increment, 4, 64, np.zeros(1, np.int64))


# Planted faults


@cuda.jit
def faulty(out, case, index):
    shared, local, thread = cuda.shared.array(8, float32), cuda.local.array(8, float32), cuda.threadIdx.x
    if case == 0 and thread == 5 and cuda.blockIdx.x == 1:
        out[index] = 0
    elif case == 1:
        out[0] = shared[index]
    elif case == 2:
        for i in range(8):
            local[(i + index) % 8] = thread
        out[0] = local[index]
    elif case == 3:
        out[0] = cuda.shared.array(0, float32)[index]
    elif case == 4 and thread < 40:
        cuda.syncthreads()
    elif case == 5 and thread % 32 < 16:
        out[0] = cuda.shfl_sync(FULL, thread, 0)
    elif case == 6:
        cuda.syncwarp(1)
    elif case == 7:
        out[0] = cuda.ballot_sync(24 if cuda.laneid == 3 else FULL, True)
    elif case == 8:
        while cuda.atomic.add(out, 1, 0) == 0:
            pass
    elif case == 9:
        if thread < 32:
            cuda.syncthreads()
        else:
            out[0] = cuda.syncthreads_count(1)


@pytest.mark.parametrize(
    "case, index, message",
    [
        (0, 8, r"faulty, block \(1, 0, 0\), thread \(5, 0, 0\): out-of-bounds global store .* offset 32 of a 32-byte"),
        (0, -9, "out-of-bounds global store of 4 bytes at offset -4"),
        (1, 8, "out-of-bounds shared load"),
        (2, 8, "out-of-bounds local load"),
        (3, 4, "out-of-bounds shared load .* 16-byte array"),
        (4, 0, "divergent barrier: 24 of the block's 64 threads exited"),
        (5, 0, "names absent lanes 0xffff0000"),
        (6, 0, "leaves out the calling lane"),
        (7, 0, "deadlock: warp mask 0xffffffff names lane 3"),
        (8, 0, "deadlock: waiting for a change"),
        (9, 0, "divergent barrier: threads wait at different instructions"),
    ],
)
def test_fault_is_reported(case, index, message):
    with pytest.raises(vgpu.KernelFault, match=message):
        faulty[2, 64, 0, 16](np.zeros(8, np.float32), case, index)


def test_exited_threads_can_be_allowed():
    with vgpu.options(allow_exited=True):
        for case in 4, 5:
            faulty[2, 64](np.zeros(8, np.float32), case, 0)


def test_waiting_for_a_block_that_cannot_start():
    tiles = 64 * cuda.get_current_device().MULTIPROCESSOR_COUNT
    with pytest.raises(vgpu.KernelFault, match="deadlock"):
        chained_scan[tiles, 64](np.zeros(tiles + 1, np.int64), np.ones(tiles, np.int64), False)


def test_endless_loop_times_out():
    with vgpu.options(timeout=1), pytest.raises(vgpu.KernelFault, match="still running"):
        run_ptx("again: add.u32 d32, d32, 2; setp.ne.u32 p, d32, 1; @p bra again", [0])


def test_fresh_memory_is_poisoned():
    out = np.zeros(8, np.float32)
    faulty[1, 1](out, 1, 0)
    assert np.isnan(out[0]) and np.isnan(cuda.device_array(4, np.float64).copy_to_host()).all()


def test_use_after_free():
    cuda.current_context()
    pointer = call(driver.cuMemAllocAsync, 32, 0)
    call(driver.cuMemsetD32Async, pointer, 7, 8, 0)
    assert driver.cuMemsetD32Async(pointer, 7, 9, 0) == (driver.CUresult.CUDA_ERROR_INVALID_VALUE,)
    assert run_ptx("ld.global.u32 d32, [a64+28]", [int(pointer)]) == 7
    call(driver.cuMemFreeAsync, pointer, 0)
    with pytest.raises(vgpu.KernelFault, match="use-after-free"):
        run_ptx("ld.global.u32 d32, [a64]", [int(pointer)])


def test_failed_call_keeps_nothing_of_its_caller():
    def probe(array: np.ndarray) -> weakref.ref:
        assert error_of(driver.cuMemGetAddressRange, array.ctypes.data) == "NOT_FOUND"
        return weakref.ref(array)

    reference = probe(np.zeros(1))
    assert reference() is None


def test_host_cannot_read_device_memory():
    code = "import ctypes; from numba import cuda; a = cuda.device_array(1)\n"
    code += "ctypes.string_at(a.__cuda_array_interface__['data'][0], 1)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGSEGV


@pytest.mark.parametrize(
    "shape", [(1, 1025), (1, (32, 33)), ((1, 65536), 1), ((1, 1, 65536), 1), (0, 1), (1, 1, 0, 49152)]
)
def test_invalid_launch(shape):
    with pytest.raises(Exception, match=r"CUDA_ERROR_INVALID_VALUE|must be >= 1"):
        faulty[shape](np.zeros(8, np.float32), -1, 0)


def test_launch_bounds():
    kernel = cuda.jit(launch_bounds=64)(atomic_sum.py_func)
    with pytest.raises(Exception, match="bound is 64 threads"):
        kernel[1, 128](np.zeros(1), np.zeros(128))


def test_bad_and_unsupported_ptx(capfd):
    with pytest.raises(AssertionError, match="INVALID_PTX"):
        run_ptx("add.f32 d32, a64, b32", [0])
    with pytest.raises(AssertionError, match="NOT_SUPPORTED"):
        run_ptx("prmt.b32.f4e d32, a32, b32, c32", [0])
    assert "unsupported PTX instruction `prmt.b32.f4e" in capfd.readouterr().err


# Fences

# Each of two blocks stores a word and counts itself in. The last to arrive reads the other's word.
HANDOVER = """setp.ne.u32 p, n, 0; mov.u64 t, words; mov.u32 n, %ctaid.x; mad.wide.u32 a64, n, 4, t;
    xor.b32 n, n, 1; mad.wide.u32 b64, n, 4, t; mov.u64 t, counter; mov.u32 c32, 0;
    {store}; {release}; @!p {count} c32, [t], 1; {acquire}; setp.eq.u32 p, c32, 1; {load}"""
RIGHT = {
    "store": "@!p st.global.u32 [a64], 7",
    "release": "membar.gl",
    "count": "atom.global.add.u32",
    "acquire": "membar.gl",
    "load": "@p ld.global.u32 d32, [b64]",
}
NOTHING, BY_OTHERS, ATOMICALLY = "mov.u32 d32, 0", "@p st.global.u32 [a64], 7", "@!p atom.exch.b32 n, [a64], 7"
READ_BY_ALL = "bar.red.or.pred p, 0, p; @p ld.global.u32 d32, [b64]"


def hand_over(**changes: str) -> int:
    body = HANDOVER.format(**RIGHT | changes)
    return run_ptx(body, threads=64, preamble=".global .u32 counter; .global .u32 words[2];").max()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"release": "fence.sc.sys", "acquire": "fence.acq_rel.gpu"},
        {"release": NOTHING, "count": "atom.acq_rel.gpu.global.add.u32", "acquire": NOTHING},
        {"store": BY_OTHERS, "release": "bar.sync 0; @!p membar.gl"},
        {"store": BY_OTHERS, "release": "bar.warp.sync -1; @!p membar.gl"},
        {"acquire": "@!p membar.gl", "load": READ_BY_ALL},
        {"store": "@!p st.volatile.u32 [a64], 7", "release": NOTHING, "load": "@p ld.volatile.u32 d32, [b64]"},
        {"store": ATOMICALLY, "release": NOTHING, "load": "@p ld.u32 d32, [b64]; @p atom.cas.b32 n, [b64], d32, 1"},
    ],
    ids=str,
)
def test_published_store_may_be_read(changes):
    with vgpu.options(check_fences=True):
        assert hand_over(**changes) == 7


@pytest.mark.parametrize(
    "changes",
    [
        {"release": NOTHING},
        {"acquire": NOTHING},
        {"acquire": NOTHING, "load": "@p ld.volatile.global.u32 d32, [b64]"},
        {"release": "membar.cta"},
        {"count": "atom.cta.global.add.u32"},
        {"release": NOTHING, "count": "atom.acquire.gpu.global.add.u32"},
        {"store": "membar.gl", "release": RIGHT["store"]},
        {"store": BY_OTHERS, "release": "vote.sync.ballot.b32 n, p, -1; membar.gl"},
        {"store": ATOMICALLY, "release": NOTHING},
        {"load": "@p ld.global.nc.u32 d32, [b64]"},
    ],
    ids=str,
)
def test_unpublished_store_is_a_fault(changes):
    assert hand_over(**changes) == 7
    with vgpu.options(check_fences=True), pytest.raises(vgpu.KernelFault, match=r"unordered read|non-coherent load"):
        hand_over(**changes)


@cuda.jit
def relay(flags, values, careless):
    tile = cuda.atomic.add(flags, 0, 1) + 1
    while tile > 1 and cuda.atomic.add(flags, tile - 1, 0) == 0:
        pass
    if tile != careless:
        cuda.threadfence()
    values[tile] = values[tile // 2] + 1
    cuda.threadfence()
    cuda.atomic.exch(flags, tile, 1)


def test_order_passes_along_a_chain_of_blocks():
    values = np.zeros(201, np.int64)
    with vgpu.options(check_fences=True):
        relay[200, 1](np.zeros(201, np.int32), values, 0)
        with pytest.raises(vgpu.KernelFault, match="unordered read"):
            relay[200, 1](np.zeros(201, np.int32), values.copy(), 150)
    assert values.tolist() == [tile.bit_length() for tile in range(201)]


@cuda.jit
def rotate(out, data, synchronise):
    data[cuda.grid(1)] = cuda.grid(1)
    if synchronise:
        cuda.cg.this_grid().sync()
    out[cuda.grid(1)] = data[(cuda.grid(1) + 32) % data.size]


def test_grid_barrier_orders_stores():
    out, data = np.zeros(128, np.int64), np.zeros(128, np.int64)
    with vgpu.options(check_fences=True):
        rotate[4, 32](out, data, True)
        assert np.array_equal(out, np.roll(data, -32))
        with pytest.raises(vgpu.KernelFault, match="unordered read"):
            rotate[4, 32](out, data, False)


# Streams

BLOCKING, NON_BLOCKING, LEGACY, PER_THREAD = 0, 1, driver.CU_STREAM_LEGACY, driver.CU_STREAM_PER_THREAD


def new_stream(flags: int = NON_BLOCKING) -> int:
    cuda.current_context()
    return int(call(driver.cuStreamCreate, flags))


def error_of(function, *args) -> str:
    return function(*args)[0].name.removeprefix("CUDA_").removeprefix("ERROR_").removeprefix("STREAM_CAPTURE_")


def new_word(value: int = 0) -> int:
    cuda.current_context()
    word = int(call(driver.cuMemAlloc, 4))
    call(driver.cuMemsetD32, word, value, 1)
    cuda.synchronize()
    return word


def read(word: int, stream: int = LEGACY) -> int:
    value = np.zeros(1, np.int32)
    call(driver.cuMemcpyDtoHAsync, value, word, 4, stream)
    return int(value[0])


def order(earlier: int, later: int) -> None:
    event = call(driver.cuEventCreate, 0)
    call(driver.cuEventRecord, event, earlier)
    call(driver.cuStreamWaitEvent, later, event, 0)
    call(driver.cuEventDestroy, event)


@cuda.jit((types.CPointer(int32), types.CPointer(int32), int32))
def add_word(target, source, amount):
    target[0] = source[0] + amount


def add(target: int, source: int, amount: int, stream: int) -> None:
    add_word[1, 1, cuda.external_stream(stream)](target, source, amount)


def hostile_outcomes(program) -> set:
    """What a program returns under a number of seeds; a fault counts as its kind."""
    results = set()
    for seed in range(1, 25):
        with vgpu.options(async_streams=True, seed=seed):
            try:
                result = program()
                cuda.synchronize()
            except vgpu.KernelFault as fault:
                result = str(fault).split(": ")[1].split()[0]
                with contextlib.suppress(vgpu.KernelFault):
                    cuda.synchronize()
            results.add(result)
    return results


@pytest.mark.parametrize(
    "producer, consumer, is_implied",
    [
        (NON_BLOCKING, NON_BLOCKING, False),
        (BLOCKING, BLOCKING, False),
        ("legacy", NON_BLOCKING, False),
        (NON_BLOCKING, "legacy", False),
        ("per thread", BLOCKING, False),
        ("legacy", BLOCKING, True),
        (BLOCKING, "legacy", True),
        ("per thread", "legacy", True),
        ("per thread", "per thread", True),
    ],
)
def test_missing_wait_gives_wrong_answers(producer, consumer, is_implied):
    first, second = ({"legacy": 0, "per thread": PER_THREAD}.get(each) for each in (producer, consumer))
    first, second = new_stream(producer) if first is None else first, new_stream(consumer) if second is None else second

    def program(waits: bool) -> int:
        word, out = new_word(), new_word()
        add(word, word, 1, first)
        if waits:
            order(first, second)
        add(out, word, 10, second)
        return read(out, second)

    assert program(False) == 11
    assert hostile_outcomes(lambda: program(True)) == {11}
    assert hostile_outcomes(lambda: program(False)) == {11 if is_implied else 10}


def test_each_thread_has_its_own_default_stream():
    def program() -> int:
        word = new_word()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(add, word, word, 1, PER_THREAD).result()
        return read(word, PER_THREAD)

    assert hostile_outcomes(program) == {0}


@pytest.mark.parametrize("left_out, fault", [(0, "out-of-stream-order"), (1, "use-after-free"), (None, 7)])
def test_stream_ordered_memory_on_another_stream(left_out, fault):
    owner, user = new_stream(), new_stream()

    def program() -> int:
        out, word = new_word(), int(call(driver.cuMemAllocAsync, 4, owner))
        call(driver.cuMemsetD32Async, word, 7, 1, owner)
        if left_out != 0:
            order(owner, user)
        add(out, word, 0, user)
        if left_out != 1:
            order(user, owner)
        call(driver.cuMemFreeAsync, word, owner)
        cuda.synchronize()
        return read(out)

    assert fault in hostile_outcomes(program) <= {fault, 7, 0x7FF77FF7 if left_out == 0 else 7}


def test_plain_free_waits_for_the_device():
    def program() -> int:
        word, out, stream = new_word(7), new_word(), new_stream()
        add(out, word, 0, stream)
        call(driver.cuMemFree, word)
        return read(out)

    assert hostile_outcomes(program) == {7}


@pytest.mark.parametrize("is_pinned", [False, True])
def test_only_pinned_memory_is_used_after_a_copy_returns(is_pinned):
    stream, host = new_stream(), (cuda.pinned_array if is_pinned else np.empty)(2, np.int32)

    def program() -> tuple[int, int]:
        word, host[:] = new_word(), 1
        call(driver.cuMemcpyHtoDAsync, word, host, 4, stream)
        host[:] = 2
        call(driver.cuMemsetD8Async, word + 1, 1, 1, stream)
        call(driver.cuMemcpyDtoHAsync, host[1:], word, 4, stream)
        early = int(host[1])
        call(driver.cuStreamSynchronize, stream)
        return early, int(host[1])

    assert hostile_outcomes(program) == {(2, 0x102) if is_pinned else (0x101, 0x101)}


def test_plain_upload_may_be_unfinished_when_it_returns():
    def program(stream: int) -> int:
        word = new_word()
        call(driver.cuMemcpyHtoD, word, np.int32([5]), 4)
        return read(word, stream)

    assert hostile_outcomes(lambda: program(new_stream(BLOCKING))) == {5}
    assert hostile_outcomes(lambda: program(new_stream(NON_BLOCKING))) == {0}


def test_staged_upload_of_more_than_two_gibibytes():
    words, stream = np.zeros(2**29 + 1, np.int32), new_stream(NON_BLOCKING)
    words[-1], address = 5, call(driver.cuMemAlloc, words.nbytes)
    with vgpu.options(async_streams=True):
        call(driver.cuMemcpyHtoDAsync, address, words, words.nbytes, stream)
        assert read(int(address) + words.nbytes - 4, stream) == 5
    call(driver.cuMemFree, address)


def test_queries_and_host_functions():
    calls = []
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(calls.append)

    def program() -> tuple[bool, int]:
        stream, event, calls[:] = cuda.stream(), cuda.event(), []
        call(driver.cuLaunchHostFunc, int(stream), driver.CUhostFn(ctypes.cast(callback, ctypes.c_void_p).value), 0)
        event.record(stream)
        is_ready = event.query()
        assert is_ready == bool(calls)
        while not event.query():
            pass
        return is_ready, len(calls)

    assert hostile_outcomes(program) == {(False, 1), (True, 1)}


def test_long_queues_and_their_profile():
    word, stream = new_word(), new_stream()
    with vgpu.options(async_streams=True), vgpu.profile() as profile:
        for value in range(5000):
            call(driver.cuMemsetD32Async, word, value, 1, stream)
        add(word, word, 1, stream)
    assert (profile.memsets.count, len(profile.launches), profile.synchronizations, read(word)) == (5000, 1, 0, 5000)


# Graphs

GLOBAL, THREAD_LOCAL, RELAXED = driver.CUstreamCaptureMode


def captured(stream: int, step, flags: int = 0):
    call(driver.cuStreamBeginCapture, stream, GLOBAL)
    step()
    graph = call(driver.cuStreamEndCapture, stream)
    executable = call(driver.cuGraphInstantiate, graph, flags)
    call(driver.cuGraphDestroy, graph)
    return executable


@pytest.fixture
def no_late_frees():
    with cuda.defer_cleanup():
        yield


def test_capture_runs_nothing_and_each_launch_runs_all(no_late_frees):
    word, stream, host = new_word(), new_stream(), cuda.pinned_array(1, np.int32)

    def step() -> None:
        assert int(call(driver.cuStreamIsCapturing, stream)) == int(call(driver.cuStreamGetCaptureInfo, stream)) == 1
        scratch = int(call(driver.cuMemAllocAsync, 4, stream))
        add(scratch, word, 1, stream)
        add(word, scratch, 2, stream)
        call(driver.cuMemFreeAsync, scratch, stream)
        call(driver.cuMemcpyDtoHAsync, host, word, 4, stream)

    executable = captured(stream, step)
    assert (int(call(driver.cuStreamIsCapturing, stream)), read(word, stream)) == (0, 0)
    with vgpu.profile() as profile:
        for on in stream, new_stream(), LEGACY:
            call(driver.cuGraphLaunch, executable, on)
        call(driver.cuGraphExecDestroy, executable)
        cuda.synchronize()
    assert (host[0], len(profile.launches)) == (9, 6)


def test_graph_builder_of_cuda_core(no_late_frees):
    word, builder = new_word(), Device().create_graph_builder().begin_building()
    add_word[1, 1, builder](word, word, 2)
    graph, stream = builder.end_building().complete(), Device().create_stream()
    for _ in range(3):
        graph.launch(stream)
    assert read(word, int(stream.handle)) == 6


@pytest.mark.parametrize("joins_in_time", [True, False])
def test_branches_of_a_graph_race(no_late_frees, joins_in_time):
    main, side = new_stream(), new_stream()

    def program() -> int:
        word, out = new_word(), new_word()

        def step() -> None:
            order(main, side)
            add(word, word, 1, side)
            if joins_in_time:
                order(side, main)
            add(out, word, 10, main)
            order(side, main)

        call(driver.cuGraphLaunch, captured(main, step), main)
        return read(out, main)

    assert hostile_outcomes(program) == ({11} if joins_in_time else {10, 11})


@pytest.mark.parametrize("frees_on_launch", [False, True])
def test_allocation_that_outlives_its_graphs_launch(no_late_frees, frees_on_launch):
    stream, source, words = new_stream(), new_word(7), []

    def step() -> None:
        words.append(int(call(driver.cuMemAllocAsync, 4, stream)))
        add(words[0], source, 1, stream)

    executable = captured(stream, step, frees_on_launch)
    with pytest.raises(vgpu.KernelFault, match="out-of-stream-order"):
        add(source, words[0], 0, stream)
        cuda.synchronize()
    call(driver.cuGraphLaunch, executable, stream)
    assert read(words[0], stream) == 8
    assert error_of(driver.cuGraphLaunch, executable, stream) == ("SUCCESS" if frees_on_launch else "INVALID_VALUE")
    call(driver.cuMemFreeAsync, words[0], stream)
    assert error_of(driver.cuMemFreeAsync, words[0], stream) == "INVALID_VALUE"
    call(driver.cuGraphLaunch, executable, stream)
    assert read(words[0], stream) == 8


@pytest.mark.parametrize(
    "mode, misstep, error, ending",
    [
        (RELAXED, "cuStreamSynchronize(stream)", "UNSUPPORTED", "INVALIDATED"),
        (RELAXED, "cuStreamQuery(stream)", "UNSUPPORTED", "INVALIDATED"),
        (RELAXED, "cuCtxSynchronize()", "UNSUPPORTED", "INVALIDATED"),
        (RELAXED, "cuEventQuery(inside)", "CAPTURED_EVENT", "INVALIDATED"),
        (RELAXED, "cuMemsetD8(word, 0, 4)", "IMPLICIT", "INVALIDATED"),
        (RELAXED, "cuStreamIsCapturing(0)", "IMPLICIT", "SUCCESS"),
        (RELAXED, "cuStreamWaitEvent(stream, outside, 0)", "ISOLATION", "INVALIDATED"),
        (RELAXED, "cuStreamBeginCapture(stream, mode)", "ILLEGAL_STATE", "SUCCESS"),
        (RELAXED, "cuStreamBeginCapture(0, mode)", "UNSUPPORTED", "SUCCESS"),
        (RELAXED, "cuMemFreeAsync(word, stream)", "INVALID_VALUE", "SUCCESS"),
        (RELAXED, "cuStreamWaitEvent(other, inside, 0) and cuMemsetD8Async(word, 0, 4, other)", "SUCCESS", "UNJOINED"),
        (RELAXED, "cuStreamWaitEvent(other, inside, 0) and cuStreamEndCapture(other)", "UNMATCHED", "INVALIDATED"),
        (RELAXED, "cuStreamBeginCapture(other, mode) and cuStreamWaitEvent(other, inside, 0)", "MERGE", "INVALIDATED"),
        (RELAXED, "cuStreamDestroy(stream) and cuCtxSynchronize()", "SUCCESS", "INVALID_HANDLE"),
        (RELAXED, "cuMemAlloc(4)", "SUCCESS", "SUCCESS"),
        (GLOBAL, "cuMemAlloc(4)", "UNSUPPORTED", "INVALIDATED"),
        (GLOBAL, "cuMemFree(word)", "UNSUPPORTED", "INVALIDATED"),
        (GLOBAL, "cuMemsetD8Async(word, 0, 4, other)", "SUCCESS", "SUCCESS"),
        (GLOBAL, "cuThreadExchangeStreamCaptureMode(RELAXED) and cuEventQuery(outside)", "SUCCESS", "SUCCESS"),
        (GLOBAL, "in_thread(cuEventQuery, outside)", "UNSUPPORTED", "INVALIDATED"),
        (THREAD_LOCAL, "in_thread(cuEventQuery, outside)", "SUCCESS", "SUCCESS"),
        (THREAD_LOCAL, "in_thread(cuStreamEndCapture, stream)", "WRONG_THREAD", "ILLEGAL_STATE"),
    ],
)
def test_call_during_capture(no_late_frees, mode, misstep, error, ending):
    word, stream, other = new_word(), new_stream(BLOCKING), new_stream()
    inside, outside = call(driver.cuEventCreate, 0), call(driver.cuEventCreate, 0)
    call(driver.cuEventRecord, outside, other)
    call(driver.cuEventSynchronize, outside)
    call(driver.cuStreamBeginCapture, stream, mode)
    call(driver.cuMemsetD8Async, word, 1, 4, stream)
    call(driver.cuEventRecord, inside, stream)
    with ThreadPoolExecutor(1) as pool:
        names = {"in_thread": lambda *args: pool.submit(*args).result(), "RELAXED": RELAXED}
        errors = [error_of(eval, misstep, vars(driver) | locals() | names), error_of(driver.cuStreamEndCapture, stream)]
    driver.cuStreamEndCapture(other)
    call(driver.cuThreadExchangeStreamCaptureMode, GLOBAL)
    assert errors == [error, ending]
    assert read(word) == 0


def test_a_reset_context_is_dead_until_it_is_retained():
    code = """if True:
        from cuda.bindings import driver
        driver.cuInit(0)
        driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
        for step in driver.cuDevicePrimaryCtxReset, driver.cuDevicePrimaryCtxRetain:
            step(0)
            print(driver.cuMemAlloc(8)[0].name)"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.split() == ["CUDA_ERROR_CONTEXT_IS_DESTROYED", "CUDA_SUCCESS"]


# Options that are fixed for a process


def rerun(test, *options: str) -> None:
    command = Path(__file__).with_name("run"), *options, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"
    subprocess.run([*command, f"{__file__}::{test.__name__}"], check=True)


def test_null_launch():
    if not vgpu.settings.settings.null_launch:
        return rerun(test_null_launch, "--null-launch")
    out, stream = cuda.to_device(np.ones(8, np.float32)), cuda.stream()
    with vgpu.profile() as profile:
        faulty[2, 64, stream](out, 0, 8)
        order(int(stream), LEGACY)
        assert not out.copy_to_host().any() and cuda.device_array(2**40, np.uint8).size == 2**40
    assert (profile.launches, profile.synchronizations, profile.allocations.count) == ([], 0, 0)


def test_two_devices():
    if len(cuda.gpus) == 1:
        return rerun(test_two_devices, "--devices", "2")
    cuda.gpus[1].get_primary_context()  # later, numba would drop the current context as it did this
    near, near_stream, near_event = new_word(1), new_stream(), call(driver.cuEventCreate, 0)
    ordinal = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    with cuda.gpus[1]:
        far, far_stream = new_word(2), new_stream()
        assert [call(driver.cuPointerGetAttribute, ordinal, word) for word in (near, far)] == [0, 1]
        add(far, far, 1, far_stream)
        assert read(far, far_stream) == 3
        with pytest.raises(vgpu.KernelFault, match="wrong-device global load"):
            add(far, near, 0, LEGACY)
            cuda.synchronize()
        assert error_of(driver.cuMemsetD8, near, 0, 4) == "INVALID_VALUE"
        assert error_of(driver.cuEventRecord, near_event, far_stream) == "INVALID_HANDLE"

    def program(waits: bool) -> int:
        call(driver.cuMemsetD32Async, near, 5, 1, near_stream)
        if waits:
            order(near_stream, far_stream)
        call(driver.cuMemcpyDtoDAsync, far, near, 4, far_stream)
        result = read(far, far_stream)
        call(driver.cuMemsetD32Async, near, 0, 1, near_stream)
        return result

    assert hostile_outcomes(lambda: program(True)) == {5}
    assert hostile_outcomes(lambda: program(False)) == {0}


# Contraction and the profile


@cuda.jit
def multiply_add(out, x):
    out[0] = x[0] * x[1] + x[2]


@cuda.jit
def multiply_then_add(out, x):
    out[0] = cuda.libdevice.fmul_rn(x[0], x[1]) + x[2]


def test_contraction():
    x, out = np.float32([1 + 2**-12, 1 + 2**-12, -1]), np.zeros(1, np.float32)
    fused, separate = np.float32([2**-11 + 2**-24, 2**-11])
    with vgpu.profile() as profile, vgpu.options(contract=True):
        assert outcomes(multiply_add, 1, 1, out, x, runs=1) == {fused.tobytes()}
        assert outcomes(multiply_then_add, 1, 1, out, x, runs=1) == {separate.tobytes()}
        for subtraction, sign in ("d32, n, c32", 1), ("d32, c32, n", -1):
            result = run_ptx(f"mul.f32 n, a32, b32; sub.f32 {subtraction}", *np.abs(x).view(np.uint32)[:, None])
            assert result == (sign * fused).view(np.uint32)
    assert [(each.fmas, len(each.fusable)) for each in profile.launches] == [(1, 0), (0, 0), (0, 1), (0, 1)]
    with vgpu.options(contract=False):
        assert run_ptx("mul.f32 n, a32, b32; add.f32 d32, n, c32", *x.view(np.uint32)[:, None]) == separate.view(
            np.uint32
        )


def test_profile():
    @cuda.jit
    def gather(out, data, stride, laps):
        i = cuda.grid(1)
        total = data[i * stride]
        for _ in range(laps if i == 0 else 0):
            total = math.sqrt(total)
        cuda.atomic.add(out, i % 4, total)

    with cuda.defer_cleanup(), vgpu.profile() as profile:
        out, data = cuda.device_array(4, np.float32), cuda.to_device(np.ones(2048, np.float32))
        gather[2, 128](out, data, 1, 0)
        gather[2, 128](out, data, 8, 1000)
        out.copy_to_host()
    dense, sparse = profile.launches
    assert (dense.loads.bytes, dense.loads.requests, dense.loads.sectors, sparse.loads.sectors) == (1024, 8, 32, 256)
    assert (dense.unique_sectors, dense.atomics, dense.hottest_address) == (33, 256, 64)
    assert dense.longest_thread < 100 < 1000 < sparse.longest_thread < sparse.instructions
    assert dense.registers == next(iter(gather.get_regs_per_thread().values())) > 0
    assert (profile.allocations.count, profile.peak_bytes) == (2, 8208)
    assert (profile.to_device.bytes, profile.to_host.bytes, profile.synchronizations) == (8192, 16, 2)
    assert "gather" in str(profile)


# Instructions

FORMATS = {"f16": (10, 5), "bf16": (7, 8), "f32": (23, 8), "f64": (52, 11)}


def exact(bits: int, type: str) -> Fraction:
    fraction_bits, exponent_bits = FORMATS[type]
    exponent, fraction = divmod(bits % 2 ** sum(FORMATS[type]), 2**fraction_bits)
    scale = Fraction(2) ** (max(exponent, 1) - 2 ** (exponent_bits - 1) + 1 - fraction_bits)
    return (-1) ** (bits >> sum(FORMATS[type])) * (fraction + bool(exponent) * 2**fraction_bits) * scale


def rounded(value: Fraction, type: str, mode: str) -> int:
    """Finds the two neighbours of `value` by bisection over the bit patterns, and picks one."""
    low, high = 0, (2 ** FORMATS[type][1] - 1) << FORMATS[type][0]
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if exact(middle, type) <= abs(value) else (low, middle)
    below, above = abs(value) - exact(low, type), exact(high, type) - abs(value)
    up = (below, low % 2) > (above, 0) if mode == "rn" else below and mode == ("rm" if value < 0 else "rp")
    return (value < 0) << sum(FORMATS[type]) | (high if up else low)


def samples(type: str) -> list[int]:
    """Finite values: many of similar size, and some from the whole range."""
    if type not in FORMATS:
        return [int(x) >> int(shift) for x, shift in zip(rng.integers(0, 2**63, 128), rng.integers(0, 60, 128))]
    fraction_bits, exponent_bits = FORMATS[type]
    near_one = 2 ** (exponent_bits - 1) + rng.integers(-14, 14, 80)
    exponents = [*near_one, *rng.integers(0, 2**exponent_bits - 1, 40), *[0] * 8]
    signs, fractions = rng.integers(0, 2, 128), rng.integers(1, 2**fraction_bits, 128)
    return [
        (int(s) << exponent_bits | int(e)) << fraction_bits | int(f) for s, e, f in zip(signs, exponents, fractions)
    ]


OPERATIONS = {"add": lambda a, b: a + b, "mul": lambda a, b: a * b, "div": lambda a, b: a / b, "cvt": lambda a: a}
OPERATIONS["fma"] = lambda a, b, c: a * b + c


@pytest.mark.parametrize(
    "opcode",
    """add.rn.f16 mul.rn.f16 fma.rn.f16 add.rn.bf16 mul.rn.bf16 fma.rn.bf16 add.rz.f32 mul.rm.f32 div.rp.f32
    div.rn.f32 fma.rn.f32 fma.rm.f32 add.rp.f64 div.rz.f64 fma.rn.f64 cvt.rn.f16.f32 cvt.rz.f16.f32 cvt.rn.f16.f64
    cvt.rn.bf16.f32 cvt.rm.bf16.f64 cvt.rp.f32.f64 cvt.rn.f32.f64 cvt.rn.f32.u64 cvt.rz.f32.s64 cvt.rp.f64.u64
    cvt.rn.bf16.s64""".split(),
)
def test_rounding(opcode):
    name, mode, target, origin = [*opcode.split("."), opcode.split(".")[-1]][:4]
    inputs = [samples(origin) for _ in range(OPERATIONS[name].__code__.co_argcount)]
    registers = [f"d{target[-2:]}", *(letter + origin[-2:] for letter in "abc"[: len(inputs)])]
    for row, result in zip(zip(*inputs), run_ptx(f"{opcode} {', '.join(registers)}", *inputs)):
        value = OPERATIONS[name](*(exact(bits, origin) if origin in FORMATS else Fraction(bits) for bits in row))
        assert not value or result == rounded(value, target, mode), [hex(bits) for bits in row]


NAN, ONE, MINUS = 0x7FC00123, 0x3F800000, 0x80000000
SHARED = "{ .shared .b32 s; st.shared.b32 [s], a32; red.shared.add.f32 [s], b32; ld.shared.b32 d32, [s]; }"
COPY = ".shared .b64 s; cp.async.ca.shared.global [s], [row], 8, 2; cp.async.commit_group; "


@pytest.mark.parametrize(
    "body, inputs, expected",
    [
        ("add.f32 d32, a32, b32", (NAN, ONE), 0x7FFFFFFF),
        ("min.f32 d32, a32, b32", (NAN, ONE), ONE),
        ("max.NaN.f32 d32, a32, b32", (ONE, NAN), 0x7FFFFFFF),
        ("min.f32 d32, a32, b32", (0, MINUS), MINUS),
        ("max.f16x2 d32, a32, b32", (0x7E003C00, 0xBC004000), 0xBC004000),
        ("mul.ftz.f32 d32, a32, b32", (MINUS + 1, ONE), MINUS),
        ("add.sat.f32 d32, a32, b32", (ONE, ONE), ONE),
        ("cvt.rzi.s32.f32 d32, a32", (0x7F000000,), 0x7FFFFFFF),
        ("cvt.rni.s32.f32 d32, a32", (0x40200000,), 2),
        ("cvt.rn.bf16x2.f32 d32, a32, b32", (ONE, NAN), 0x3F807FFF),
        ("cvt.sat.s8.s32 d32, a32", (2**32 - 500,), 2**32 - 128),
        ("red.global.add.f32 [row], b32; ld.b32 d32, [row]", (1, 1), 0),
        (SHARED, (1, 1), 2),
        (COPY + "cp.async.wait_group 0; ld.shared.b32 d32, [s]", (0x12345678,), 0x5678),
        (COPY + "cp.async.wait_group 1; ld.shared.b32 d32, [s]", (0x12345678,), 0x7FF77FF7),
        ("red.global.v2.f32.add [row], {b32, b32}; ld.b64 d64, [row]", (0, ONE), ONE << 32 | ONE),
        ("atom.cas.b16 c16, [row], a16, b16; ld.b16 d16, [row]", (5, 6), 6),
        ("sub.cc.u32 n, a32, b32; subc.u32 d32, c32, 0", (1, 2, 10), 9),
        ("mad.lo.cc.u32 n, a32, a32, b32; madc.hi.u32 d32, a32, a32, 0", (FULL, FULL), FULL),
        ("mul.hi.s64 d64, a64, b64", (2**64 - 2, 2**62), 2**64 - 1),
        ("rem.s32 d32, a32, b32", (2**32 - 7, 3), FULL),
        ("bfe.s32 d32, a32, 4, 4", (0xA0,), 0xFFFFFFFA),
        ("bfi.b32 d32, a32, b32, 28, 8", (0xFF, 1), 0xF0000001),
        ("bfind.s32 d32, a32", (2**32 - 8,), 2),
        ("prmt.b32 d32, a32, b32, 0x8407", (0x11223380, 0x55667788), 0xFF888055),
        ("lop3.b32 d32, a32, b32, c32, 0x1A", (0xF0, 0xCC, 0xAA), 0x1A),
        ("shf.l.wrap.b32 d32, a32, b32, 36", (0xA0000000, 1), 0x1A),
        ("shl.b32 d32, a32, b32", (1, 32), 0),
        ("to: .branchtargets x, y; brx.idx a32, to; x: add.u32 d32, d32, 1; y: add.u32 d32, d32, 2", (1,), 2),
    ],
)
def test_instruction(body, inputs, expected):
    assert hex(run_ptx(body, *zip(inputs))[0]) == hex(expected)


@pytest.mark.parametrize(
    "body, expected",
    [
        ("shfl.sync.up.b32 d32, i, 2, 0x1800, -1", lambda lane: lane - 2 if lane % 8 >= 2 else lane),
        ("shfl.sync.idx.b32 d32, i, 3, 0x101f, -1", lambda lane: lane // 16 * 16 + 3),
        ("sub.s32 n, i, 5; redux.sync.min.s32 d32, n, -1", lambda lane: 2**32 - 5),
        ("setp.lt.u32 p, i, 7; bar.red.popc.u32 d32, 0, p", lambda lane: 7),
        ("setp.lt.u32 p, i, 4; @p activemask.b32 d32", lambda lane: 15 * (lane < 4)),
    ],
)
def test_collective(body, expected):
    assert run_ptx(body, threads=32).tolist() == [expected(lane) for lane in range(32)]


def test_calls_and_initialisers():
    preamble = """.const .b32 table[3] = {5, 6, 7};
        .global .u64 pointer = generic(table) + 4;
        .func (.param .b32 r) twice(.param .b32 x) {
            .reg .b32 v; ld.param.b32 v, [x]; add.s32 v, v, v; st.param.b32 [r], v; ret;
        }"""
    body = """ld.global.u64 t, [pointer]; ld.b32 n, [t];
        { .param .b32 x, r; st.param.b32 [x], n; call (r), twice, (x); ld.param.b32 d32, [r]; }"""
    assert run_ptx(body, threads=1, preamble=preamble) == 12
