"""The tools with which users check the promise: fingerprint, check_deterministic and python -m segred."""

import hashlib
import inspect
import itertools
import sys

import numpy as np
import pytest
from layouts import LAYOUTS, placed
from oracle import COMPLEX, FLOATS, ids_of_lengths, near_one, wild
from programs import BOXES, IMAGE, IMAGES

import segred
from segred.__main__ import main
from segred.testing import _pinned, check_deterministic, fingerprint


def test_a_fingerprint_is_the_documented_hash():
    text = b"float32 [1, 2]\n" + bytes.fromhex("0000803f ffffffff")
    assert fingerprint(np.float32([[1, np.nan]])) == hashlib.sha256(text).hexdigest()[:32]


def test_dtype_shape_and_every_bit_count():
    zeros, last = np.zeros(70_000, np.float32), np.zeros(70_000, np.float32)
    last[-1] = 1e-45
    arrays = (
        zeros,
        -zeros,
        last,
        zeros.view(np.int32),
        zeros.reshape(2, -1),
        zeros[:0],
        zeros[0],
        zeros[:1],
        [True],
        [1],
    )
    assert len(set(map(fingerprint, arrays))) == len(arrays)


@pytest.mark.parametrize("dtype", FLOATS + COMPLEX)
def test_all_nans_are_alike(dtype):
    plain = np.array([np.nan, 1], dtype)
    other = plain.copy()
    other.view(np.uint8)[: plain.real.itemsize] = 0xFF
    assert fingerprint(plain) == fingerprint(other) != fingerprint(np.array([np.inf, 1], dtype))
    assert other.view(np.uint8)[0] == 0xFF != plain.view(np.uint8)[0]


def test_arrays_of_two_dtypes_are_not_merged():
    with pytest.raises(TypeError, match="several dtypes"):
        fingerprint((np.int64([2**62 + 1]), np.ones(1)))


def test_the_layout_and_the_device_do_not_count(device, rng):
    data = wild(rng, (6, 4))
    assert {fingerprint(placed(device, layout(data))) for layout in LAYOUTS.values()} == {fingerprint(data)}


def test_the_library_does_not_count(rng):
    torch, jnp, data = pytest.importorskip("torch"), pytest.importorskip("jax.numpy"), wild(rng, (6, 4))
    assert fingerprint(torch.tensor(data, requires_grad=True)) == fingerprint(jnp.asarray(data)) == fingerprint(data)
    assert fingerprint(torch.tensor(data).bfloat16()) == fingerprint(jnp.asarray(data, jnp.bfloat16))


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        (
            np.float32([[1, 2], [3, 4]]),
            np.float32([[1, 2], [3 + 2**-20, 4]]),
            r"1 of 4 .*\n  \[1, 0\]: 3.0, then .* \(4 ulp\)",
        ),
        (np.zeros(9), np.arange(9) * -5e-324, r"9 of 9 elements, by up to 8 ulp\n(.*\n){3}  \[8\]"),
        (np.float16([6e-8]), np.float16([-6e-8]), "by up to 2 ulp"),
        (-np.inf, np.inf, rf"by up to {2 * 0x7FF << 52} ulp\n  \[\]"),
        (np.complex64([1j]), np.complex64([1.0000001j]), "1 of 1 elements, by up to 1 ulp"),
        ([1.0, np.nan], [np.nan, -np.nan], "1 of 2 elements, 1 of them NaN in one run only"),
        ({"a": (0, [-3])}, {"a": (0, [4])}, r"result\['a'\]\[1\]: 1 of 1 elements, by up to 7\n"),
        ([1.0], [1.0, 1.0], r"shape \(1,\), then float64 of shape \(2,\)"),
        (0.0, -0.0, "in the sign of a zero"),
        ([0.5, 2**53], [0.5, 2**53 + 1], r"result\[1\]: 1 of 1 elements, by up to 1\n"),
        ([1.0, np.float32([1, 1])], [1.0, np.float32([1, 1 + 2**-23])], "by up to 1 ulp"),
        ((1, 2), (1,), r"returned \['result\[0\]'\], but"),
    ],
)
def test_a_difference_is_described(first, later, message):
    with pytest.raises(AssertionError, match=f"(?s)^run 3 .*{message}"):
        check_deterministic(next, iter([first, first, later]))


def test_sparse_results_are_compared():
    torch, sparse = pytest.importorskip("torch"), pytest.importorskip("scipy.sparse")
    for make in (sparse.csr_array, lambda values: torch.tensor(values).to_sparse(1)):
        check_deterministic(make, [[0.0, 1.0]])
        with pytest.raises(AssertionError, match=r"result\.(data|values): 1 of"):
            check_deterministic(next, map(make, ([[0.0, 1.0]], [[0.0, 2.0]])))


def test_a_matrix_is_more_than_its_values():
    with pytest.raises(AssertionError, match=r"result\.indices"):
        check_deterministic(next, (segred.COO(([1.0], [0], [column]), (1, 2)) for column in range(2)))


def test_a_reused_buffer_hides_no_difference():
    buffer, runs = np.zeros(1), itertools.count()
    with pytest.raises(AssertionError, match="run 2"):
        check_deterministic(lambda: np.add(next(runs), [0.0], out=buffer))


