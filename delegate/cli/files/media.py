"""Turns photos and sounds into a model's inputs, scaled by the flags, its metadata, or custom."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from delegate.cli.files.metadata import HIGHEST_RATE, TensorMetadata
from delegate.errors import InputError
from delegate.graph import Array
from delegate.measuring.interpreters import Detail

USUAL = 127.5  # as the mean and the deviation, it gives values from -1 to 1

MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels
PHOTO_SUFFIXES = ".avif .bmp .gif .heic .jfif .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()
SOUND_SUFFIXES = ".aif .aiff .flac .m4a .mp3 .ogg .opus .wav .wave".split()
LOWEST_RATE = 100  # below this, a header is damaged


@dataclass(frozen=True)
class Normalisation:
    """The --mean and --std flags as typed: one number, or one for each channel."""

    mean: str | None = None
    std: str | None = None

    def of_pixels(self, pixels: Array, detail: Detail, metadata: TensorMetadata) -> Array:
        """Scales pixels for an input, to real numbers or else to the values to store.

        The channels are last.
        """
        dtype, (scale, zero_point) = np.dtype(detail["dtype"]), detail["quantization"]
        if self.mean or self.std:
            return self._as_typed(pixels, pixels.shape[-1])
        if dtype.kind == "f" or dtype == np.int16:
            if metadata.normalisation:
                return metadata.normalised(pixels)
            return (pixels - np.float32(USUAL)) / np.float32(USUAL)
        stored = pixels.astype(np.int16) - 128 if dtype == np.int8 else pixels
        if not (metadata.normalisation and scale):
            return stored
        # Most models' quantization just undoes their normalisation, up to its rounding.
        real = metadata.normalised(pixels)
        return stored if np.allclose(real / scale + zero_point, stored, atol=1.5) else real

    def of_sound(self, samples: Array, detail: Detail, metadata: TensorMetadata) -> Array:
        """Scales a sound's samples for an input.

        The samples are from -1 to 1. Plain integers take them as 16-bit PCM.
        """
        if self.mean or self.std:
            samples = self._as_typed(samples, 1)
        elif metadata.normalisation:
            samples = metadata.normalised(samples[..., None])[..., 0]
        elif np.dtype(detail["dtype"]).kind == "i" and not detail["quantization"][0]:
            samples = np.clip(np.rint(samples * 2**15), -(2**15), 2**15 - 1)
        return samples

    def _as_typed(self, values: Array, channels: int) -> Array:
        mean = _numbers("--mean", self.mean, channels, 0)
        std = _numbers("--std", self.std, channels, 1)
        if not std.all():
            raise InputError("--std must not be zero")
        return (values - mean) / std


def _numbers(flag: str, text: str | None, channels: int, default: float) -> Array:
    try:
        numbers = [float(part) for part in text.replace(",", " ").split()] if text else [default]
    except ValueError:
        numbers = []
    if len(numbers) not in (1, channels) or not all(map(math.isfinite, numbers)):
        raise InputError(f"{flag} takes one number, or {channels} with commas, not {text!r}")
    return np.array(numbers, np.float32)


if TYPE_CHECKING:
    from PIL.Image import Image as Photo


def open_photo(path: Path) -> Photo:
    """Opens a photo, upright and in RGBA."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise InputError("reading photos needs Pillow: pip install pillow") from None
    try:
        with Image.open(path) as stored:
            photo = ImageOps.exif_transpose(stored)
            if photo.mode.startswith("I"):  # 16-bit grey, which convert() would clip
                photo = Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
            return photo.convert("RGBA")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{path} is not a photo that can be read, nor a .wav, .npy, .npz or .bin file ({error})"
        ) from None


def on_white(photo: Photo) -> Photo:
    from PIL import Image

    return Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo).convert("RGB")


