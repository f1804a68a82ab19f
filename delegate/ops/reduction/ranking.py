"""Ops that find the largest or smallest elements. Ties go to the lowest index."""

from typing import Any

import numpy as np

from delegate.codegen.index import Index
from delegate.errors import require
from delegate.graph import Array, Node, Shape
from delegate.kernels import sort
from delegate.kernels.reduce.arg_extreme import lower_arg_extreme
from delegate.kernels.reduce.axis import (
    split_at,
)
from delegate.lowering.context import Lowering
from delegate.ops.base import (
    INDICES,
    REAL,
    Op,
    Reads,
    Signature,
    check_type,
    normalise_axis,
    register,
)


@register("ARG_MAX", "ARG_MIN")
class ArgExtreme(Op):
    signature = Signature((*REAL, "int32", "bool"), (2, 2), static=(1,))
    reads = Reads.STORED
    scratch_bindings = 1

    def check(self, node: Node) -> None:
        check_type(node.input(0), self.signature.types)
        check_type(node.output, INDICES)

    def axis(self, node: Node) -> int:
        (axis,) = node.integers(1)
        return normalise_axis(axis, node.input(0).rank)

    def shapes(self, node: Node) -> list[Shape]:
        shape, axis = node.input(0).shape, self.axis(node)
        require(shape[axis], "its axis is empty")
        return [shape[:axis] + shape[axis + 1 :]]

    def reference(self, node: Node, *values: Any) -> Array:
        (x, _), largest = values, node.op == "ARG_MAX"
        if x.dtype.kind == "f":  # NumPy would pick a NaN
            x = np.where(np.isnan(x), -np.inf if largest else np.inf, x)
        return np.asarray((np.argmax if largest else np.argmin)(x, self.axis(node)))

    def lower(self, node: Node, lowering: Lowering) -> None:
        source = node.input(0)
        shape = split_at(source.shape, self.axis(node))
        lower_arg_extreme(lowering, source, node.output, shape, largest=node.op == "ARG_MAX")


@register("TOPK_V2")
class TopK(Op):
    signature = Signature((*REAL, "int32", "int16"), (2, 2), outputs=2, static=(1,))
    reads = Reads.STORED
    scratch_bindings = 2

    def check(self, node: Node) -> None:
        self.check_types([node.input(0), node.output])
        check_type(node.outputs[1], ("int32",))

    def shapes(self, node: Node) -> list[Shape]:
        (*outer, length), (count,) = node.input(0).shape, node.integers(1)
        require(0 <= count <= length, f"it cannot take {count} of {length} elements")
        return [(*outer, count)] * 2

    def reference(self, node: Node, *values: Any) -> list[Array]:
        x, count = values
        order = np.argsort(-x.astype(np.float64), kind="stable")[..., : count.item()]
        return [np.take_along_axis(x, order, -1), order]

    def lower(self, node: Node, lowering: Lowering) -> None:
        source, length, count = node.input(0), node.input(0).shape[-1], node.output.shape[-1]
        best = sort.largest(lowering, source, count)
        with lowering.kernel() as k, k.grid(best.rows, count) as (row, column):
            index = Index.from_data(best.load(k, *best.find(row, column)).place, length)
            k.write(node.output, row * count + column, k.load(source, row * length + index))
            k.write(node.outputs[1], row * count + column, index.value)
