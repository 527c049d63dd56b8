"""segred's own exp and log."""

import decimal

import numpy as np
import pytest
from oracle import assert_same_bits

import segred
from segred._ops.pointwise import mapped
from segred._runtime.operands import wrap

EVERY_KIND = pytest.mark.parametrize(
    ("rule", "dtype"), [(rule, f"f{size}") for rule in ("exp", "log") for size in (4, 8)]
)


def own(rule, x):
    return segred.to_numpy(mapped(rule, wrap(x)).raw)


def arguments(rng, rule, dtype, count):
    """Spread over the whole range, and crowded where the argument or the result is subnormal, near 1 or largest."""
    info, bits = np.finfo(dtype), np.dtype(dtype.replace("f", "u"))
    lowest, highest = np.log(np.float64(info.smallest_subnormal)), np.log(np.float64(info.max))
    if rule == "exp":
        ranges = (lowest - 1, highest), (lowest - 1, lowest + 40), (highest - 1, highest), (-1, 1), (-1e-6, 1e-6)
        return np.concatenate([rng.uniform(*each, count) for each in ranges]).astype(dtype)
    patterns = [rng.integers(1, top.view(bits), count, bits).view(dtype) for top in (info.max, info.smallest_normal)]
    return np.concatenate([*patterns, rng.uniform(0.5, 2, 2 * count), rng.uniform(0.999, 1.001, count)]).astype(dtype)


@EVERY_KIND
def test_within_two_ulp(rng, rule, dtype):
    x, context = arguments(rng, rule, dtype, 2000), decimal.Context(40)
    got = own(rule, x)
    finite, precise = np.isfinite(got), context.exp if rule == "exp" else context.ln
    assert finite.mean() > 0.999
    for argument, value, ulp in zip(*(each[finite].tolist() for each in (x, got, np.spacing(abs(got)))), strict=True):
        assert abs(precise(decimal.Decimal(argument)) - decimal.Decimal(value)) <= 2 * decimal.Decimal(ulp), argument


@EVERY_KIND
def test_special_values(device, rule, dtype):
    x, want = {
        "exp": (
            [0, -0.0, np.inf, -np.inf, np.nan, 710, -746, 1e30, -1e30],
            [1, 1, np.inf, 0, np.nan, *[np.inf, 0] * 2],
        ),
        "log": ([1, 0, -0.0, np.inf, -np.inf, np.nan, -1, -1e-40], [0, -np.inf, -np.inf, np.inf, *[np.nan] * 4]),
    }[rule]
    assert_same_bits(own(rule, device.put(np.array(x, dtype))), np.array(want, dtype))


@pytest.mark.cuda
@EVERY_KIND
def test_cuda_has_the_bits_of_the_cpu(rng, rule, dtype):
    x = arguments(rng, rule, dtype, 20_000)
    assert_same_bits(own(rule, segred.cuda.to_device(x)), own(rule, x))