def photo_as_input(
    photo: Photo, path: Path, detail: Detail, normalisation: Normalisation, own: TensorMetadata
) -> Array:
    shape = detail["shape"].tolist()
    axes = (shape[1:] if len(shape) > 2 and shape[0] == 1 else shape)[:]
    axes += [1] * (len(axes) == 2)
    channels_first = len(axes) == 3 and axes[2] not in MODES
    channels_first |= detail["shape_signature"].tolist()[-3:] in ([3, -1, -1], [4, -1, -1])
    if len(axes) != 3 or axes[0 if channels_first else 2] not in MODES:
        raise InputError(
            f"the input {detail['name']!r} has shape {shape}, which is not one photo's; "
            f"give it a .npy, .npz or .bin file in place of {path}"
        )
    height, width, channels = [*axes[1:], axes[0]] if channels_first else axes
    photo = photo if channels == 4 else on_white(photo).convert(MODES[channels])
    takes_any_size = height == width == 1
    photo = photo if takes_any_size else own.framing.framed(photo, (width, height))
    pixels = normalisation.of_pixels(np.atleast_3d(np.asarray(photo)), detail, own)
    pixels = pixels.transpose(2, 0, 1) if channels_first else pixels
    return pixels if takes_any_size else pixels.reshape(shape)


def read_sound(
    path: Path, detail: Detail, own: TensorMetadata, rate: int | None
) -> tuple[list[Array], list[float]]:
    """Reads a sound as windows of the input's shape, from -1 to 1.

    It also gives the share of each window that is not padding.
    """
    shape = detail["shape_signature"].tolist()
    shape[0:1] = [abs(size) if len(shape) > 1 else size for size in shape[0:1]]  # a batch of one
    axes = [size for size in shape if size != 1]
    if not (len(axes) == 1 or (len(axes) == 2 and axes.count(2) == 1)):
        raise InputError(
            f"the input {detail['name']!r} has shape {shape}, which is not a waveform's; if it "
            f"takes features such as a spectrogram, give them as a .npy file in place of {path}"
        )
    channels = 2 if len(axes) == 2 else own.channels or 1
    if axes[0] > 0 and len(axes) == 1 and axes[0] % channels:
        raise InputError(f"the model's metadata is damaged: {shape} has not {channels} channels")
    samples = _decode(path, rate or own.sample_rate, channels)
    length = len(samples) if -1 in axes else int(np.prod(axes)) // channels
    starts = range(0, len(samples), length)
    padded = np.pad(samples, ((0, -len(samples) % length), (0, 0)))
    windows = [padded[start : start + length] for start in starts]
    windows = [(x.T if axes[0] == 2 and axes[1:] else x).reshape(shape) for x in windows]
    return windows, [min((len(samples) - start) / length, 1.0) for start in starts]


def _decode(path: Path, rate: int | None, channels: int) -> Array:
    """Decodes a sound at the model's rate, as samples by time and then by channel."""
    try:
        import soundfile
    except (ImportError, OSError):
        raise InputError("reading sounds needs a package: pip install soundfile") from None
    try:
        with path.open("rb") as file:
            samples, own_rate = soundfile.read(file, dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"{path} is not a sound that can be read; save it as WAV ({error.error_string})"
        ) from None
    if not rate:
        raise InputError(
            f"the model does not say which sample rate it takes, and {path} has {own_rate} Hz; "
            "give the model's with --sample-rate"
        )
    if not LOWEST_RATE <= own_rate <= HIGHEST_RATE:
        raise InputError(f"{path} is damaged: its sample rate is {own_rate} Hz")
    if not np.isfinite(samples).all():
        raise InputError(f"{path} is damaged: some of its samples are not numbers")
    if samples.shape[1] != channels:
        if min(samples.shape[1], channels) > 1:
            raise InputError(f"{path} has {samples.shape[1]} channels, and the model {channels}")
        samples = samples.mean(axis=1, keepdims=True).repeat(channels, axis=1)
    samples = samples if own_rate == rate else _resampled(samples, own_rate, rate)
    if not samples.size:
        raise InputError(f"{path} has no samples")
    return samples


def _resampled(samples: Array, own_rate: int, rate: int) -> Array:
    try:
        import soxr  # it has no wheel for Windows on Arm
    except ImportError:
        cure = f"pip install soxr, or save the sound at {rate} Hz"
        raise InputError(f"resampling from {own_rate} Hz needs a package: {cure}") from None
    return soxr.resample(samples, own_rate, rate)
