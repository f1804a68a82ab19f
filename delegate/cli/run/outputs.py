"""Runs a model on each sample, and holds its outputs and what can be made of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from delegate.cli.files.inputs import Sample
from delegate.cli.files.metadata import Labels, Metadata, TensorMetadata
from delegate.cli.files.ultralytics import YoloExport
from delegate.cli.workload import Workload
from delegate.graph import Array, Shape
from delegate.measuring import interpreters
from delegate.measuring.interpreters import view_of

if TYPE_CHECKING:
    from PIL.Image import Image

SHOWN_VALUES = 8


@dataclass(frozen=True, eq=False)
class Output:
    name: str  # unique among the model's
    value: Array  # the calls of a long sound are stacked
    quantization: tuple[float, int]
    metadata: TensorMetadata
    labels: Labels | None  # the model's own

    @property
    def real(self) -> Array:
        scale, zero_point = self.quantization
        return (self.value.astype(np.float64) - zero_point) * (scale or 1)

    @property
    def is_numeric(self) -> bool:
        return self.value.dtype.kind in "iuf"

    def summary(self) -> dict[str, Any]:
        value, first = self.value, self.value.ravel()[:SHOWN_VALUES]
        shown = first.tolist() if value.dtype.kind in "biu" else list(map(str, first))
        if value.dtype.kind == "f":
            shown = [float(f"{number:.6g}") for number in first]
        shape = list(value.shape)
        return {"name": self.name, "dtype": str(value.dtype), "shape": shape, "first_values": shown}

    def __str__(self) -> str:
        return "{name}: {dtype} {shape} {first_values}".format(**self.summary())


@dataclass(frozen=True)
class FindingContext:
    """All that reading a model's outputs depends on, apart from the outputs themselves."""

    labels: Labels | None  # the user's, which replace the model's
    top: int | None
    threshold: float | None
    shares: Sequence[float]  # of each call, in a sound
    photo: Image | None
    input_shape: Shape  # of the photo's input, or else of the first
    export: YoloExport | None

    @property
    def channels_first(self) -> bool:
        return len(self.input_shape) == 4 and self.input_shape[1] < self.input_shape[3] > 4

    @property
    def input_size(self) -> Shape:
        """The height and width of the photo's input."""
        return self.input_shape[2:] if self.channels_first else self.input_shape[-3:-1]


@dataclass(frozen=True)
class Finding:
    """What some outputs mean, such as boxes or classes, as data, text and perhaps a drawing."""

    explained: Sequence[Output]  # those that need no other line
    data: dict[str, Any]
    lines: list[str]
    draw: Callable[[], Image] | None


def as_planes(output: Output, context: FindingContext) -> Array | None:
    """An output's real values by row, column and channel, if it is shaped like one picture."""
    shape = output.value.shape
    if not (output.is_numeric and len(shape) in (3, 4) and shape[0] == 1 and context.photo):
        return None
    planes = np.atleast_3d(output.real[0])
    # A converter may leave either order at the output of a model that takes its channels first.
    height, width = context.input_size or (1, 1)
    if len(shape) == 4 and context.channels_first and shape[2] * width == shape[3] * height:
        planes = planes.transpose(1, 2, 0)
    return planes if min(planes.shape[:2]) > 1 and planes.size else None


class SampleRunner:
    """Runs a model on one sample after another."""

    def __init__(self, workload: Workload, metadata: Metadata, parsed: Any, labelled: bool) -> None:
        """Reads the model's own labels, unless the user has `labelled` the classes."""
        self._workload, self._metadata = workload, metadata
        self._interpreter = view_of(parsed, workload.signature)
        self._shapes: Sequence[Shape] | None = None
        self._labels: list[Labels | None] = [
            None if labelled else metadata.labels_of(detail)
            for detail in self._interpreter.get_output_details()
        ]

    def run(self, sample: Sample) -> list[Output]:
        interpreter, shapes = self._interpreter, [value.shape for value in sample.calls[0]]
        with self._workload.explained(sample.calls[0]):
            if shapes != self._shapes:
                self._shapes = None
                interpreters.allocate(interpreter, shapes)
                self._shapes = shapes
            interpreter.reset_all_variables()
            answers = [interpreters.infer(interpreter, inputs) for inputs in sample.calls]
        values = [np.stack(x) if x[1:] else x[0] for x in zip(*answers, strict=True)]
        details = interpreter.get_output_details()
        names = [detail["name"] for detail in details]
        unique = [x if x and names.count(x) == 1 else f"{x}_{i}" for i, x in enumerate(names)]
        return [
            Output(name, value, detail["quantization"], self._metadata.of_output(detail), labels)
            for name, value, detail, labels in zip(
                unique, values, details, self._labels, strict=True
            )
        ]
