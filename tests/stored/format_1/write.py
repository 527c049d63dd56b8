"""Wrote this folder's files, run with segred 0.1.0 and PyTorch 2.11. They must never be written again."""

import pickle
from pathlib import Path

import numpy as np
import torch

import segred

HERE = Path(__file__).parent
ROWS, COLS, INDPTR = [2, 0, 2, 0, 2, 3], [1, 0, 1, 2, 0, 2], [0, 2, 2, 5, 6]


def with_gradients(f, *primals):
    out, pullback = segred.vjp(f, *primals)
    return out, *pullback(out)


def sums(x, weights, ids, small):
    segments = segred.Segments(ids, 4)
    return (
        *with_gradients(lambda x, w: segred.unsorted_segment_mean(x, ids, 4, weights=w), x, weights),
        *with_gradients(lambda x: segred.unsorted_segment_prod(x, segments), x),
        segred.unsorted_segment_max(x, ids, 4, fill_value=-1, deterministic=True, validate=False),
        segred.unsorted_segment_sum(x, ids, 4, exact=True),
        segred.unsorted_segment_sum(small, ids, 4),
        segred.bincount(ids, length=4),
        segred.gather(x, segments),
        *segred.unique_segment_sum(x, ids),
    )


def statistics(x, weights, ids, small):
    return (
        *with_gradients(lambda x: segred.unsorted_segment_softmax(x, ids, 4), x),
        *with_gradients(lambda x: segred.unsorted_segment_std(x, ids, 4, ddof=1), x),
        *with_gradients(lambda x, w: segred.unsorted_segment_sum(x, ids[:3], 4, axis=1, weights=w), x, weights[:3]),
        segred.unsorted_segment_argmax(x, ids, 4),
    )


def matmul_and_crops(x, weights, ids, small):
    a, image = segred.COO((weights, ids, ids.flip(0)), (4, 6)), x.reshape(1, 3, 3, 2)
    return (
        segred.sparse_dense_matmul(a, x),
        *with_gradients(lambda x, boxes: segred.crop_and_resize(x, boxes, ids[1:2], (2, 3)), image, weights[None, :4]),
    )


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def main():
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((6, 3)) * 2.0 ** rng.integers(-8, 5, (6, 3))).astype(np.float32)
    inputs = x, rng.uniform(0.1, 0.9, 6).astype(np.float32), np.array(ROWS), np.full(6, 100, np.int8)
    arrays, tensors = {f"input {i}": each for i, each in enumerate(inputs)}, tuple(map(torch.from_numpy, inputs))
    for function in (sums, statistics, matmul_and_crops):
        program = torch.export.export(Program(function), tensors)
        for node in program.graph.nodes:  # they hold the writer's paths
            node.meta.pop("stack_trace", None)
        torch.export.save(program, HERE / f"{function.__name__}.pt2")
        arrays |= {f"{function.__name__} {i}": each.numpy() for i, each in enumerate(function(*tensors))}
    np.savez(HERE / "arrays.npz", **arrays)
    objects = {
        "Segments": segred.Segments([[2, 0, -1], [2, 0, 2]], 4),
        "Segments from offsets": segred.Segments.from_offsets(INDPTR),
        "CSR": segred.CSR((x[:, 0], COLS, INDPTR), (4, 3)),
        "COO": segred.COO((x[:, 0], ROWS, COLS), (4, 3)),
    }
    (HERE / "objects.pickle").write_bytes(pickle.dumps(objects))


if __name__ == "__main__":
    main()
