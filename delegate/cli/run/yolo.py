"""Puts an Ultralytics YOLO model's detections on the photo: boxes, masks and keypoints."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from delegate.cli.files.framing import Region, Size
from delegate.cli.files.ultralytics import BOX_TASKS, YoloExport
from delegate.cli.run import drawing
from delegate.cli.run.boxes import box_lines, rounded
from delegate.cli.run.classes import miscounted
from delegate.cli.run.outputs import Finding, FindingContext, Output
from delegate.cli.run.suppression import half_sides, survivors
from delegate.cli.run.yolo_heads import Detections, decode, pixel_scale
from delegate.graph import Array

log = logging.getLogger(__name__)

THRESHOLD = 0.25  # Ultralytics' own
CORNERS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])  # in half sides from a box's centre


@dataclass(frozen=True)
class _Placement:
    """Where the photo lies in the model's input."""

    size: Size  # of the input
    region: Region
    photo_size: Size  # with no photo it is 1 by 1, which gives shares of the input

    def on_photo(self, points: Array) -> Array:
        start, end = np.reshape(self.region, (2, 2))
        return (points - start) / (end - start) * self.photo_size


def find_yolo(outputs: Sequence[Output], context: FindingContext) -> Finding | None:
    """Finds the objects that a YOLO model detects, segments or gives the pose of."""
    export = context.export
    if not export or export.task not in BOX_TASKS:
        return None
    if context.labels and max(context.labels) != max(export.names):
        raise miscounted(len(export.names), context.labels)
    single = [x for x in outputs if x.is_numeric and x.value.shape[:1] == (1,) and x.value.size]
    heads, planes = ([x for x in single if x.value.ndim == rank] for rank in (3, 4))
    prototypes = _prototypes(planes[0], context) if planes else None
    found = None
    if len(heads) == 1 and len(context.input_shape) == 4:
        size = context.input_size[1], context.input_size[0]
        count = 0 if prototypes is None else prototypes.shape[2]
        found = decode(heads[0].real[0], export, count, size)
    if not found:
        log.warning(
            "the outputs %s are not a known YOLO head's for one photo, the task %r and %d classes, "
            "so they are not decoded",
            *([list(each.value.shape) for each in outputs], export.task, len(export.names)),
        )
        return Finding([], {}, [], None)  # no other finder may take prototypes for a picture
    photo_size = context.photo.size if context.photo else None
    region = export.framing.region(photo_size or size, size)
    placement = _Placement(size, region, photo_size or (1, 1))
    threshold = THRESHOLD if context.threshold is None else context.threshold
    found = _chosen(found, export, threshold, placement).at(np.s_[: context.top])
    entries = _entries(found, export, placement, context)
    mask = None
    if prototypes is not None and context.photo:
        mask, shares = _masks(found, prototypes, placement)
        entries = [x | {"share": share} for x, share in zip(entries, shares, strict=True)]
    draw = partial(drawing.with_boxes, context.photo, entries, mask) if context.photo else None
    return Finding([*heads, *planes[:1]], {"boxes": entries}, box_lines(entries, threshold), draw)


def _prototypes(output: Output, context: FindingContext) -> Array:
    """The planes that a segmenter mixes its masks from, with their channels last."""
    return output.real[0].transpose(1, 2, 0) if context.channels_first else output.real[0]


def _chosen(
    found: Detections, export: YoloExport, threshold: float, placement: _Placement
) -> Detections:
    """The detections that reach the threshold, repeat no better one, and touch the photo."""
    found = found.at(found.scores >= threshold)
    if found.has_duplicates:
        angles = found.extras[:, -1] if export.task == "obb" else None
        found = found.at(survivors(found.boxes, found.classes, angles))
    corners = placement.on_photo(_corners(found, export))
    touches = (corners.max(axis=1) > 0) & (corners.min(axis=1) < placement.photo_size)
    return found.at(touches.all(axis=1))


def _corners(found: Detections, export: YoloExport) -> Array:
    """Each box's four corners, in the input's pixels."""
    angles = found.extras[:, -1] if export.task == "obb" else np.zeros(len(found.boxes))
    return found.boxes[:, None, :2] + CORNERS @ half_sides(found.boxes, angles)


def _entries(
    found: Detections, export: YoloExport, placement: _Placement, context: FindingContext
) -> list[dict[str, Any]]:
    labels, entries = context.labels or export.names, []
    for row, corners in enumerate(placement.on_photo(_corners(found, export))):
        index = int(found.classes[row])
        box = np.clip([corners.min(axis=0), corners.max(axis=0)], 0, placement.photo_size)
        entry = {"index": index, "label": labels.get(index, "class")}
        entry |= {"score": found.scores[row].item(), "box": rounded(box.ravel(), context)}
        if export.task == "obb":
            entry["corners"] = [rounded(each, context) for each in corners]
        elif export.task == "pose":
            entry["keypoints"] = _keypoints(found.extras[row], export, placement, context)
        entries.append(entry)
    return entries


def _keypoints(
    extras: Array, export: YoloExport, placement: _Placement, context: FindingContext
) -> list[list[float]]:
    """A pose's keypoints, each as x, y and, if the model gives it, how surely it is visible."""
    keypoints = extras[-np.prod(export.keypoint_shape) :].reshape(export.keypoint_shape)
    points, visibility = np.split(keypoints, [2], axis=1)
    # Older exports have their boxes as shares and their keypoints in pixels.
    points = placement.on_photo(points * pixel_scale(points, placement.size))
    return [rounded(x, context) + y for x, y in zip(points, visibility.tolist(), strict=True)]


def _masks(
    found: Detections, prototypes: Array, placement: _Placement
) -> tuple[Array, list[float]]:
    """The class of each pixel of the photo, or -1, and each detection's share of the photo.

    Both are at the input's resolution. Where masks overlap, the best detection has the pixel.
    """
    from PIL import Image

    left, top, right, bottom = placement.region
    rows, columns = np.ogrid[top:bottom, left:right]
    classes, shares = np.full((bottom - top, right - left), -1), []
    weights = found.extras[:, : prototypes.shape[2]]
    for (x, y, width, height), index, own in zip(found.boxes, found.classes, weights, strict=True):
        logits = Image.fromarray((prototypes @ own).astype(np.float32))
        logits = logits.resize(placement.size, Image.Resampling.BILINEAR).crop(placement.region)
        # A mask is trained only inside its box, and is noise elsewhere.
        in_box = (abs(columns + 0.5 - x) < width / 2) & (abs(rows + 0.5 - y) < height / 2)
        mask = in_box & (np.asarray(logits) > 0)
        classes[mask & (classes < 0)] = index
        shares.append(mask.mean().item())
    return classes, shares