def test_a_check_that_could_not_fail_is_refused():
    with pytest.raises(TypeError, match="returned no array"):
        check_deterministic(lambda: None)
    with pytest.raises(ValueError, match="repeats"):
        check_deterministic(np.ones, 1, repeats=1)


@pytest.mark.cuda
def test_atomics_are_caught(rng):
    data, ids = map(segred.cuda.to_device, (wild(rng, (30_000, 8)), rng.integers(0, 9, 30_000)))
    with pytest.raises(AssertionError, match="ulp"), segred.deterministic_mode(False):
        check_deterministic(segred.unsorted_segment_sum, data, ids, repeats=20)


IDS = ids_of_lengths([600, 0, 40])
SHUFFLED, INDICES = np.random.default_rng(0).permutation(IDS), np.arange(640, dtype=np.int32) % 2
ROWS, SCALARS, CROPS = (640, 8), (640,), (2, 9, 9, 3)
REDUCTIONS = "sum prod min max mean sqrt_n argmin argmax var std logsumexp softmax log_softmax"
# For each operation, the shapes of the arguments that have gradients, and a call with those.
CALLS = {
    **{f"segment_{name}": ([ROWS], lambda f, x: f(x, IDS)) for name in REDUCTIONS.split()},
    **{f"unsorted_segment_{name}": ([ROWS], lambda f, x: f(x, SHUFFLED)) for name in REDUCTIONS.split()},
    **{
        f"sparse_segment_{name}": ([ROWS, SCALARS], lambda f, x, w: f(x, INDICES, IDS, weights=w))
        for name in ("sum", "mean", "sqrt_n")
    },
    "unique_segment_sum": ([ROWS], lambda f, x: f(x, SHUFFLED)[1]),
    "bincount": ([SCALARS], lambda f, w: f(SHUFFLED, w)),
    "gather": ([ROWS], lambda f, x: f(x, SHUFFLED)),
    "sparse_dense_matmul": ([SCALARS, (2, 8)], lambda f, a, b: f(segred.COO((a, SHUFFLED, INDICES), (3, 2)), b)),
    "crop_and_resize": ([IMAGE, BOXES], lambda f, x, boxes: f(x, boxes, IMAGES, CROPS[1:3])),
    "crop_and_resize_grad_image": ([CROPS, BOXES], lambda f, g, boxes: f(g, boxes, IMAGES, IMAGE)),
    "crop_and_resize_grad_boxes": ([CROPS, IMAGE, BOXES], lambda f, g, x, boxes: f(g, x, boxes, IMAGES)),
    "stack": ([ROWS], lambda f, x: f([x, x])),
    "unstack": ([(2, 8)], lambda f, x: f(x)[1]),
}


def test_every_public_operation_is_checked():
    functions = {name for name in segred.__all__ if inspect.isfunction(getattr(segred, name))}
    assert functions - {"deterministic_mode", "to_numpy", "vjp"} == CALLS.keys()


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.sampled(3)
def test_an_operation_and_its_gradients_repeat(device, rng, name):
    (shapes, call), draw = CALLS[name], near_one if name.endswith("prod") else wild

    def with_gradients(*primals):
        out, pullback = segred.vjp(lambda *args: call(getattr(segred, name), *args), *primals)
        return out, pullback(out)

    with segred.deterministic_mode(True):
        primals = [device.put(shape if shape is BOXES else draw(rng, shape)) for shape in shapes]
        check_deterministic(with_gradients, *primals, repeats=3)


@pytest.fixture
def report(monkeypatch, capsys):
    def run(*options):
        monkeypatch.setattr(sys, "argv", ["segred", *options])
        return main(), capsys.readouterr().out

    return run


def test_the_report(device, report, monkeypatch, tmp_path):
    (tmp_path / "half_removed-1.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TF_USE_DETERMINISTIC_SEGMENT_REDUCTIONS", "1")
    status, text = report()
    assert status == 0, text
    assert f"numpy {np.__version__}" in text
    assert "segment functions: on, from TF_USE_DETERMINISTIC_SEGMENT_REDUCTIONS" in text
    assert "other functions: on, from the default" in text
    lines = [line for line in text.splitlines() if line.startswith({"cpu": "CPU, ", "cuda": "GPU 0, "}[device.name])]
    assert [line.split(": ")[1] for line in lines] == ["ok"] * len(_pinned.FAMILIES)


def test_the_report_fails_on_other_bits(report, monkeypatch):
    right = segred.unsorted_segment_sum
    monkeypatch.setattr(segred, "unsorted_segment_sum", lambda *args: right(*args, exact=True))
    status, text = report()
    assert status == 1
    assert "CPU, sums and means: MISMATCH" in text


def test_the_report_fails_on_a_bad_variable(report, monkeypatch):
    monkeypatch.setenv("SEGRED_DETERMINISTIC", "yes")
    status, text = report()
    assert (status, "FAILED: SEGRED_DETERMINISTIC must be" in text) == (1, True)


def test_the_report_says_why_there_is_no_gpu(report):
    if segred.cuda.is_available():
        pytest.skip("there is one")
    status, text = report("--require-cuda")
    assert (status, "CUDA: unavailable" in text, "segred[cu12]" in text) == (1, True, True)
