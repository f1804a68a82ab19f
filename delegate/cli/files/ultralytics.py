"""Reads the record that Ultralytics' exporter packs in a zip archive at the end of a YOLO model."""

import ast
import io
import json
import logging
import zipfile
from dataclasses import dataclass
from typing import Any

from delegate.cli.files.framing import Framing
from delegate.errors import InputError

log = logging.getLogger(__name__)

# The record's file name has changed with the exporter's version. The last is YOLOv5's.
MEMBERS = "metadata.json", "TFLITE_ULTRALYTICS_METADATA.json", "temp_meta.txt", "meta.txt"
LONGEST_RECORD = 2**22  # bytes
BOX_TASKS = "detect", "segment", "pose", "obb"


@dataclass(frozen=True)
class YoloExport:
    """What an Ultralytics file says about its model."""

    task: str
    names: dict[int, str]
    keypoint_shape: tuple[int, int]  # how many a pose has, and the numbers in each
    is_detr: bool  # RT-DETR, which has the same record and other conventions
    may_be_v5: bool  # YOLOv5's record names no task, and neither do the first of YOLOv8

    @property
    def framing(self) -> Framing:
        if self.task == "classify":
            return Framing.CROP
        # An output with a value for each pixel lies exactly over a stretched photo.
        has_border = self.task in BOX_TASKS and not self.is_detr
        return Framing.LETTERBOX if has_border else Framing.STRETCH


def read_export(content: bytes) -> YoloExport | None:
    """Reads a model's Ultralytics record, if it has one. A damaged one causes a warning."""
    try:
        record = _record(content)
        return _export(record) if record else None
    except InputError as error:
        log.warning(
            "the model's Ultralytics metadata is damaged (%s), so its outputs are not decoded; "
            "export it again, or give --std 255 for the raw ones",
            error,
        )
        return None


def _record(content: bytes) -> dict[str, Any] | None:
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
    except Exception:  # most models have no archive, and weights can look like the end of one
        return None
    for name in (each for each in MEMBERS if each in archive.namelist()):
        try:
            with archive.open(name) as member:
                text = member.read(LONGEST_RECORD).decode("utf-8-sig", "replace")
        except Exception as error:  # each decompressor has errors of its own
            raise InputError(f"{name} cannot be unpacked: {error}") from None
        record = _parsed(text)
        # Other makers use these file names too.
        if not isinstance(record, dict):
            if "Ultralytics" in text:
                raise InputError(f"{name} cannot be parsed")
        elif record.get("author") == "Ultralytics" or {"names", "stride"} <= record.keys():
            return record
    return None


def _parsed(text: str) -> object:
    """The value of JSON or of a Python literal, which older exporters wrote under any name."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
            continue
    return None


def _export(record: dict[str, Any]) -> YoloExport:
    task = record.get("task", "detect")
    if not isinstance(task, str):
        raise InputError("its task is not a name")
    model = f"{record.get('head')} {record.get('description')}".partition(" trained on ")[0]
    return YoloExport(
        task,
        _names(record.get("names")),
        _keypoint_shape(record.get("kpt_shape")) if task == "pose" else (0, 0),
        is_detr="rtdetr" in model.lower().replace("-", ""),
        may_be_v5="task" not in record,
    )


def _names(stored: object) -> dict[int, str]:
    by_index = dict(enumerate(stored)) if isinstance(stored, list) else stored
    if not (isinstance(by_index, dict) and by_index):
        raise InputError("it has no class names")
    by_text = {str(index): name for index, name in by_index.items()}  # as JSON has its keys
    if by_text.keys() != set(map(str, range(len(by_text)))):
        raise InputError("its classes are not numbered from 0 without gaps")
    return {int(index): " ".join(str(name).split()) for index, name in by_text.items()}


def _keypoint_shape(stored: object) -> tuple[int, int]:
    match stored:
        case [int(count), int(numbers)] if count > 0 and numbers in (2, 3):
            return count, numbers
    raise InputError("it does not say how many keypoints a pose has")
