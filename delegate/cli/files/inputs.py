"""Fills a model's inputs from users' files."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from delegate.cli.files import arrays, media
from delegate.cli.files.media import Normalisation
from delegate.cli.files.metadata import HIGHEST_RATE, Metadata
from delegate.cli.framework import with_flags
from delegate.errors import InputError
from delegate.graph import Array, Shape
from delegate.measuring.interpreters import Detail

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sample:
    """What one set of files gives the model."""

    calls: list[list[Array]]  # the inputs of each call. A long sound takes several.
    shares: list[float]  # how much of the sound each one has
    photo: Image | None  # the first, upright and at its own size
    photo_shape: Shape  # of its input, or else of the first


@dataclass(frozen=True)
class InputFiles:
    details: Sequence[Detail]
    metadata: Metadata
    normalisation: Normalisation
    sample_rate: int | None

    def read(self, paths: Sequence[Path]) -> Sample:
        """Reads files into a sample.

        They fill the inputs in order, except that an .npz may name them.
        """
        values: dict[int, list[Array]] = {}
        shares, first_photo, photo_position = [1.0], None, 0
        for path in paths:
            if path.is_dir():
                raise InputError(f"{path} is a folder; name one file for each input")
            for key, stored in arrays.read_arrays(path) or [(None, None)]:
                detail = self.details[position := self._position(path, key, values)]
                own, suffix = self.metadata.of_input(detail), path.suffix.lower()
                if stored is not None:
                    read = [stored]
                elif suffix in arrays.RAW_SUFFIXES:
                    read = [arrays.read_raw(path, detail)]
                elif suffix in media.SOUND_SUFFIXES:
                    read, lengths = media.read_sound(path, detail, own, self.sample_rate)
                    read = [self.normalisation.of_sound(each, detail, own) for each in read]
                    shares = max(shares, lengths, key=len)
                else:
                    photo = media.open_photo(path)
                    read = [media.photo_as_input(photo, path, detail, self.normalisation, own)]
                    if not first_photo:
                        first_photo, photo_position = photo, position
                values[position] = [
                    arrays.converted(arrays.shaped(each, detail, path), detail, path)
                    for each in read
                ]
        names = [detail["name"] for detail in self.details]
        if missing := [name for position, name in enumerate(names) if position not in values]:
            raise InputError(f"the model has {len(names)} inputs, and none is given for {missing}")
        columns = [values[position] for position in range(len(names))]
        if any(len(each) not in (1, len(shares)) for each in columns):
            raise InputError("the sounds differ in length, and the model takes them together")
        calls = [[each[at % len(each)] for each in columns] for at in range(len(shares))]
        return Sample(calls, shares, first_photo, calls[0][photo_position].shape if names else ())

    def batch(self, paths: Sequence[Path]) -> dict[Path, list[Path]] | None:
        """The files of each run, by the one that varies. None if they make just one run.

        A folder stands for each of its photos or sounds in turn, as do the files of a lone input.
        """
        folders = [path for path in paths if path.is_dir()]
        if len(self.details) == 1 and (folders or len(paths) > 1):
            files = [x for path in paths for x in (_listing(path) if path in folders else [path])]
            return {file: [file] for file in files}
        if len(folders) > 1:
            raise InputError("give a folder for just one of the model's inputs")
        if not folders:
            return None
        return {x: [x if path in folders else path for path in paths] for x in _listing(folders[0])}

    def _position(self, path: Path, key: str | None, filled: dict[int, Any]) -> int:
        names = [detail["name"] for detail in self.details]
        waiting = [position for position in range(len(names)) if position not in filled]
        if not waiting:
            raise InputError(f"{path} is one too many: the model's inputs are {names}")
        named = [at for at in waiting if key and key in (names[at], self.details[at]["alias"])]
        if key and not named and len(names) > 1 and not key.startswith("arr_"):
            raise InputError(f"{path} has {key!r}, and the model's inputs are {names}")
        return (named or waiting)[0]


def _listing(folder: Path) -> list[Path]:
    """The photos, sounds and NumPy files in a folder.

    Hidden files, such as the ._ twins that macOS leaves, are no part of it.
    """
    entries = sorted(each for each in folder.iterdir() if not each.name.startswith("."))
    known = (*media.PHOTO_SUFFIXES, *media.SOUND_SUFFIXES, *arrays.NUMPY_SUFFIXES)
    files = [each for each in entries if each.suffix.lower() in known and not each.is_dir()]
    if not files:
        raise InputError(f"{folder} has no photos, sounds or NumPy files directly in it")
    if others := sorted({*entries} - {*files}):
        more = f" and {len(others) - 1} more" if others[1:] else ""
        log.warning("passing over %s%s: not a photo, a sound or a NumPy file", others[0], more)
    return files


def input_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds --input and how to read it. A pattern that the shell expands lands in `more`."""
    file = click.Path(exists=True, path_type=Path)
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
            help="One for each input: a photo, a sound, .npy, .npz or raw bytes (.bin).",
        ),
        click.option("--mean", metavar="N[,N,N]", help="Taken from a photo's 0 to 255 values."),
        click.option("--std", metavar="N[,N,N]", help="What they are then divided by."),
        click.option(
            "--sample-rate",
            type=click.IntRange(1, HIGHEST_RATE),
            metavar="HZ",
            help="The model's, if its metadata has none.",
        ),
    )
