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


def with_boxes(photo: Picture, boxes: Sequence[dict[str, Any]]) -> Picture:
    canvas = _Canvas(photo)
    for each in reversed(boxes):  # the best ends up on top
        canvas.pen.rectangle(each["box"], outline=colour_of(each["index"]), width=canvas.margin)
    for each in reversed(boxes):
        left, top, _, _ = each["box"]
        canvas.label(f"{_name(each)} {each['score']:.2f}", left, top, colour_of(each["index"]))
    return canvas.picture


def with_mask(photo: Picture, mask: Array, classes: Sequence[dict[str, Any]]) -> Picture:
    from PIL import Image

    tints = np.zeros((*mask.shape, 4), np.uint8)
    for each in classes:
        tints[mask == each["index"]] = (*colour_of(each["index"]), OPACITY)
    layer = Image.fromarray(tints).resize(photo.size, Image.Resampling.BILINEAR)
    tinted = Image.alpha_composite(on_white(photo).convert("RGBA"), layer)
    return captioned(tinted, [(_name(each), colour_of(each["index"])) for each in classes])


def _name(found: dict[str, Any]) -> str:
    return f"class {found['index']}" if found["label"] == "class" else found["label"]


class _Canvas:
    def __init__(self, photo: Picture) -> None:
        from PIL import ImageDraw, ImageFont

        self.picture = on_white(photo)
        self.pen, self._size = ImageDraw.Draw(self.picture), max(max(photo.size) // 36, 11)
        self._font, self.margin = ImageFont.load_default(self._size), self._size // 5

    def label(self, text: str, left: float, top: float, colour: Colour) -> float:
        """Draws a label, keeping it inside the picture, and returns its bottom."""
        text = printable(text)
        width = self.pen.textlength(text, self._font) + 2 * self.margin
        height = self._size + 3 * self.margin
        left = max(min(left, self.picture.width - width), 0)
        top = max(min(top, self.picture.height - height), 0)
        self.pen.rectangle((left, top, left + width, top + height), fill=colour)
        self.pen.text((left + self.margin, top + self.margin), text, "white", self._font)
        return top + height
