"""Turns a photo into an input of a model."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from delegate.errors import InputError
from delegate.graph import Array

MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels
USUAL = 127.5  # as the mean and the deviation, it gives values from -1 to 1


@dataclass(frozen=True)
class Normalisation:
    """As typed: one number, or one for each channel."""

    mean: str | None = None
    std: str | None = None

    def apply(self, pixels: Array) -> Array:
        mean = _numbers("--mean", self.mean, pixels.shape[-1], 0 if self.std else USUAL)
        std = _numbers("--std", self.std, pixels.shape[-1], 1 if self.mean else USUAL)
        if not std.all():
            raise InputError("--std must not be zero")
        return (pixels - mean) / std


def _numbers(flag: str, text: str | None, channels: int, default: float) -> Array:
    try:
        numbers = [float(part) for part in text.replace(",", " ").split()] if text else [default]
    except ValueError:
        numbers = []
    if len(numbers) not in (1, channels) or not all(map(math.isfinite, numbers)):
        raise InputError(f"{flag} takes one number, or {channels} with commas, not {text!r}")
    return np.array(numbers, np.float32)


def read_photo(path: Path, detail: dict[str, Any], normalisation: Normalisation) -> Array:
    """Unless told how to normalise, an integer input takes the pixels themselves."""
    shape = detail["shape"].tolist()
    axes = (shape[1:] if len(shape) > 2 and shape[0] == 1 else shape)[:]
    axes += [1] * (len(axes) == 2)
    channels_first = len(axes) == 3 and axes[2] not in MODES
    if len(axes) != 3 or axes[0 if channels_first else 2] not in MODES:
        raise InputError(
            f"the input {detail['name']!r} has shape {shape}, which is not one photo's; "
            f"give it a .npy, .npz or .bin file in place of {path}"
        )
    height, width, channels = [*axes[1:], axes[0]] if channels_first else axes
    if height == width == 1:  # the model takes any size
        height = width = 0
    pixels, dtype = _decode(path, MODES[channels], width, height), np.dtype(detail["dtype"])
    if normalisation != Normalisation() or dtype.kind == "f" or dtype == np.int16:
        pixels = normalisation.apply(pixels)
    elif dtype == np.int8:
        pixels = pixels.astype(np.int16) - 128
    pixels = pixels.transpose(2, 0, 1) if channels_first else pixels
    return pixels.reshape(shape) if width else pixels


def _decode(path: Path, mode: str, width: int, height: int) -> Array:
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise InputError("reading photos needs Pillow: pip install pillow") from None
    try:
        with Image.open(path) as stored:
            photo = ImageOps.exif_transpose(stored)
            if photo.mode.startswith("I"):  # 16-bit grey, which convert() would clip
                photo = Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
            photo = photo.convert("RGBA")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{path} is not a photo that can be read, nor a .npy, .npz or .bin file ({error})"
        ) from None
    if mode != "RGBA":
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo).convert(mode)
    return np.atleast_3d(np.asarray(photo.resize((width, height)) if width else photo))
