"""The crop operations in plain NumPy, each step rounded to float32."""

import numpy as np
import oracle

f32 = np.float32


def random_boxes(rng, count, batch):
    """Flipped boxes, boxes that reach outside, and one whose samples lie on pixels."""
    boxes = rng.uniform(-0.2, 1.2, (count, 4)).astype(f32)
    boxes[0] = 0, 0, 1, 1
    return boxes, rng.integers(0, batch, count, np.int32)


def _axis(first, last, pixels, samples):
    first, last, extent = first[:, None], last[:, None], f32(pixels - 1)
    if samples == 1:
        at = f32(0.5) * (first + last) * extent
    else:
        at = first * extent + np.arange(samples, dtype=f32) * ((last - first) * extent / f32(samples - 1))
    at = np.where((first <= 1) & (last <= 1), np.minimum(at, extent), at)
    at = np.where((first >= 0) & (last >= 0), np.maximum(at, 0), at)
    inside = (at >= 0) & (at <= extent)
    at = np.where(inside, at, f32(0))
    return inside, np.floor(at).astype(int), np.ceil(at).astype(int), at - np.floor(at)


def _samples(boxes, indices, image_shape, size, method="bilinear"):
    """Return which are inside, each corner's pixel number, and the fractions, to broadcast over (box, y, x)."""
    y_in, top, bottom, fy = (a[:, :, None] for a in _axis(boxes[:, 0], boxes[:, 2], image_shape[1], size[0]))
    x_in, left, right, fx = (a[:, None, :] for a in _axis(boxes[:, 1], boxes[:, 3], image_shape[2], size[1]))
    ys, xs = (top, bottom), (left, right)
    if method == "nearest":
        ys, xs = [np.where(fy < 0.5, top, bottom)], [np.where(fx < 0.5, left, right)]
    corners = [(indices[:, None, None] * image_shape[1] + y) * image_shape[2] + x for y in ys for x in xs]
    return y_in & x_in, corners, fy[..., None], fx[..., None]


def crops(image, boxes, indices, size, method="bilinear", fill=0):
    inside, corners, fy, fx = _samples(boxes, indices, image.shape, size, method)
    values = [image.astype(f32).reshape(-1, image.shape[3])[corner] for corner in corners]
    if method == "bilinear":
        top, bottom = (low + (high - low) * fx for low, high in (values[:2], values[2:]))
        values = [top + (bottom - top) * fy]
    return np.where(inside[..., None], values[0], f32(fill))


def image_gradient(grads, boxes, indices, shape, method="bilinear"):
    inside, corners, fy, fx = _samples(boxes, indices, shape, grads.shape[1:3], method)
    used = [inside & y & x for y in (True, fy[..., 0] > 0) for x in (True, fx[..., 0] > 0)]
    ids = np.stack([np.where(test, corner, -1) for test, corner in zip(used, corners, strict=False)], -1)
    weights = [wy * wx for wy in (1 - fy, fy) for wx in (1 - fx, fx)] if method == "bilinear" else [f32(1)]
    terms = np.stack([grads.astype(f32) * weight for weight in weights], 3).reshape(-1, shape[3])
    return oracle.reduce("sum", terms, ids.ravel(), np.prod(shape[:3])).reshape(shape)


def box_gradient(grads, image, boxes, indices):
    inside, corners, fy, fx = _samples(boxes, indices, image.shape, grads.shape[1:3])
    tl, tr, bl, br = (image.astype(f32).reshape(-1, image.shape[3])[corner] for corner in corners)
    slopes = (1 - fx) * (bl - tl) + fx * (br - tr), (1 - fy) * (tr - tl) + fy * (br - bl)
    dy, dx = (oracle.row_sum(grads.astype(f32) * slope) for slope in slopes)
    u, v = (np.arange(n, dtype=f32) / f32(n - 1) if n > 1 else f32([0.5]) for n in grads.shape[1:3])
    u, height, width = u[:, None], f32(image.shape[1] - 1), f32(image.shape[2] - 1)
    terms = np.stack([dy * (height * (1 - u)), dx * (width * (1 - v)), dy * (height * u), dx * (width * v)], -1)
    return np.stack([oracle.tree(box.reshape(-1, 4)) for box in np.where(inside[..., None], terms, f32(0))])
