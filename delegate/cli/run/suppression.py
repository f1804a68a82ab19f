"""Non-maximum suppression (NMS) of upright and rotated boxes, given as centres and sizes."""

import numpy as np

from delegate.graph import Array

# Both are Ultralytics' defaults, so that users see the boxes that they know.
MOST_OVERLAP = 0.7
MOST_BOXES = 300
TINY = 1e-9


def survivors(boxes: Array, classes: Array, angles: Array | None) -> Array:
    """The rows of the boxes that no better one of their class overlaps. The best come first."""
    waiting, kept = np.arange(len(boxes)), list[int]()
    while waiting.size and len(kept) < MOST_BOXES:
        kept.append(waiting[0])
        if angles is None:
            overlaps = _iou(boxes[waiting])
        else:
            overlaps = _probabilistic_iou(boxes[waiting], angles[waiting])
        stays = (overlaps <= MOST_OVERLAP) | (classes[waiting] != classes[waiting[0]])
        waiting = waiting[1:][stays[1:]]
    return np.array(kept, int)


def half_sides(boxes: Array, angles: Array) -> Array:
    """For each rotated box, the two vectors from its centre to the middles of adjacent sides."""
    cos, sin = np.cos(angles), np.sin(angles)
    directions = np.stack([cos, sin, -sin, cos], axis=1).reshape(-1, 2, 2)
    return directions * boxes[:, 2:, None] / 2


def _iou(boxes: Array) -> Array:
    """Each box's intersection over union with the first."""
    centres, sizes = boxes[:, :2], np.abs(boxes[:, 2:])
    starts, ends, areas = centres - sizes / 2, centres + sizes / 2, sizes.prod(axis=1)
    shared = (np.minimum(ends, ends[0]) - np.maximum(starts, starts[0])).clip(0).prod(axis=1)
    return shared / (areas + areas[0] - shared + TINY)


def _probabilistic_iou(boxes: Array, angles: Array) -> Array:
    """Each rotated box's ProbIoU with the first.

    That is one less the Hellinger distance between Gaussians with the boxes' means and covariances.
    """
    sides = half_sides(boxes, angles)
    # The small addition gives a box with no area a finite logarithm.
    covariances = sides.transpose(0, 2, 1) @ sides / 3 + np.eye(2) * 1e-3
    mixed, offsets = (covariances + covariances[0]) / 2, boxes[:, :2] - boxes[0, :2]
    distances = np.einsum("ni,nij,nj->n", offsets, np.linalg.pinv(mixed), offsets)
    own, both = (np.linalg.slogdet(each)[1] for each in (covariances, mixed))
    bhattacharyya = distances / 8 + both / 2 - (own + own[0]) / 4
    return 1 - np.sqrt(1 - np.exp(-bhattacharyya.clip(0)))
