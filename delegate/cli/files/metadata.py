"""Reads what a model says about its inputs and outputs, and files of class names.

TFLite's metadata (schema M001) is a FlatBuffer in one of the model's buffers. Its label files are a
zip archive at the end. An Ultralytics model has a record of its own there, which is used instead.
"""

import io
import json
import logging
import math
import re
import zipfile
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path

import numpy as np

from delegate.cli.files.framing import Framing
from delegate.cli.files.ultralytics import YoloExport, read_export
from delegate.cli.workload import Workload
from delegate.errors import InputError
from delegate.graph import Array
from delegate.measuring.interpreters import Detail
from delegate.measuring.tables import DAMAGE, Table

Labels = dict[int, str]

NUMBERED = re.compile(r"(\d+)(?:\s*[:,;]\s*|\.?\s+)(.*)")

log = logging.getLogger(__name__)
NAME, IDENTIFIER = "TFLITE_METADATA", b"M001"
BOXES, AUDIO = 3, 4  # in the union ContentProperties
NORMALISATION, THRESHOLD = 1, 3  # in the union ProcessUnitOptions
LABEL_FILES = 2, 3  # of AssociatedFileType: labels of an axis, and of values
HIGHEST_RATE = 1_000_000


def read_labels(path: Path) -> Labels:
    return parse_labels(path.read_bytes(), str(path))


def parse_labels(content: bytes, name: str) -> Labels:
    """Parses class names, one on each line.

    They go by position, unless each line starts with its own index.
    """
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise InputError(f"{name} is not Unicode text; save it as UTF-8") from None
    lines = [line.strip() for line in text.rstrip().splitlines()]
    if not lines:
        raise InputError(f"{name} has no labels")
    matches = [NUMBERED.fullmatch(line) for line in lines if line]
    numbered = {int(match[1]): match[2] for match in matches if match}
    # Names may start with numbers too, as "20 km/h" does. Indices start at the beginning.
    if len(numbered) == len(matches) and min(numbered) <= 1:
        return numbered
    return dict(enumerate(lines))


class BoxKind(IntEnum):
    UNKNOWN = 0
    BOUNDARIES = 1  # left, top, right, bottom
    UPPER_LEFT = 2  # left, top, width, height
    CENTER = 3  # x, y, width, height


@dataclass(frozen=True)
class BoxFormat:
    """How a detector gives a box's four numbers. The default is TFLite_Detection_PostProcess's."""

    order: tuple[int, ...] = (1, 0, 3, 2)  # where each of the kind's numbers lies
    kind: BoxKind = BoxKind.BOUNDARIES
    in_pixels: bool = False  # of the input; else as shares of it


@dataclass(frozen=True)
class TensorMetadata:
    name: str = ""
    normalisation: tuple[Array, Array] | None = None  # the mean and the deviation
    label_file: str | None = None
    box_format: BoxFormat | None = None
    threshold: float | None = None
    sample_rate: int | None = None
    channels: int | None = None
    framing: Framing = Framing.STRETCH

    def normalised(self, values: Array) -> Array:
        """Applies the metadata's mean and deviation to values whose channels are last."""
        mean, std = self.normalisation or (np.zeros(1), np.ones(1))
        if not {mean.size, std.size} <= {1, values.shape[-1]}:
            raise InputError(
                f"the model's metadata is damaged: it has {mean.size} means and {std.size} "
                f"deviations for {values.shape[-1]} channels; give --mean and --std"
            )
        return (values - mean) / std


@dataclass(frozen=True)
class Metadata:
    content: bytes = b""  # the whole model
    inputs: dict[int, TensorMetadata] = field(default_factory=dict)  # by the tensor's index
    outputs: dict[int, TensorMetadata] = field(default_factory=dict)
    export: YoloExport | None = None

    def of_input(self, detail: Detail) -> TensorMetadata:
        return self.inputs.get(detail["index"], TensorMetadata())

    def of_output(self, detail: Detail) -> TensorMetadata:
        return self.outputs.get(detail["index"], TensorMetadata())

    def labels_of(self, detail: Detail) -> Labels | None:
        if self.export:
            return self.export.names if self.export.task in ("classify", "semantic") else None
        if not (name := self.of_output(detail).label_file):
            return None
        try:
            with zipfile.ZipFile(io.BytesIO(self.content)) as archive:
                return parse_labels(archive.read(name), "the file")
        except KeyError:
            cause = "it is not packed in the model"
        except Exception as error:  # each decompressor has errors of its own
            cause = str(error)
        log.warning(
            "the model's metadata is damaged: its label file %r cannot be read (%s); give --labels",
            *(name, cause),
        )
        return None


