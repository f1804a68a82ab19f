"""Decodes the output of each kind of YOLO head into the same list of detections."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from delegate.cli.files.framing import Size
from delegate.cli.files.ultralytics import YoloExport
from delegate.graph import Array

LARGEST_SHARE = 2  # a typical position beyond this is in pixels


@dataclass(frozen=True)
class Detections:
    """A detector's candidates, with a row of each array for each."""

    boxes: Array  # the centre's x and y, the width and the height
    scores: Array
    classes: Array
    extras: Array  # the weights of a mask's prototypes, a pose's keypoints, or a box's angle
    has_duplicates: bool  # so it still needs non-maximum suppression

    def at(self, rows: Array | slice) -> Detections:
        arrays = self.boxes, self.scores, self.classes, self.extras
        boxes, scores, classes, extras = (each[rows] for each in arrays)
        return Detections(boxes, scores, classes, extras, self.has_duplicates)


def decode(table: Array, export: YoloExport, prototypes: int, size: Size) -> Detections | None:
    """The detections in a head's output, best first and in the input's pixels.

    It gives None if the output is not that of any known head with the export's classes.
    """
    extras = prototypes + math.prod(export.keypoint_shape) + (export.task == "obb")
    # A damaged model's infinities only make rows that are dropped here.
    with np.errstate(all="ignore"):
        if not (found := _by_layout(table, export, extras)):
            return None
    numbers = np.column_stack([found.boxes, found.scores, found.classes, found.extras])
    # A model with NMS inside pads its list with zeros.
    found = found.at(np.isfinite(numbers).all(axis=1) & (found.scores > 0))
    if not np.isin(found.classes, list(export.names)).all():
        return None
    found = found.at(np.argsort(-found.scores, kind="stable"))
    return replace(found, boxes=found.boxes * np.tile(pixel_scale(found.boxes[:, :2], size), 2))


def pixel_scale(points: Array, size: Size) -> Array:
    """What turns these points, with x and y on the last axis, into pixels of the input.

    Exporters give either pixels or shares of the input, by their version and the head, and do
    not record which.
    """
    are_pixels = points.size and np.median(np.abs(points).max(axis=-1)) > LARGEST_SHARE
    return np.array((1, 1) if are_pixels else size)


def _by_layout(table: Array, export: YoloExport, extras: int) -> Detections | None:
    classes, (rows, columns) = len(export.names), table.shape
    if export.is_detr:
        # With two classes, an older head that scores each class has six columns too.
        is_listed = columns == 6 and np.array_equal(table[:, 5], np.rint(table[:, 5]))
        return _listed(table, has_corners=False) if is_listed else None
    if export.may_be_v5 and columns == 5 + classes + extras:
        objectness, rest = table[:, 4:5], table[:, 5:]
        return _raw(table[:, :4], objectness * rest[:, :classes], rest[:, classes:])
    if columns == 6 + extras:
        return _listed(table, has_corners=export.task != "obb")
    if rows == 4 + classes + extras:
        return _raw(*np.split(table.T, [4, 4 + classes], axis=1))
    return None


def _raw(boxes: Array, scores: Array, extras: Array) -> Detections:
    """Reads a raw head, which scores every class at every anchor."""
    return Detections(boxes, scores.max(axis=1), scores.argmax(axis=1), extras, has_duplicates=True)


def _listed(table: Array, has_corners: bool) -> Detections:
    """Reads an end-to-end head or the model's own NMS. A row is a box, a score and a class."""
    boxes, first, second = table[:, :4], table[:, :2], table[:, 2:4]
    if has_corners:
        boxes = np.hstack([(first + second) / 2, second - first])
    return Detections(boxes, table[:, 4], np.rint(table[:, 5]), table[:, 6:], has_duplicates=False)
