"""The taps of grids and regions, one sample at a time, and the gradient that their fold gives."""

import itertools
import math

import numpy as np
import oracle


def gradient(taps, grads, shape):
    """Fold taps, each (image, pixel's place, weight, row of grads), into a result that has its channels first."""
    images, places, weights, rows = map(np.array, zip(*taps, strict=True))
    pixels = np.ravel_multi_index((images, *places.T), (shape[0], *shape[2:]))
    terms = np.moveaxis(grads, 1, -1).reshape(-1, shape[1])[rows]
    sums = oracle.reduce("sum", terms, pixels, math.prod(shape) // shape[1], weights)
    return np.moveaxis(sums.reshape(shape[0], *shape[2:], shape[1]), -1, 1)


def grid_taps(grid, sides):
    """Those of bilinear samples, with zeros around the image and its corners not aligned."""
    points = grid.reshape(len(grid), -1, len(sides))[..., ::-1]
    places = (points + 1) * (np.float32(sides) / 2) - 0.5
    for row, (image, point) in enumerate(np.ndindex(places.shape[:2])):
        low = np.floor(places[image, point])
        for steps in itertools.product((0, 1), repeat=len(sides)):
            fraction, pixel = places[image, point] - low, (low + steps).astype(int)
            if ((pixel >= 0) & (pixel < sides)).all():
                yield image, pixel, math.prod(np.where(steps, fraction, 1 - fraction)), row


def _along(start, length, samples, pixels):
    for i in range(samples):
        place = start + np.float32(i + 0.5) * length / np.float32(samples)
        low = int(inside := min(max(place, np.float32(0)), np.float32(pixels - 1)))
        taps = [(low, 1 - (inside - low))] + [(low + 1, inside - low)] * bool(inside > low)
        yield taps if -1 <= place <= pixels else []


def region_taps(boxes, sides, size, ratio):
    """Those of aligned float32 boxes."""
    for row, (box, *bin) in enumerate(np.ndindex(len(boxes), *size)):
        image, starts, ends = int(boxes[box, 0]), boxes[box, 2:0:-1] - 0.5, boxes[box, :2:-1] - 0.5
        lengths = (ends - starts) / np.float32(size)
        samples = [ratio or math.ceil(each) for each in lengths]
        axes = map(_along, starts + np.float32(bin) * lengths, lengths, samples, sides)
        for down, across in itertools.product(*axes):
            for (y, y_weight), (x, x_weight) in itertools.product(down, across):
                yield image, (y, x), y_weight * x_weight / np.float32(math.prod(samples)), row


def pooled(taps, input, shape):
    out = np.zeros((math.prod(shape) // shape[1], shape[1]))
    for image, (y, x), weight, row in taps:
        out[row] += input[image, :, y, x] * np.float64(weight)
    return np.moveaxis(out.reshape(shape[0], *shape[2:], shape[1]), -1, 1)
