"""Packs all that a device needs into one file that its Python can run, with no network or pip."""

import io
import json
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

from delegate.errors import InputError
from delegate.measuring.interpreters import read_model

PROJECT = Path(__file__).parents[1]
# The command's dependencies that are pure Python, and so run anywhere.
CARRIED = ("click", "flatbuffers", "platformdirs", "rich", "markdown_it", "mdurl", "pygments")


@dataclass(frozen=True)
class Bundle:
    content: bytes
    models: Mapping[str, str]  # the user's name for each, by its name in the bundle


def pack(
    wheel: Path | None,
    models: Sequence[str],
    arguments: Sequence[str],
    environment: Mapping[str, str],
) -> Bundle:
    """Packs the package, the models and the job into one zip file.

    Names and arguments travel as data, so no shell ever reads them.
    """
    names, content = {f"{i}.tflite": model for i, model in enumerate(models)}, io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for name, model in names.items():
            archive.writestr(name, read_model(model), zipfile.ZIP_STORED)
        job = {"arguments": [*names, *arguments], "environment": dict(environment)}
        archive.writestr("job.json", json.dumps(job))
        archive.write(Path(__file__).with_name("launcher.py"), "__main__.py")
        for name, data in _wheel_files(wheel).items():
            archive.writestr(f"packages/{name}", data)
        for package in CARRIED:
            spec = find_spec(package)
            assert spec and spec.origin, f"{package} installs with delegate"
            folder = Path(spec.origin).parent
            for file in folder.rglob("*.py"):
                archive.write(file, f"packages/{file.relative_to(folder.parent).as_posix()}")
    return Bundle(content.getvalue(), names)


def _wheel_files(wheel: Path | None) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        builder = WheelBuilder(str(PROJECT))
        path = wheel or next(builder.build(directory=scratch, versions=["standard"]))
        if not zipfile.is_zipfile(path):
            raise InputError(f"{path} is not a wheel")
        with zipfile.ZipFile(path) as archive:
            if "delegate/__main__.py" not in archive.namelist():
                raise InputError(f"{path} is not a wheel of this package")
            return {name: archive.read(name) for name in archive.namelist()}
