"""Describes a rearrangement in a few numbers, given the place that each element comes from."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from delegate.graph import Array
from delegate.graph.provenance import Parameter

MOST_AXES, MOST_SLOTS = 16, 128  # as in library/packing_gather.c
FIRST_ROWS = 4  # that are compared before all the others are


class Axis(NamedTuple):
    """One loop of a gather. Its strides and offsets are in bytes."""

    extent: int
    target_stride: int
    source: int | bytes  # a stride, or a table with an int32 offset for each index

    def offsets(self) -> Array:
        if isinstance(self.source, bytes):
            return np.frombuffer(self.source, np.int32)
        return np.arange(self.extent) * self.source


class Gather(NamedTuple):
    """Nested loops that copy runs of `unit` bytes. A run's place is the sum of its axes' offsets.

    The last `slot_axes` axes fill one short, unbroken part of the target.
    """

    unit: int
    start: int
    slot_axes: int
    axes: tuple[Axis, ...]

    @classmethod
    def from_positions(cls, positions: Array, unit: int) -> Gather:
        """The gather that takes a run of `unit` bytes from each of some offsets, in turn."""
        loops, start = _loops(positions.ravel()), int(positions.flat[0])
        if loops and loops[0][1] == unit:
            unit *= loops.pop(0)[0]
        axes, stride = list[Axis](), unit
        for extent, source in loops:
            axes.insert(0, Axis(extent, stride, source))
            stride *= extent
        slots = [each for each in axes if each.extent * each.target_stride <= MOST_SLOTS * unit]
        outer = axes[: len(axes) - len(slots)]
        # The next loop goes along the source, so that each line of cache is used up while it is in.
        strided = [(abs(x.source), at) for at, x in enumerate(outer) if isinstance(x.source, int)]
        if nearest := min((each for each in strided if each[0]), default=None):
            outer.append(outer.pop(nearest[1]))
        return cls(unit, start, len(slots), (*outer, *slots))

    @classmethod
    def from_parameters(cls, parameters: Sequence[Parameter]) -> Gather:
        unit, start, slot_axes, count = map(int, parameters[:4])
        rows = (parameters[4 * at :][:4] for at in range(1, count + 1))
        return cls(unit, start, slot_axes, tuple(Axis(int(a), int(b), d) for a, b, _, d in rows))

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        rows = [(*x[:2], int(isinstance(x.source, bytes)), x.source) for x in self.axes]
        head = self.unit, self.start, self.slot_axes, len(self.axes)
        return (*head, *(each for row in rows for each in row))

    @property
    def nbytes(self) -> int:
        return self.unit * math.prod(each.extent for each in self.axes)

    def of(self, source: Array) -> Array:
        positions = np.array(self.start)
        for axis in sorted(self.axes, key=lambda each: -each.target_stride):
            positions = np.add.outer(positions, axis.offsets())
        runs = np.lib.stride_tricks.sliding_window_view(source, self.unit)
        result: Array = runs[positions.ravel()]
        return result


def _loops(positions: Array) -> list[tuple[int, int | bytes]]:
    """The extent and the source of each loop that gives these positions, from the innermost."""
    loops: list[tuple[int, int | bytes]] = []
    while len(positions) > 1:
        extent = next(each for each in _divisors(len(positions)) if _repeats(positions, each))
        offsets, positions = positions[:extent] - positions[0], positions[::extent]
        stride = int(offsets[1])
        if (np.diff(offsets) != stride).any():
            loops.append((extent, offsets.astype(np.int32).tobytes()))
        elif loops and isinstance(inner := loops[-1][1], int) and inner * loops[-1][0] == stride:
            loops[-1] = loops[-1][0] * extent, inner
        else:
            loops.append((extent, stride))
    return loops


def _divisors(number: int) -> Iterator[int]:
    """A number's divisors but 1, from the least."""
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    yield from small[1:]
    yield from (number // each for each in reversed(small))


def _repeats(positions: Array, extent: int) -> bool:
    """Whether each row of that many positions is the first row, moved."""
    rows = positions.reshape(-1, extent)
    pattern = rows[0] - rows[0, 0]
    samples = rows[:FIRST_ROWS], rows[:: len(rows) // 61 + 1], rows
    return all((each - each[:, :1] == pattern).all() for each in samples)
