"""Draws boxes, masks and captions on a photo. Pillow is imported late, as `smoke` needs none."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from delegate.cli.files.media import on_white
from delegate.cli.output import printable
from delegate.graph import Array

if TYPE_CHECKING:
    from PIL.Image import Image

Picture: TypeAlias = "Image"
Colour = tuple[int, int, int]

GREY = 40, 40, 40
GOLDEN = 0.618034  # steps of this around the hues keep neighbouring classes apart
OPACITY = 140
VISIBLE = 0.5  # the lowest score of a keypoint that is drawn
LONGEST_LABEL = 200  # characters; Pillow refuses a text that is far too long


def colour_of(index: int) -> Colour:
    """A class's colour, which is dark enough for white text."""
    red, green, blue = colorsys.hsv_to_rgb(index * GOLDEN % 1, 0.9, 0.75)
    return round(red * 255), round(green * 255), round(blue * 255)


def from_pixels(pixels: Array) -> Picture:
    from PIL import Image

    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def captioned(photo: Picture, captions: Sequence[tuple[str, Colour]]) -> Picture:
    canvas, top = _Canvas(photo), 0.0
    for text, colour in captions:
        top = canvas.label(text, 0, top, colour)
    return canvas.picture


def with_boxes(
    photo: Picture, boxes: Sequence[dict[str, Any]], mask: Array | None = None
) -> Picture:
    """Draws labelled boxes and their keypoints, over a mask of their classes if there is one."""
    canvas = _Canvas(photo if mask is None else _tinted(photo, mask, boxes))
    for each in reversed(boxes):  # the best ends up on top
        colour = colour_of(each["index"])
        if corners := each.get("corners"):
            outline = [tuple(corner) for corner in corners + corners[:2]]
            canvas.pen.line(outline, colour, canvas.margin, joint="curve")
        else:
            canvas.pen.rectangle(each["box"], outline=colour, width=canvas.margin)
        for x, y, *visibility in each.get("keypoints", ()):
            if all(score >= VISIBLE for score in visibility):
                canvas.dot(x, y, colour)
    for each in reversed(boxes):
        left, top, _, _ = each["box"]
        canvas.label(f"{_name(each)} {each['score']:.2f}", left, top, colour_of(each["index"]))
    return canvas.picture


def with_mask(photo: Picture, mask: Array, classes: Sequence[dict[str, Any]]) -> Picture:
    captions = [(_name(each), colour_of(each["index"])) for each in classes]
    return captioned(_tinted(photo, mask, classes), captions)


def _tinted(photo: Picture, mask: Array, classes: Sequence[dict[str, Any]]) -> Picture:
    from PIL import Image

    tints = np.zeros((*mask.shape, 4), np.uint8)
    for index in {each["index"] for each in classes}:
        tints[mask == index] = (*colour_of(index), OPACITY)
    layer = Image.fromarray(tints).resize(photo.size, Image.Resampling.BILINEAR)
    return Image.alpha_composite(on_white(photo).convert("RGBA"), layer)


def _name(found: dict[str, Any]) -> str:
    return f"class {found['index']}" if found["label"] == "class" else found["label"]


class _Canvas:
    def __init__(self, photo: Picture) -> None:
        from PIL import ImageDraw, ImageFont

        self.picture = on_white(photo)
        self.pen, self._size = ImageDraw.Draw(self.picture), max(max(photo.size) // 36, 11)
        self._font, self.margin = ImageFont.load_default(self._size), self._size // 5

    def dot(self, x: float, y: float, colour: Colour) -> None:
        if 0 <= x <= self.picture.width and 0 <= y <= self.picture.height:
            radius = self.margin + 1
            self.pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour, "white")

    def label(self, text: str, left: float, top: float, colour: Colour) -> float:
        """Draws a label, keeping it inside the picture, and returns its bottom."""
        text = printable(text[:LONGEST_LABEL])
        width = self.pen.textlength(text, self._font) + 2 * self.margin
        height = self._size + 3 * self.margin
        left = max(min(left, self.picture.width - width), 0)
        top = max(min(top, self.picture.height - height), 0)
        self.pen.rectangle((left, top, left + width, top + height), fill=colour)
        self.pen.text((left + self.margin, top + self.margin), text, "white", self._font)
        return top + height
