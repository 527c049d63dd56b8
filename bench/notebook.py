"""Twenty cells of an analyst's notebook. As a script, it prints the CPU seconds of its import and its first calls."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import segred

from .cases import Case

ROWS, STORES, REGIONS = 200_000, 5_000, 12


@dataclass(frozen=True)
class Notebook(Case):
    @property
    def name(self) -> str:
        return "twenty cells, in CPU seconds with the import"


def cells() -> list[Callable[[], Any]]:
    rng = np.random.default_rng(0)
    store, region = rng.integers(0, STORES, ROWS), rng.integers(-1, REGIONS, ROWS, np.int8)
    day = np.sort(rng.integers(0, 365, ROWS))
    price, weight, score = rng.random(ROWS), rng.random(ROWS), rng.random(ROWS, np.float32)
    units, returned = rng.integers(0, 9, ROWS), rng.random(ROWS) < 0.1
    place, colour = rng.random((ROWS, 2)), rng.random((ROWS, 3), np.float32)
    embedding, spectrum = (
        rng.random((ROWS, 32), np.float32),
        np.tile(rng.random((ROWS // 100, 600), np.float32), (100, 1)),
    )
    return [
        lambda: segred.unsorted_segment_sum(price, store),
        lambda: segred.unsorted_segment_mean(price, store),
        lambda: segred.unsorted_segment_mean(price, store, weights=weight),
        lambda: segred.unsorted_segment_max(price, store),
        lambda: segred.unsorted_segment_min(price, store),
        lambda: segred.unsorted_segment_std(price, store, ddof=1),
        lambda: segred.unsorted_segment_argmax(price, store),
        lambda: segred.bincount(store),
        lambda: segred.unsorted_segment_sum(units, store),
        lambda: segred.unsorted_segment_mean(units, store),
        lambda: segred.unsorted_segment_sum(price, region),
        lambda: segred.unsorted_segment_sum(returned, region),
        lambda: segred.segment_sum(price, day),
        lambda: segred.segment_mean(score, day),
        lambda: segred.unsorted_segment_softmax(score, store),
        lambda: segred.unsorted_segment_sum(price, store, exact=True),
        lambda: segred.unsorted_segment_mean(place, store),
        lambda: segred.unsorted_segment_mean(colour, region),
        lambda: segred.unsorted_segment_mean(embedding, store),
        lambda: segred.unsorted_segment_sum(spectrum, store),
    ]


if __name__ == "__main__":
    importing, ready = time.process_time(), cells()
    start = time.process_time()  # making up the data is not counted
    for cell in ready:
        cell()
    print(importing + time.process_time() - start)
