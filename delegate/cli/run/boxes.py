"""Reads the boxes of a detector that decodes them itself, as TFLite_Detection_PostProcess does."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from delegate.cli.files.metadata import BoxFormat, BoxKind
from delegate.cli.run import drawing
from delegate.cli.run.outputs import Finding, FindingContext, Output
from delegate.errors import InputError
from delegate.graph import Array

log = logging.getLogger(__name__)

THRESHOLD = 0.5
BACKGROUND = ("???", "background", "__background__", "unlabeled")


class _Roles(NamedTuple):
    boxes: Output
    classes: Output
    scores: Output
    total: Output | None


def find_boxes(outputs: Sequence[Output], context: FindingContext) -> Finding | None:
    """Finds a detector's boxes, in the photo's pixels, or with no photo as shares of the input."""
    if not (roles := _roles(outputs)):
        return None
    labels = context.labels or roles.classes.labels or {}
    if context.labels and labels.get(0, "").lower() in BACKGROUND:
        log.warning(
            "the labels start with %r, and a detector's class 0 is usually its first real one; "
            "if the names are off by one, remove that line",
            labels[0],
        )
    thresholds = context.threshold, roles.scores.metadata.threshold, THRESHOLD
    threshold = next(each for each in thresholds if each is not None)
    scores, classes = roles.scores.real.ravel(), roles.classes.real.ravel()
    corners = _corners(roles.boxes, context) * (
        (context.photo.size if context.photo else (1, 1)) * 2
    )
    is_real = np.arange(scores.size) < (roles.total.real.item() if roles.total else scores.size)
    is_real &= np.isfinite(corners).all(axis=1) & np.isfinite(classes) & (scores >= threshold)
    found = []
    for at in [at for at in np.argsort(-scores, kind="stable") if is_real[at]][: context.top]:
        index = round(classes[at])
        if context.labels and index > max(labels):
            raise InputError(f"the model found class {index}, and the labels end at {max(labels)}")
        box = rounded(corners[at], context)
        label = labels.get(index, "class")
        found.append({"index": index, "label": label, "score": scores[at].item(), "box": box})
    draw = partial(drawing.with_boxes, context.photo, found) if context.photo else None
    return Finding(list(filter(None, roles)), {"boxes": found}, box_lines(found, threshold), draw)


def rounded(positions: Array, context: FindingContext) -> list[float]:
    """Positions as whole pixels of the photo, or with no photo as shares to four places."""
    return [round(each) if context.photo else round(each, 4) for each in positions.tolist()]


def box_lines(found: Sequence[dict[str, Any]], threshold: float) -> list[str]:
    """A line of text for each box, or one that says why there is none."""
    lines = [
        "{score:.4f}  {label} ({index})  left {0}, top {1}, right {2}, bottom {3}".format(
            *each["box"], **each
        )
        + (f"  mask {each['share']:.1%}" if "share" in each else "")
        for each in found
    ]
    return lines or [f"no box has a score of {threshold:g} or more; --threshold sets that"]


def _roles(outputs: Sequence[Output]) -> _Roles | None:
    """Tells which outputs are a detector's boxes, classes, scores and count.

    Converters put the four outputs in either of two orders, and often name none.
    """
    numeric = [each for each in outputs if each.is_numeric]
    shaped = [x for x in numeric if x.value.ndim == 3 and x.value.shape[::2] == (1, 4)]
    boxes = next(iter([each for each in shaped if each.metadata.box_format] or shaped), None)
    if not boxes:
        return None
    lists = [each for each in numeric if each.value.shape == boxes.value.shape[:2]]
    total = next((each for each in numeric if each.value.shape == (1,)), None)
    if len(lists) != 2 or not (total or boxes.metadata.box_format):
        return None

    def is_like_classes(output: Output) -> tuple[bool, ...]:
        name, real = output.metadata.name.lower(), output.real
        is_named = bool(output.metadata.label_file) or name.startswith(("class", "categor"))
        follows_boxes = outputs.index(output) == outputs.index(boxes) + 1
        is_usual = follows_boxes if boxes is outputs[0] else output is lists[1]
        return is_named, bool((real == np.rint(real)).all()), is_usual

    scores, classes = sorted(lists, key=is_like_classes)
    return _Roles(boxes, classes, scores, total)


def _corners(boxes: Output, context: FindingContext) -> Array:
    """Each box's left, top, right and bottom, from 0 to 1."""
    box_format = boxes.metadata.box_format or BoxFormat()
    numbers = boxes.real[0][:, list(box_format.order)]
    if box_format.in_pixels:
        numbers = numbers / (context.input_size[::-1] * 2)
    first, second = numbers[:, :2], numbers[:, 2:]
    if box_format.kind is BoxKind.CENTER:
        first, second = first - second / 2, first + second / 2
    elif box_format.kind is BoxKind.UPPER_LEFT:
        second = first + second
    return np.clip(np.hstack([np.minimum(first, second), np.maximum(first, second)]), 0, 1)
