"""Brings a photo to the size of a model's input, in the way that the model was trained for."""

from __future__ import annotations

from enum import Enum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image as Photo

Size = tuple[int, int]  # width, height
Region = tuple[int, int, int, int]  # left, top, right, bottom

BORDER = "#727272"  # the grey that YOLO models see around their photos in training


class Framing(Enum):
    """What is done about a photo whose proportions are not the input's."""

    STRETCH = auto()
    LETTERBOX = auto()  # the whole photo, centred between borders
    CROP = auto()  # the middle of the photo

    def framed(self, photo: Photo, size: Size) -> Photo:
        from PIL import Image, ImageOps

        if self is Framing.STRETCH:
            return photo.resize(size)
        if self is Framing.CROP:
            return ImageOps.fit(photo, size, Image.Resampling.BILINEAR)
        left, top, right, bottom = self.region(photo.size, size)
        canvas = Image.new(photo.mode, size, BORDER)
        shrunk = photo.resize((right - left, bottom - top), Image.Resampling.BILINEAR)
        canvas.paste(shrunk, (left, top))
        return canvas

    def region(self, photo: Size, size: Size) -> Region:
        """The pixels of an input of this size that are not border."""
        if self is not Framing.LETTERBOX:
            return 0, 0, *size
        scale = min(size[0] / photo[0], size[1] / photo[1])
        width, height = (max(round(side * scale), 1) for side in photo)
        left, top = (size[0] - width) // 2, (size[1] - height) // 2
        return left, top, left + width, top + height
