"""Ops that combine many updates with a tensor, at places that arrive at run time."""

import operator
from abc import abstractmethod
from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.graph.control import ScatterParams
from delegate.graph.walk import strides_of
from delegate.kernels.scatter import Combine, Geometry, SerialScatter
from delegate.lowering.context import Lowering
from delegate.ops.base import Fusion, Op, Reads, Signature, register
from delegate.symbolic import same, same_shape

TYPES = ("float32", "int32", "int8", "uint8", "bool")
COMBINERS: dict[str, tuple[Combine, np.ufunc]] = {
    "STABLEHLO_ADD": (operator.add, np.add),
    "STABLEHLO_MULTIPLY": (operator.mul, np.multiply),
    "STABLEHLO_MAXIMUM": (maths.maximum, np.maximum),
    "STABLEHLO_MINIMUM": (maths.minimum, np.minimum),
}


class Scatter(Op):
    reads = Reads.STORED
    fusion = Fusion.NONE
    scratch_bindings = 1  # the status

    @abstractmethod
    def operands(self, node: Node) -> tuple[Tensor | None, Tensor, Tensor]:
        """The tensor that the result starts as, the indices and the updates.

        The first is None if the result starts as zeros.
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
        (base, indices, updates), name = self.operands(node), self.combiner(node)
        combine = COMBINERS[name][0] if name else None
        scatter = SerialScatter(self.geometry(node), indices, updates, combine, self.outside(node))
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
