"""Ops that combine many updates with a tensor.

Two updates may meet, and the floor has no atomic floats. So a thread takes them all in order, for
its own part of the axes on which they cannot move.
"""

import math
import operator
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index, flatten, unflatten
from delegate.codegen.maths import Number
from delegate.codegen.values import Condition, literal
from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.graph.control import ScatterParams
from delegate.graph.walk import strides_of
from delegate.lowering.context import Lowering
from delegate.lowering.reloading import reload
from delegate.lowering.storage import STORAGE
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import Fusion, Op, Reads, Signature, register

TYPES = ("float32", "int32", "int8", "uint8", "bool")
TURNS_PER_LAUNCH = 8192

Combine = Callable[[Number, Number], Number]
COMBINERS: dict[str, tuple[Combine, np.ufunc]] = {
    "STABLEHLO_ADD": (operator.add, np.add),
    "STABLEHLO_MULTIPLY": (operator.mul, np.multiply),
    "STABLEHLO_MAXIMUM": (maths.maximum, np.maximum),
    "STABLEHLO_MINIMUM": (maths.minimum, np.minimum),
}


@dataclass(frozen=True)
class Geometry:
    """The updates are a batch of windows. Strides count elements of the flat tensors."""

    shape: Shape  # of the result
    window: Shape  # on each of its axes
    window_strides: list[int]  # in the updates
    batch: Shape
    batch_strides: list[int]  # in the updates
    index_strides: list[int]  # of the batch, in the indices
    starts: dict[int, int]  # for each axis that moves: where its start is in a window's indices


class Scatter(Op):
    reads = Reads.STORED
    fusion = Fusion.NONE
    scratch_bindings = 1  # the status

    @abstractmethod
    def operands(self, node: Node) -> tuple[Tensor | None, Tensor, Tensor]:
        """What the result starts as, unless that is zero. Then the indices and the updates."""

    @abstractmethod
    def geometry(self, node: Node) -> Geometry: ...

    @abstractmethod
    def combiner(self, node: Node) -> str | None:
        """None if an update replaces what was there."""

    def outside(self, node: Node) -> str | None:
        """The error for an update that lies outside the result. With none, it is ignored."""
        return None

    def shapes(self, node: Node) -> list[Shape]:
        return [self.geometry(node).shape]

    def reference(self, node: Node, *values: Any) -> Array:
        known = dict(zip(node.inputs, values, strict=True))
        (base, indices, updates), at = self.operands(node), self.geometry(node)
        result = np.array(known[base]) if base else np.zeros(at.shape, node.output.dtype)
        grid = np.indices((*at.batch, *at.window)).reshape(len(at.batch) + len(at.window), -1)
        batch, targets = grid[: len(at.batch)], grid[len(at.batch) :].copy()
        new = known[updates].ravel()[np.array(at.batch_strides + at.window_strides, int) @ grid]
        for axis, offset in at.starts.items():
            targets[axis] += known[indices].ravel()[
                np.array(at.index_strides, int) @ batch + offset
            ]
        inside = ((targets >= 0) & (targets < np.array(at.shape, int)[:, None])).all(axis=0)
        require(inside.all() or not self.outside(node), str(self.outside(node)))
        flat = (np.array(strides_of(at.shape), int) @ targets)[inside]
        if name := self.combiner(node):
            COMBINERS[name][1].at(result.reshape(-1), flat, new[inside])
        else:
            result.reshape(-1)[flat] = new[inside]
        return result

    def lower(self, node: Node, lowering: Lowering) -> None:
        base, output, total = self.operands(node)[0], node.output, node.output
        type_ = STORAGE[output.dtype].arithmetic
        if self.combiner(node) and lowering.allocator.of(output).storage.itemsize < 4:
            total = lowering.scratch(output.shape, type_.dtype)
        with lowering.kernel() as k:
            for (at,), lanes in k.sweep((output.size,)):
                k.write(total, at, k.load(base, at, lanes) if base else literal(0, type_, lanes))
        self._scatter(node, lowering, total)
        if total is not output:
            with lowering.kernel() as k:
                for (at,), lanes in k.sweep((output.size,)):
                    k.write(output, at, _narrowed(k.load(total, at, lanes), output.dtype))

    def _scatter(self, node: Node, lowering: Lowering, total: Tensor) -> None:
        at, updates, name = self.geometry(node), self.operands(node)[2], self.combiner(node)
        count = math.prod(at.batch)
        moving = [size if axis in at.starts else 1 for axis, size in enumerate(at.window)]
        turns = count * math.prod(moving) if updates.size else 0
        for first in range(0, turns, TURNS_PER_LAUNCH):
            with lowering.kernel(first) as k:
                start, length = k.argument(turns), min(turns - first, TURNS_PER_LAUNCH)
                for own, lanes in _sweep_fixed_axes(k, at):
                    with k.loop(length) as turn:
                        place = unflatten((start + turn).known_within(turns), (*at.batch, *moving))
                        batch = place[: len(at.batch)]
                        within = list(map(Index.__add__, own, place[len(at.batch) :]))
                        target, inside = self._target(k, node, batch, within)
                        source = _offset([*batch, *within], at.batch_strides + at.window_strides)
                        with k.when(inside):
                            value = k.load(updates, source, lanes)
                            if name:
                                value = COMBINERS[name][0](
                                    reload(lowering, k, total, target, lanes), value
                                )
                            k.write(total, target, value)

    def _target(
        self, k: TensorKernel, node: Node, batch: list[Index], within: list[Index]
    ) -> tuple[Index, Condition]:
        at, indices, coordinates = self.geometry(node), self.operands(node)[1], list(within)
        inside: Any = True
        for axis, offset in at.starts.items():
            start = k.load(indices, _offset(batch, at.index_strides) + offset)
            moved = maths.minimum(start, at.shape[axis]) + within[axis].value  # it cannot overflow
            inside = inside & (moved >= 0) & (moved < at.shape[axis])
            coordinates[axis] = Index.from_data(moved, at.shape[axis])
        if at.starts and (message := self.outside(node)):
            k.status.fail_when(~inside, message)
        return flatten(coordinates, at.shape), inside


