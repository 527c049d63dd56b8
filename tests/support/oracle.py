"""The promised bits in plain NumPy, one segment at a time, and data that shows any other order."""

import ml_dtypes
import numpy as np

bfloat16 = ml_dtypes.bfloat16
FLOATS = [np.float16, bfloat16, np.float32, np.float64]
COMPLEX = [np.complex64, np.complex128]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
# Lengths of segments, on both sides of the end of a run.
AROUND_A_RUN = [0, 1, 255, 256, 257, 0, 0, 511, 512, 513, 3, 1024, 1300, 2, 0]


def times(a, b):
    """NumPy may fuse the steps of a complex product."""
    if a.dtype.kind != "c":
        return a * b
    product = np.empty(np.broadcast_shapes(a.shape, b.shape), a.dtype)
    product.real, product.imag = a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real
    return product


def left_to_right(terms, product):
    start = np.full((1, *terms.shape[1:]), int(product), terms.dtype)
    if not product:
        return np.cumsum(np.concatenate([start, terms]), axis=0, dtype=terms.dtype)[-1]
    for term in terms[:, None]:
        start = times(start, term)
    return start[0]


def tree(terms, product=False):
    while len(terms) > 256:
        terms = np.stack([left_to_right(terms[i : i + 256], product) for i in range(0, len(terms), 256)])
    return left_to_right(terms, product)


def row_sum(products):
    """Sum along the last axis in 32 lanes."""
    lanes = np.zeros((*products.shape[:-1], 32), products.dtype)
    for column in range(products.shape[-1]):
        lanes[..., column % 32] += products[..., column]
    for half in (16, 8, 4, 2, 1):
        lanes[..., :half] += lanes[..., half : 2 * half]
    return lanes[..., 0]


def reduce(operation, data, ids, num_segments, weights=None):
    """Reduce floats along axis 0. Empty segments hold 0, or 1 for a product. Weighted means take real weights."""
    terms = data.astype(np.float32 if data.itemsize == 2 else data.dtype)
    real = terms.real.dtype
    if weights is not None:
        weights = weights.reshape(weights.shape + (1,) * (data.ndim - weights.ndim))
        terms = times(terms, weights.astype(terms.dtype))
    out = np.full((num_segments, *data.shape[1:]), int(operation == "prod"), terms.dtype)
    order = np.argsort(ids, kind="stable")
    present, starts = np.unique(ids[order], return_index=True)
    for segment, rows in zip(present, np.split(order, starts)[1:], strict=True):
        if not 0 <= segment < num_segments:
            continue
        if operation in ("min", "max"):
            out[segment] = getattr(np, operation)(terms[rows], axis=0)
            continue
        out[segment] = tree(terms[rows], operation == "prod")
        if operation in ("mean", "sqrt_n"):
            power = 1 if operation == "mean" else 2
            divisor = real.type(len(rows)) if weights is None else tree(weights[rows].astype(real) ** power)
            for part in (out.real, out.imag) if out.dtype.kind == "c" else (out,):
                part[segment] /= divisor if operation == "mean" else np.sqrt(divisor)
    return out.astype(data.dtype)


def scatter_reduce(base, indices, values, axis=0, operation="sum", include_self=True):
    """Scatter floats one element at a time. The indices have the rank of the values."""
    indices, values = np.broadcast_arrays(indices, values)
    places = list(np.indices(values.shape))
    places[axis] = indices
    ids, out = np.ravel_multi_index(places, base.shape).ravel(), base.flatten()
    named = np.unique(ids)
    own = named[: len(named) * include_self]
    out[named] = reduce(operation, np.concatenate([out[own], values.ravel()]), np.concatenate([own, ids]), out.size)[
        named
    ]
    return out.reshape(base.shape)


def wild(rng, shape, dtype=np.float32):
    """Values of mixed magnitude, whose sum depends on the order of adding."""
    values = rng.standard_normal(shape) * 2.0 ** rng.integers(-8, 5, shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.permutation(values.ravel()).reshape(shape)
    return values.astype(dtype)


def near_one(rng, shape, dtype=np.float32):
    """Values whose long products stay finite."""
    return (1 + wild(rng, shape, np.result_type(np.float32, dtype)) / 2048).astype(dtype)


def with_gaps(rng, values, share=0.2):
    return np.where(rng.random(values.shape) < share, values.dtype.type(np.nan), values)


def ids_of_lengths(lengths, rng=None):
    ids = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    return ids if rng is None else rng.permutation(ids)


def assert_same_bits(got, want):
    want = np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    got, want = (
        np.where(each != each, each.dtype.type(np.nan if each.dtype.kind in "fcV" else 0), each) for each in (got, want)
    )
    assert got.tobytes() == want.tobytes(), f"{np.count_nonzero(got != want)} values differ:\n{got}\n{want}"
