"""Writes what --output asks for: a picture, an .npz of the outputs, or a folder of either."""

import io
import os
import zipfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from delegate.cli.files.media import PHOTO_SUFFIXES
from delegate.cli.run.drawing import Picture
from delegate.cli.run.outputs import Finding, Output
from delegate.errors import InputError


class Saver:
    def __init__(self, typed: str, batch: Sequence[Path] | None, sources: Sequence[Path]) -> None:
        """Checks the path that was typed. `sources` are all the files that are being read."""
        self._path = path = Path(typed)
        names_folder = path.is_dir() or typed.endswith(("/", os.sep))
        self._is_folder = names_folder or batch is not None
        self._is_picture = path.suffix.lower() in PHOTO_SUFFIXES
        self._sources = {_identity(each) for each in sources}
        self._stems = Counter(each.stem.lower() for each in batch or ())
        self._written = set[Path]()
        if self._is_folder and (path.is_file() or (path.suffix and not names_folder)):
            raise InputError(f"several inputs need a folder as --output, and not {path}")
        self._check(path)

    def save(self, source: Path, outputs: Sequence[Output], finding: Finding | None) -> Path:
        draw, path = finding.draw if finding else None, self._path
        if self._is_folder:
            name = source.name if self._stems[source.stem.lower()] > 1 else source.stem
            path = path / f"{name}{'.png' if draw else '.npz'}"
            if path in self._written:
                raise InputError(f"two inputs are named {source.name}, and {path} has the first's")
            self._check(path)
            self._path.mkdir(parents=True, exist_ok=True)
        if not (draw if self._is_folder else self._is_picture):
            _save_arrays(path, outputs)
        elif draw:
            _save_picture(path, draw())
        else:
            shapes = [list(each.value.shape) for each in outputs]
            raise InputError(
                f"there is nothing to draw in {path}: that takes a photo, and outputs that are "
                f"labelled scores, decoded boxes, a mask or a picture, and not {shapes}. A "
                "detector's raw outputs need anchors that its file lacks; save them as an .npz"
            )
        self._written.add(path)
        return path

    def _check(self, path: Path) -> None:
        if path.exists() and _identity(path) in self._sources:
            raise InputError(f"--output would overwrite {path}, which is being read")


def _identity(path: Path) -> tuple[int, int] | None:
    status = path.stat() if path.exists() else None
    return status and (status.st_dev, status.st_ino)


def _save_picture(path: Path, picture: Picture) -> None:
    """Writes a picture. It is encoded first, so that a failure spares an earlier file."""
    encoded = io.BytesIO()
    encoded.name = path.name  # Pillow takes the format from it
    try:
        picture.save(encoded)
    except (KeyError, OSError, ValueError) as error:
        raise InputError(f"cannot write {path}; use .png ({error})") from None
    path.write_bytes(encoded.getvalue())


def _save_arrays(path: Path, outputs: Sequence[Output]) -> None:
    # np.savez takes the names as keywords, and would misread an output called "file".
    with zipfile.ZipFile(path, "w") as archive:
        for each in outputs:
            with archive.open(f"{each.name}.npy", "w", force_zip64=True) as member:
                np.save(member, each.value)