def _sweep_fixed_axes(k: TensorKernel, at: Geometry) -> Iterator[tuple[list[Index], int]]:
    fixed = [1 if axis in at.starts else size for axis, size in enumerate(at.window)]
    # Vectors must not overlap, as they otherwise may at the end of an axis.
    return k.sweep(fixed, run=fixed[-1] if at.window_strides[-1:] == [1] else 1)


def _offset(coordinates: list[Index], strides: list[int]) -> Index:
    return sum(map(Index.__mul__, coordinates, strides), Index())


def _narrowed(total: Number, dtype: str) -> Number:
    """As if it had been kept in its own type all along."""
    if dtype == "bool":
        return maths.minimum(total, 1)
    low = {"int8": -128, "uint8": 0}.get(dtype)
    return total if low is None else ((total - low) & 255) + low


@register("SCATTER_ND")
class ScatterNd(Scatter):
    signature = Signature(TYPES, (3, 3), static=(2,), indices=(0,), static_types=("int32",))

    def operands(self, node: Node) -> tuple[Tensor | None, Tensor, Tensor]:
        return None, node.input(0), node.input(1)

    def combiner(self, node: Node) -> str | None:
        return "STABLEHLO_MAXIMUM" if node.output.dtype == "bool" else "STABLEHLO_ADD"

    def outside(self, node: Node) -> str | None:
        return f"{node} has an index that is out of range"

    def geometry(self, node: Node) -> Geometry:
        (*batch, depth), updates, shape = node.input(0).shape, node.input(1), node.integers(2)
        fits = depth <= len(shape) and list(updates.shape) == [*batch, *shape[depth:]]
        require(fits, f"its updates do not fit its indices and shape {shape}")
        strides, count = strides_of(updates.shape), len(batch)
        return Geometry(
            tuple(shape),
            (1,) * depth + updates.shape[count:],
            [0] * depth + strides[count:],
            tuple(batch),
            strides[:count],
            strides_of(node.input(0).shape)[:count],
            {axis: axis for axis in range(depth)},
        )


@register("STABLEHLO_SCATTER")
class StablehloScatter(Scatter):
    signature = Signature(TYPES, (3, 3), indices=(1,))

    def operands(self, node: Node) -> tuple[Tensor | None, Tensor, Tensor]:
        return node.input(0), node.input(1), node.input(2)

    def combiner(self, node: Node) -> str | None:
        return node.params_as(ScatterParams).combiner

    def check(self, node: Node) -> None:
        super().check(node)
        known = self.combiner(node) in (None, *COMBINERS)
        require(known, f"its subgraph must be empty, or one of {', '.join(COMBINERS)}")

    def geometry(self, node: Node) -> Geometry:
        params, (base, indices, updates) = node.params_as(ScatterParams), node.present_inputs
        window_dims, moved = params.update_window_dims, params.scatter_dims_to_operand_dims
        kept = [axis for axis in range(base.rank) if axis not in params.inserted_window_dims]
        batch_dims = [axis for axis in range(updates.rank) if axis not in window_dims]
        vector, index_shape = params.index_vector_dim, [*indices.shape, 1]
        require(0 <= vector <= indices.rank, "its index vector's axis is out of range")
        others = [axis for axis in range(indices.rank) if axis != vector]
        batch, strides = tuple(updates.shape[x] for x in batch_dims), strides_of(updates.shape)
        require(
            len(kept) == len(window_dims) == updates.rank - len(batch_dims)
            and len(kept) + len(params.inserted_window_dims) == base.rank
            and batch == tuple(indices.shape[axis] for axis in others)
            and len(moved) == len({*moved} & {*range(base.rank)}) == index_shape[vector],
            "its axes do not describe its inputs",
        )
        along = dict(zip(kept, window_dims, strict=True))
        window = tuple(updates.shape[along[x]] if x in along else 1 for x in range(base.rank))
        require(
            not base.size or all(map(int.__le__, window, base.shape)), "its window is too large"
        )
        index_strides = strides_of(index_shape)
        return Geometry(
            base.shape,
            window,
            [strides[along[axis]] if axis in along else 0 for axis in range(base.rank)],
            batch,
            [strides[axis] for axis in batch_dims],
            [index_strides[axis] for axis in others],
            {axis: entry * index_strides[vector] for entry, axis in enumerate(moved)},
        )
