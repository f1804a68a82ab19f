"""Ops that combine many updates with a tensor, at places that arrive at run time."""

import operator
from abc import abstractmethod
from typing import Any

import numpy as np

from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.graph.control import ScatterParams
from delegate.graph.walk import strides_of
from delegate.kernels.scatter import Geometry, SerialScatter
from delegate.lowering.context import Lowering
from delegate.ops.base import NUMERIC, Fusion, Op, Reads, Signature, register
from delegate.ops.combiners import COMBINERS
from delegate.symbolic import same, same_shape

TYPES = ("float32", "int32", "int8", "uint8", "bool")
UFUNCS = dict(zip(COMBINERS, (np.add, np.multiply, np.maximum, np.minimum), strict=True))


class Scatter(Op):
    reads = Reads.STORED
    fusion = Fusion.NONE
    scratch_bindings = 1  # the status
    ignores_negative = False  # such a place is never an error

    @abstractmethod
    def operands(self, node: Node) -> tuple[Tensor | None, Tensor, Tensor]:
        """The tensor that the result starts as, the indices and the updates.

        The first is a scalar if the result starts full of one value, or None for zeros.
        """

    @abstractmethod
    def geometry(self, node: Node) -> Geometry: ...

    @abstractmethod
    def combiner(self, node: Node) -> str | None:
        """The op that combines an update with what was there, or None if it replaces that."""

    def outside(self, node: Node) -> str | None:
        """The error for an update that lies outside the result. With none, it is ignored."""
        return None

    def shapes(self, node: Node) -> list[Shape]:
        return [self.geometry(node).shape]

    def reference(self, node: Node, *values: Any) -> Array:
        known, at = dict(zip(node.inputs, values, strict=True)), self.geometry(node)
        base, indices, updates = (
            np.asarray(known.get(x, x.data) if x else 0) for x in self.operands(node)
        )
        result = np.full(at.shape, base, node.output.dtype)
        grid = np.indices((*at.batch, *at.window)).reshape(len(at.batch) + len(at.window), -1)
        batch, targets = grid[: len(at.batch)], grid[len(at.batch) :].copy()
        new = np.ravel(updates)[np.array(at.batch_strides + at.window_strides, int) @ grid]
        for axis, offset in at.starts.items():
            targets[axis] += np.ravel(indices)[np.array(at.index_strides, int) @ batch + offset]
        inside = ((targets >= 0) & (targets < np.array(at.shape, int)[:, None])).all(axis=0)
        is_allowed = inside | (targets < 0).any(axis=0) & self.ignores_negative
        require(is_allowed.all() or not self.outside(node), str(self.outside(node)))
        flat = (np.array(strides_of(at.shape), int) @ targets)[inside]
        if name := self.combiner(node):
            UFUNCS[name].at(result.reshape(-1), flat, new[inside])
        else:
            result.reshape(-1)[flat] = new[inside]
        return result

    def lower(self, node: Node, lowering: Lowering) -> None:
        (base, indices, updates), name = self.operands(node), self.combiner(node)
        combine, errors = (
            COMBINERS[name] if name else None,
            (self.outside(node), self.ignores_negative),
        )
        scatter = SerialScatter(self.geometry(node), indices, updates, combine, *errors)
        scatter.lower(lowering, base, node.output)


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
        fits = depth <= len(shape) and same_shape(updates.shape, [*batch, *shape[depth:]])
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


@register("SPARSE_TO_DENSE")
class SparseToDense(Scatter):
    """An op from places, a shape, their values and the value of all other places."""

    signature = Signature(NUMERIC, (4, 4), static=(1,), indices=(0,))

    def operands(self, node: Node) -> tuple[Tensor | None, Tensor, Tensor]:
        return node.input(3), node.input(0), node.input(2)

    def combiner(self, node: Node) -> str | None:
        return None

    def outside(self, node: Node) -> str | None:
        return f"{node} has an index that is out of range"

    def geometry(self, node: Node) -> Geometry:
        (indices, _, values, default), shape = node.present_inputs, tuple(node.integers(1))
        count, depth = (*indices.shape, 1, 1)[:2]
        fits = indices.rank <= 2 and same(depth, len(shape)) and same(default.size, 1)
        require(fits, f"its indices do not fit shape {list(shape)}")
        require(not values.rank or same_shape(values.shape, [count]), "it needs a value for each")
        rank = len(shape)
        starts = {axis: axis for axis in range(rank)}
        return Geometry(shape, (1,) * rank, [0] * rank, (count,), [values.rank], [rank], starts)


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
            and same_shape(batch, [indices.shape[axis] for axis in others])
            and len(moved) == len({*moved} & {*range(base.rank)})
            and same(len(moved), index_shape[vector]),
            "its axes do not describe its inputs",
        )
        along = dict(zip(kept, window_dims, strict=True))
        window = tuple(updates.shape[along[x]] if x in along else 1 for x in range(base.rank))
        require(
            not base.size or all(map(operator.le, window, base.shape)), "its window is too large"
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