def read_metadata(workload: Workload) -> Metadata:
    """Reads a model's metadata, which is empty if there is none.

    Damaged metadata is passed over with a warning, as the model runs.
    """
    if export := read_export(workload.content):
        from_0_to_1 = np.zeros(1, np.float32), np.full(1, 255, np.float32)
        photo = TensorMetadata(normalisation=from_0_to_1, framing=export.framing)
        return Metadata(inputs={each["index"]: photo for each in workload.inputs}, export=export)
    try:
        return _parse(workload.content, workload.subgraph)
    except DAMAGE as error:
        cause = error if isinstance(error, InputError) else "it cannot be parsed"
        log.warning(
            "the model's metadata is damaged (%s), so its labels, normalisation and sample rate "
            "are not used; give --labels, --mean, --std or --sample-rate",
            cause,
        )
        return Metadata()


def _parse(content: bytes, subgraph: int) -> Metadata:
    model = Table(content)
    entries = [each for each in model.tables(6) if each.vector(0, "u1").tobytes() == NAME.encode()]
    if not entries:
        return Metadata()
    buffer = model.tables(4)[entries[0].scalar(1, "<u4")]
    start, size = buffer.scalar(1, "<u8"), buffer.scalar(2, "<u8")  # if it follows the FlatBuffer
    stored = content[start : start + size] if start > 1 else buffer.vector(0, "u1").tobytes()
    _require(stored[4:8] == IDENTIFIER, f"its identifier is not {IDENTIFIER.decode()}")
    graphs = Table(stored).tables(3)
    _require(graphs, "it describes no subgraph")
    if subgraph >= len(graphs):
        return Metadata()
    graph, described = model.tables(2)[subgraph], graphs[subgraph]
    inputs = _by_index("inputs", graph.vector(1, "<i4"), described.tables(2))
    return Metadata(
        content, inputs, _by_index("outputs", graph.vector(2, "<i4"), described.tables(3))
    )


def _by_index(role: str, indices: Array, tables: list[Table]) -> dict[int, TensorMetadata]:
    _require(len(tables) in (0, len(indices)), f"it has {len(tables)} of {len(indices)} {role}")
    return dict(zip(indices.tolist(), map(_tensor, tables), strict=False))


def _tensor(table: Table) -> TensorMetadata:
    labels = [each.string(0) for each in table.tables(6) if each.scalar(2, "i1") in LABEL_FILES]
    found = TensorMetadata(table.string(0), label_file=next(iter(labels), None))
    if (content := table.table(3)) and (properties := content.table(1)):
        found = _with_content(found, content.scalar(0, "u1"), properties)
    for unit in table.tables(4):
        kind, options = unit.scalar(0, "u1"), unit.table(1)
        if options and kind == NORMALISATION:
            mean, std = options.vector(0, "<f4"), options.vector(1, "<f4")
            are_numbers = mean.size and std.size and np.isfinite([*mean, *std]).all()
            _require(are_numbers and std.all(), f"its mean is {mean[:4]} and its std {std[:4]}")
            found = replace(found, normalisation=(mean, std))
        elif options and kind == THRESHOLD:
            _require(math.isfinite(options.scalar(0, "<f4")), "its threshold is not a number")
            found = replace(found, threshold=options.scalar(0, "<f4"))
    return found


def _with_content(found: TensorMetadata, kind: int, properties: Table) -> TensorMetadata:
    if kind == BOXES:
        order = tuple(properties.vector(0, "<u4").tolist()) or (0, 1, 2, 3)
        _require(sorted(order) == [0, 1, 2, 3], "the order of a box's numbers makes no sense")
        box = BoxFormat(order, BoxKind(properties.scalar(1, "i1")), properties.scalar(2, "i1") == 1)
        return replace(found, box_format=box)
    if kind == AUDIO:
        rate, channels = properties.scalar(0, "<u4"), properties.scalar(1, "<u4")
        _require(rate <= HIGHEST_RATE, f"its sample rate is {rate} Hz")
        return replace(found, sample_rate=rate or None, channels=channels or None)
    return found


def _require(condition: object, cause: str) -> None:
    if not condition:
        raise InputError(cause)
