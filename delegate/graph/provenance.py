"""Tells a recorder how each constant was derived from others, so that it can be derived again.

An exported library packs its weights from the model's own file, by the steps that were recorded
here. Nothing else has a recorder, and nothing is then kept.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum
from typing import Any, Protocol

from numpy.typing import NDArray

from delegate.executable.weights import Blob

Array = NDArray[Any]
Parameter = int | bytes  # a number, or a small table
Rearrangement = Callable[[Array], Array]  # it only moves elements, whatever their type

# By number.
TYPES = ("int2", "int4", "int8", "uint8", "int16", "int32", "int64", "float16", "float32")


class Step(IntEnum):
    """The ways in which bytes are made. docs/executable.md has the parameters of each."""

    LITERAL = 0
    SOURCE = 1
    FILL = 2
    JOIN = 3
    GATHER = 4
    INSERT = 5
    SCATTER = 6
    CONVERT = 7
    RIFFLE = 8
    FLIP = 9
    SUBTRACT = 10
    MULTIPLY = 11
    DIVIDE = 12
    SUM = 13
    WINOGRAD = 14
    COMPRESS = 15


class Recorder(Protocol):
    """Learns where constants come from. It knows an array, and any view of it, by its memory."""

    def derived(
        self, result: Array, step: Step, inputs: Sequence[Array], *parameters: Parameter
    ) -> Array:
        """Notes that a step makes the result from the inputs, all taken in row-major order.

        It returns the array that is to be used in the result's place.
        """

    def rearranged(self, result: Array, data: Array, how: Rearrangement) -> Array:
        """Notes that the result is `how(data)`, and returns the array to use in its place."""

    def pooled(self, content: Blob, parts: Sequence[Blob]) -> None:
        """Notes that some bytes are the parts end to end, and then zeros."""


_recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def recorder() -> Recorder | None:
    return _recorder.get()


@contextmanager
def recording(into: Recorder | None) -> Iterator[None]:
    token = _recorder.set(into)
    try:
        yield
    finally:
        _recorder.reset(token)


def note_pooled(content: Blob, parts: Sequence[Blob]) -> None:
    if into := recorder():
        into.pooled(content, parts)


def pooled(parts: Sequence[Blob]) -> bytes:
    """The parts, end to end."""
    note_pooled(content := b"".join(parts), parts)
    return content


def memory_order(data: Array) -> list[int]:
    """An array's axes, from the one with the longest stride to the one with the shortest."""
    return sorted(range(data.ndim), key=lambda axis: -abs(data.strides[axis]))
