"""Reads outputs that are shaped like a picture: a segmenter's mask, or a picture itself."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from delegate.cli.files.metadata import Labels
from delegate.cli.run import drawing
from delegate.cli.run.classes import miscounted
from delegate.cli.run.outputs import Finding, FindingContext, Output, as_planes
from delegate.errors import InputError
from delegate.graph import Array

THRESHOLD = 0.5
BACKGROUND = "background"
PICTURE_CHANNELS = 1, 3, 4

# Models overshoot their range a little.
RANGES = ((0, 1), (-1, 1), (0, 255))
OVERSHOOT = 0.5


def find_mask(outputs: Sequence[Output], context: FindingContext) -> Finding | None:
    """Finds a segmenter's mask.

    It may give each pixel's class, a score for each class, or the score of one.
    """
    classes = max(context.labels or [0]) + 1
    if classes > 2 and any(each.value.size == classes for each in outputs):
        return None  # a classifier that also gives a map of its scores
    pictures = {x: planes for x in outputs if (planes := as_planes(x, context)) is not None}
    for output, planes in pictures.items():
        labels, channels = context.labels or output.labels, planes.shape[2]
        has_indices = (
            channels == 1 and output.value.dtype.kind != "f" and not output.quantization[0]
        )
        if has_indices:
            return _finding(output, planes[..., 0].astype(np.int64), labels or {}, context)
        if output.value.ndim == 3 and planes.shape[:2] != context.input_size:
            continue  # a list of rows, such as a detector's raw boxes
        count = max(labels) + 1 if labels else None
        if channels == 1 and labels and count in (1, 2):
            names = {0: BACKGROUND, 1: labels[0]} if count == 1 else labels
            return _finding(output, _above_threshold(planes[..., 0], context), names, context)
        is_alone = len(outputs) == 1 and channels not in PICTURE_CHANNELS
        if count == channels or (
            not labels and is_alone and planes.shape[:2] == context.input_size
        ):
            return _finding(output, planes.argmax(axis=2), labels or {}, context)
        if context.labels and len(outputs) == 1:
            raise miscounted(channels, context.labels)
    return None


def _above_threshold(scores: Array, context: FindingContext) -> Array:
    """Marks the pixels whose score reaches the threshold. Scores outside 0 to 1 are logits."""
    if scores.min() < 0 or scores.max() > 1:
        scores = (1 + np.tanh(scores / 2)) / 2
    return (scores >= (THRESHOLD if context.threshold is None else context.threshold)).astype(int)


def _finding(output: Output, mask: Array, labels: Labels, context: FindingContext) -> Finding:
    indices, counts = np.unique(mask, return_counts=True)
    if context.labels and indices[-1] > max(labels):
        raise InputError(
            f"the model found class {indices[-1]}, and the labels end at {max(labels)}"
        )
    ranked = sorted(zip(counts.tolist(), indices.tolist(), strict=True), key=lambda x: -x[0])
    found = [
        {"index": index, "label": labels.get(index, "class"), "share": count / mask.size}
        for count, index in ranked[: context.top]
    ]
    lines = ["{share:6.1%}  {label} ({index})".format(**each) for each in found]
    shown = [x for x in found if x["index"] or labels.get(0, BACKGROUND).lower() != BACKGROUND]
    assert context.photo
    draw = partial(drawing.with_mask, context.photo, mask, shown)
    return Finding([output] if labels else [], {"segments": found}, lines, draw)


def find_picture(outputs: Sequence[Output], context: FindingContext) -> Finding | None:
    """Finds the output of a model that makes a picture, as upscalers and depth estimators do."""
    for output in outputs:
        planes = as_planes(output, context)
        if planes is None or planes.shape[2] not in PICTURE_CHANNELS:
            continue
        if output.value.ndim == 4 or planes.shape[:2] == context.input_size:
            return Finding([], {}, [], partial(_draw, planes))
    return None


def _draw(planes: Array) -> drawing.Picture:
    """Draws values as pixels, from the narrowest usual range that holds them.

    One channel is stretched to fill the range. Published models' metadata gives ranges that their
    outputs do not have, so it is not asked.
    """
    planes = np.nan_to_num(planes, posinf=0, neginf=0)
    low, high = planes.min(), planes.max()
    if planes.shape[2] > 1:
        fitting = (x for x in RANGES if x[0] - OVERSHOOT <= low and high <= x[1] + OVERSHOOT)
        low, high = next(fitting, RANGES[-1])
    pixels = np.clip(np.rint((planes - low) / (high - low or 1) * 255), 0, 255)
    return drawing.from_pixels(pixels.astype(np.uint8))
