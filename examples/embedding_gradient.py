"""The gradient of an embedding table, over the words of Python's own documentation.

A model looks up one row of the table for each token, so the table's gradient sums the tokens' gradients by word.
Word counts are skewed: "the" has thousands of rows, and most words have one or two.
"""

import hashlib
import importlib.util
import os
import re
import timeit
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import segred

WIDTH = 128


def skip_gram_gradients(tokens: Any, vocabulary_size: int) -> Any:
    """Return each token's gradient of the logistic loss for predicting the next token."""
    inputs, outputs = np.random.default_rng(0).standard_normal((2, vocabulary_size, WIDTH), np.float32) / 4
    following = outputs[np.roll(tokens, -1)]
    scores = (inputs[tokens] * following).sum(axis=1, keepdims=True)
    return -following / (1 + np.exp(scores))


def main() -> None:
    words, tokens = np.unique(re.findall(r"\w+", " ".join(topics.values()).lower()), return_inverse=True)
    gradients, counts = skip_gram_gradients(tokens, len(words)), np.bincount(tokens)
    print(f"{len(tokens):,} tokens, {len(words):,} words, width {WIDTH}")
    print(f"the commonest word, '{words[counts.argmax()]}', has {counts.max():,} rows\n")

    def with_numpy(dtype: type = np.float32) -> Any:
        table: Any = np.zeros((len(words), WIDTH), dtype)
        np.add.at(table, tokens, gradients.astype(dtype, copy=False))
        return table

    def with_segred(rows: Any = gradients) -> Any:
        return segred.unsorted_segment_sum(rows, tokens, len(words))

    truth = with_numpy(np.float64)
    contestants: dict[str, Callable[[], Any]] = {"np.add.at": with_numpy, "segred": with_segred}
    print(f"{'':12}{'time':>10}   largest error against float64")
    for name, compute in contestants.items():
        error = np.abs(compute() - truth).max()
        print(f"{name:12}{1000 * min(timeit.repeat(compute, number=1, repeat=5)):7.1f} ms   {error:.1e}")

    def show_hash(where: str, result: Any) -> None:
        print(f"  {where:18}{hashlib.sha256(segred.to_numpy(result).tobytes()).hexdigest()[:16]}")

    print("\nhash of segred's result")
    for threads in (1, 2, 3, 8):
        os.environ["SEGRED_NUM_THREADS"] = str(threads)
        show_hash(f"CPU, {threads} thread{'s' * (threads > 1)}", with_segred())
    if not segred.cuda.is_available():
        print("  (no GPU can be used; python -m segred says why)")
        return
    show_hash("GPU", with_segred(segred.cuda.to_device(gradients)))
    if importlib.util.find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            table = torch.zeros(len(words), WIDTH, device="cuda", requires_grad=True)
            segred.gather(table, torch.from_numpy(tokens).cuda()).backward(torch.from_numpy(gradients).cuda())
            show_hash("GPU, PyTorch", table.grad)


if __name__ == "__main__":
    main()
