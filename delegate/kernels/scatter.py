"""Scatters updates into a tensor, with no atomics.

Two updates may meet, and the floor has no atomic floats. So a thread takes them all in order, for
its own part of the axes on which they cannot move.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from delegate.codegen import maths
from delegate.codegen.index import Index, flatten, unflatten
from delegate.codegen.maths import Number
from delegate.codegen.values import Condition, literal
from delegate.graph import Shape, Tensor
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.lowering.reloading import reload
from delegate.lowering.storage import STORAGE
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div
from delegate.symbolic import is_fixed

TURNS_PER_LAUNCH = 8192

Combine = Callable[[Number, Number], Number]


@dataclass(frozen=True)
class Geometry:
    """Where a scatter's updates lie, as a batch of windows.

    Strides count elements of the flat tensors.
    """

    shape: Shape  # of the result
    window: Shape  # on each of its axes
    window_strides: list[int]  # in the updates
    batch: Shape
    batch_strides: list[int]  # in the updates
    index_strides: list[int]  # of the batch, in the indices
    starts: dict[int, int]  # for each axis that moves: where its start is in a window's indices

    @property
    def turns(self) -> Shape:
        """The shape that a thread goes through: the batch, then the window's axes that move."""
        moving = (size if axis in self.starts else 1 for axis, size in enumerate(self.window))
        return (*self.batch, *moving)


@dataclass(frozen=True)
class SerialScatter:
    """The launches that apply a batch of updates, one after another."""

    geometry: Geometry
    indices: Tensor
    updates: Tensor
    combine: Combine | None  # with none, an update replaces what was there
    error: str | None  # for an update that lies outside the result; with none, that is ignored
    ignores_negative: bool = False  # such a place is never an error

    def lower(self, lowering: Lowering, base: Tensor | None, output: Tensor) -> None:
        """Starts the output as `base`, which may be one value, or as zeros, and updates it."""
        total, type_ = output, STORAGE[output.dtype].arithmetic
        if self.combine and lowering.allocator.of(output).storage.itemsize < 4:
            total = lowering.scratch(output.shape, type_.dtype)
        with lowering.kernel() as k:
            for (at,), lanes in k.sweep((output.size,)):
                start = literal(0, type_)
                if base:
                    start = k.load(base, at, lanes) if base.size != 1 else k.load(base, Index())
                k.write(total, at, start.splat(lanes))
        self._scatter(lowering, total)
        if total is not output:
            with lowering.kernel() as k:
                for (at,), lanes in k.sweep((output.size,)):
                    k.write(output, at, numerics.wrapped(k.load(total, at, lanes), output.dtype))

    def _scatter(self, lowering: Lowering, total: Tensor) -> None:
        turns = math.prod(self.geometry.turns) if self.updates.size else 0
        if is_fixed(turns):
            for first in range(0, turns, TURNS_PER_LAUNCH):
                with lowering.kernel(first) as k:
                    length = min(turns - first, TURNS_PER_LAUNCH)
                    self._take_turns(lowering, k, total, k.argument(turns), length)
            return
        with lowering.repeat(launches := ceil_div(turns, TURNS_PER_LAUNCH)) as counting:
            with lowering.kernel(0) as k:
                start = k.argument(launches) * TURNS_PER_LAUNCH
                left = maths.minimum(turns - start.value, TURNS_PER_LAUNCH)
                self._take_turns(
                    lowering, k, total, start, Index.bounded(left, 1, TURNS_PER_LAUNCH)
                )
            counting.append(lowering.plan.launches[-1])

    def _take_turns(
        self, lowering: Lowering, k: TensorKernel, total: Tensor, start: Index, length: Index | int
    ) -> None:
        at = self.geometry
        for own, lanes in _sweep_fixed_axes(k, at):
            with k.loop(length) as turn:
                place = unflatten((start + turn).known_within(math.prod(at.turns)), at.turns)
                batch = place[: len(at.batch)]
                within = list(map(Index.__add__, own, place[len(at.batch) :]))
                target, inside = self._target(k, batch, within)
                source = _offset([*batch, *within], at.batch_strides + at.window_strides)
                with k.when(inside):
                    value = k.load(self.updates, source, lanes)
                    if self.combine:
                        value = self.combine(reload(lowering, k, total, target, lanes), value)
                    k.write(total, target, value)

    def _target(
        self, k: TensorKernel, batch: list[Index], within: list[Index]
    ) -> tuple[Index, Condition]:
        at, coordinates = self.geometry, list(within)
        inside: Any = True
        for axis, offset in at.starts.items():
            start = k.load_int32(self.indices, _offset(batch, at.index_strides) + offset)
            moved = maths.minimum(start, at.shape[axis]) + within[axis].value  # it cannot overflow
            inside = inside & (moved >= 0) & (moved < at.shape[axis])
            coordinates[axis] = Index.from_data(moved, at.shape[axis])
        if at.starts and self.error:
            k.status.fail_when(~inside & (not self.ignores_negative or moved >= 0), self.error)
        return flatten(coordinates, at.shape), inside


def _sweep_fixed_axes(k: TensorKernel, at: Geometry) -> Iterator[tuple[list[Index], int]]:
    fixed = [1 if axis in at.starts else size for axis, size in enumerate(at.window)]
    # Vectors must not overlap, as they otherwise may at the end of an axis.
    return k.sweep(fixed, run=fixed[-1] if at.window_strides[-1:] == [1] else 1)


def _offset(coordinates: list[Index], strides: list[int]) -> Index:
    return sum(map(Index.__mul__, coordinates, strides), Index())
