"""Reads a model's inputs from users' files: arrays, raw bytes and photos."""

import math
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np

from delegate.cli.framework import with_flags
from delegate.cli.photos import Normalisation, read_photo
from delegate.errors import InputError
from delegate.graph import Array

Detail = dict[str, Any]  # from get_input_details()

RAW_SUFFIXES = (".bin", ".raw", ".dat", "")


@dataclass(frozen=True)
class InputFiles:
    paths: Sequence[Path]
    normalisation: Normalisation

    def read(self, details: Sequence[Detail]) -> list[Array]:
        """Files fill the inputs in order, except that an .npz may name them."""
        values: dict[int, Array] = {}
        names = [detail["name"] for detail in details]
        for path in self.paths:
            for key, stored in _arrays(path) or [(None, None)]:
                waiting = [position for position in range(len(details)) if position not in values]
                if not waiting:
                    raise InputError(f"{path} is one too many: the model's inputs are {names}")
                named = [position for position in waiting if names[position] == key]
                if key and not named and len(details) > 1 and not key.startswith("arr_"):
                    raise InputError(f"{path} has {key!r}, and the model's inputs are {names}")
                detail = details[position := (named or waiting)[0]]
                value = self._read_other(path, detail) if stored is None else stored
                values[position] = _converted(_shaped(value, detail, path), detail, path)
        if missing := [name for position, name in enumerate(names) if position not in values]:
            raise InputError(f"the model has {len(names)} inputs, and none is given for {missing}")
        return [values[position] for position in range(len(details))]

    def _read_other(self, path: Path, detail: Detail) -> Array:
        if path.suffix.lower() in RAW_SUFFIXES:
            return read_raw(path, detail)
        return read_photo(path, detail, self.normalisation)


def input_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds --input, --mean and --std. A pattern that the shell expands lands in `more`."""
    file = click.Path(exists=True, dir_okay=False, path_type=Path)
    return with_flags(
        function,
        click.argument("model"),
        click.argument("more", nargs=-1, type=file, metavar=""),
        click.option(
            "-i",
            "--input",
            "paths",
            multiple=True,
            type=file,
            metavar="FILE...",
            help="One for each input: .npy, .npz, raw bytes (.bin, .raw, .dat) or a photo.",
        ),
        click.option("--mean", metavar="N[,N,N]", help="Taken from a photo's 0 to 255 values."),
        click.option("--std", metavar="N[,N,N]", help="What they are then divided by."),
    )


def read_raw(path: Path, detail: Detail) -> Array:
    dtype, shape = np.dtype(detail["dtype"]), tuple(detail["shape"].tolist())
    content, size = path.read_bytes(), math.prod(shape) * dtype.itemsize
    if len(content) != size:
        raise InputError(
            f"{path} has {len(content):,} bytes, and {_wanted(detail)}: {size:,} bytes"
        )
    return np.frombuffer(content, dtype).reshape(shape)


def _arrays(path: Path) -> list[tuple[str | None, Array | None]]:
    if path.suffix.lower() not in (".npy", ".npz"):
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


def _shaped(value: Array, detail: Detail, path: Path) -> Array:
    """Leading axes of size one may be left out. An axis that the model marks -1 takes any size."""
    signature = detail["shape_signature"].tolist()
    shape = (1,) * (len(signature) - value.ndim) + value.shape
    fits = len(shape) == len(signature)
    if not (
        fits and all(wanted in (own, -1) for own, wanted in zip(shape, signature, strict=True))
    ):
        raise InputError(f"{path} has shape {list(value.shape)}, and {_wanted(detail)}")
    return value.reshape(shape)


def _converted(value: Array, detail: Detail, path: Path) -> Array:
    """Floats are real numbers, and are quantized. Integers are stored values, and must fit."""
    dtype, (scale, zero_point) = np.dtype(detail["dtype"]), detail["quantization"]
    if value.dtype.kind == "f" and scale and dtype.kind in "iu":
        limits = np.iinfo(dtype.name)
        value = np.clip(np.rint(value / scale) + zero_point, limits.min, limits.max)
    if value.dtype.kind in "biuf" or value.dtype.kind == dtype.kind:
        with np.errstate(all="ignore"):
            converted = value.astype(dtype, order="C")
        if dtype.kind == "f" or np.array_equal(converted, value):
            return converted
    raise InputError(f"{path} has {value.dtype} values that do not fit: {_wanted(detail)}")
