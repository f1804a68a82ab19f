"""Reads files of numbers, and fits numbers to an input's shape and type."""

import math
import zipfile
from pathlib import Path

import numpy as np

from delegate.errors import InputError
from delegate.graph import Array
from delegate.measuring.interpreters import Detail

RAW_SUFFIXES = (".bin", ".raw", ".dat", "")
NUMPY_SUFFIXES = (".npy", ".npz")


def read_raw(path: Path, detail: Detail) -> Array:
    dtype, shape = np.dtype(detail["dtype"]), tuple(detail["shape"].tolist())
    content, size = path.read_bytes(), math.prod(shape) * dtype.itemsize
    if len(content) != size:
        raise InputError(
            f"{path} has {len(content):,} bytes, and {_wanted(detail)}: {size:,} bytes"
        )
    return np.frombuffer(content, dtype).reshape(shape)


def read_arrays(path: Path) -> list[tuple[str | None, Array | None]]:
    if path.suffix.lower() not in NUMPY_SUFFIXES:
        return []
    try:
        with path.open("rb") as file:
            loaded = np.load(file)
            arrays = [(None, loaded)] if isinstance(loaded, np.ndarray) else list(loaded.items())
    except (EOFError, ValueError, zipfile.BadZipFile):
        arrays = []
    if not arrays or not all(isinstance(value, np.ndarray) for _, value in arrays):
        raise InputError(f"{path} is damaged, or is not a NumPy file of plain arrays")
    return [*arrays]


def _wanted(detail: Detail) -> str:
    shape = detail["shape_signature"].tolist()
    return f"the input {detail['name']!r} is {np.dtype(detail['dtype'])} of shape {shape}"


def shaped(value: Array, detail: Detail, path: Path) -> Array:
    """Gives an array the rank of an input, if its shape fits.

    Leading axes of size one may be left out. An axis that the model marks -1 takes any size.
    """
    signature = detail["shape_signature"].tolist()
    shape = (1,) * (len(signature) - value.ndim) + value.shape
    fits = len(shape) == len(signature)
    if not (
        fits and all(wanted in (own, -1) for own, wanted in zip(shape, signature, strict=True))
    ):
        raise InputError(f"{path} has shape {list(value.shape)}, and {_wanted(detail)}")
    return value.reshape(shape)


def converted(value: Array, detail: Detail, path: Path) -> Array:
    """Converts an array to an input's type.

    Floats are real numbers, and are quantized. Integers are stored values, and must fit.
    """
    dtype, (scale, zero_point) = np.dtype(detail["dtype"]), detail["quantization"]
    if value.dtype.kind == "f" and scale and dtype.kind in "iu":
        limits = np.iinfo(dtype.name)
        value = np.clip(np.rint(value / scale) + zero_point, limits.min, limits.max)
    if value.dtype.kind in "biuf" or value.dtype.kind == dtype.kind:
        with np.errstate(all="ignore"):
            result = value.astype(dtype, order="C")
        if dtype.kind in "fc" or np.array_equal(result, value):
            return result
    raise InputError(f"{path} has {value.dtype} values that do not fit: {_wanted(detail)}")
