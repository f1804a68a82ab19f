"""Ops that combine the rows of a tensor by the segment that each belongs to."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from delegate.errors import require
from delegate.graph import Array, Graph, Node, Shape, Tensor
from delegate.graph.params import (
    CombinerType,
    GatherParams,
    Params,
    ReduceParams,
    ReshapeParams,
    SparseLookupParams,
)
from delegate.graph.walk import strides_of
from delegate.kernels.scatter import Geometry
from delegate.lowering.context import Lowering
from delegate.ops.base import FLOAT, Fusion, Op, Signature, fixed, register
from delegate.ops.control import run_body
from delegate.ops.dispatch import lookup
from delegate.ops.movement.scattering import Scatter
from delegate.symbolic import same_shape

TYPES = ("float32", "int32")
COMBINERS = {"SUM": "ADD", "PROD": "MULTIPLY", "MAX": "MAXIMUM", "MIN": "MINIMUM"}


@register(
    "UNSORTED_SEGMENT_SUM", "UNSORTED_SEGMENT_PROD", "UNSORTED_SEGMENT_MAX", "UNSORTED_SEGMENT_MIN"
)
class UnsortedSegments(Scatter):
    """An op from rows, the segment of each and a count. A negative segment drops its row."""

    signature = Signature(TYPES, (3, 3), static=(2,), indices=(1,), static_types=("int32",))
    ignores_negative = True

    def count(self, node: Node) -> int:
        (count,) = node.integers(2)
        return count

    def combiner(self, node: Node) -> str | None:
        return "STABLEHLO_" + COMBINERS[node.op.rpartition("_")[2]]

    def outside(self, node: Node) -> str | None:
        return f"{node} has an index that is out of range"

    def operands(self, node: Node) -> tuple[Tensor | None, Tensor, Tensor]:
        dtype, kind = node.output.dtype, node.op.rpartition("_")[2]
        limits: Any = np.finfo(dtype) if dtype == "float32" else np.iinfo(dtype)
        start = {"SUM": 0, "PROD": 1, "MAX": limits.min, "MIN": limits.max}[kind]
        return Tensor.constant(np.array(start, dtype)), node.input(1), node.input(0)

    def geometry(self, node: Node) -> Geometry:
        data, segments = node.present_inputs[:2]
        fits = same_shape(data.shape[: segments.rank], segments.shape)
        require(fits, "it needs a segment for each row of its data")
        row = data.shape[segments.rank :]
        window, batch = ((1, *row), [0, *strides_of(row)]), ((segments.size,), [math.prod(row)])
        return Geometry((self.count(node), *row), *window, *batch, [1], {0: 0})


@register("SEGMENT_SUM")
class SegmentSum(UnsortedSegments):
    """A sum by segments that count up from zero. The last decides the output's shape."""

    signature = Signature(TYPES, (2, 2), static=(1,), static_types=("int32",))

    def count(self, node: Node) -> int:
        segments = fixed(node.integers(1))
        counts_up = all(b - a in (0, 1) for a, b in pairwise(segments)) and not any(segments[:1])
        require(node.input(1).rank == 1 and counts_up, "its segments must count up from zero")
        return segments[-1] + 1 if segments else 0

    def operands(self, node: Node) -> tuple[Tensor | None, Tensor, Tensor]:
        return None, Tensor.constant(np.array(fixed(node.integers(1)), np.int32)), node.input(0)


@register("EMBEDDING_LOOKUP_SPARSE")
class SparseLookup(Op):
    """An op that combines weighted rows of a table by where each lies in a sparse tensor.

    Its inputs are the rows' numbers, their places, that tensor's shape, the weights and the table.
    """

    signature = Signature(FLOAT, (5, 5), static=(2,), indices=(0, 1), static_types=("int32",))
    fusion = Fusion.NONE

    def shapes(self, node: Node) -> list[Shape]:
        (rows, places, _, weights, table), dense = node.present_inputs, node.integers(2)
        fits = rows.rank == 1 < table.rank and same_shape(weights.shape, rows.shape)
        fits = fits and len(dense) > 0 and same_shape(places.shape, (rows.size, len(dense)))
        require(fits, "it needs a place and a weight for each row")
        return [(*dense[:-1], *table.shape[1:])]

    def as_graph(self, node: Node) -> Graph:
        """The same in other ops. The last axis of the sparse tensor is the one that is combined."""
        (rows, places, _, weights, table), dense = node.present_inputs, node.integers(2)
        graph = _Composer(node)
        strides = graph.constant([*strides_of(fixed(dense[:-1])), 0])
        segments = graph.add("SUM", graph.add("MUL", places, strides), graph.constant([1]))
        count, columns = graph.constant(int(math.prod(dense[:-1]))), (1,) * (table.rank - 1)
        weights = graph.reshaped(weights, (rows.size, *columns))
        picked = graph.add("GATHER", table, rows, params=GatherParams(0, 0))
        result = graph.add(
            "UNSORTED_SEGMENT_SUM", graph.add("MUL", picked, weights), segments, count
        )
        if (combiner := node.params_as(SparseLookupParams).combiner) is not CombinerType.SUM:
            is_mean = combiner is CombinerType.MEAN
            terms = weights if is_mean else graph.add("SQUARE", weights)
            total = graph.add("UNSORTED_SEGMENT_SUM", terms, segments, count)
            total = total if is_mean else graph.add("SQRT", total)
            is_empty = graph.add("EQUAL", total, graph.constant(0.0), dtype="bool")
            divisor = graph.add("SELECT_V2", is_empty, graph.constant(1.0), total, dtype="float32")
            result = graph.add("DIV", result, divisor)
        return graph.ending_in(result)

    def reference(self, node: Node, *values: Any) -> list[Array]:
        return run_body(self.as_graph(node), values)

    def lower(self, node: Node, lowering: Lowering) -> None:
        lowering.lower(self.as_graph(node))
        lowering.node = node


class _Composer:
    """Builds the graph that stands for one node, whose shapes are known."""

    def __init__(self, node: Node) -> None:
        self._node, self._nodes = node, list[Node]()

    def constant(self, value: Any) -> Tensor:
        return Tensor.constant(
            np.array(value, np.float32 if isinstance(value, float) else np.int32)
        )

    def add(
        self, op: str, *inputs: Tensor, params: Params | None = None, dtype: str = ""
    ) -> Tensor:
        params = params or (ReduceParams(keep_dims=False) if op == "SUM" else Params())
        node = Node(self._node.index, op, inputs, (), params)
        (shape,) = lookup(node).shapes(node)
        self._nodes.append(replace(node, outputs=(Tensor(dtype or inputs[0].dtype, shape),)))
        return self._nodes[-1].output

    def reshaped(self, source: Tensor, shape: Shape, output: Tensor | None = None) -> Tensor:
        output = output or Tensor(source.dtype, shape)
        extents = Tensor("int32", (len(shape),), data=np.array(shape, object))
        self._nodes.append(
            Node(self._node.index, "RESHAPE", (source, extents), (output,), ReshapeParams(()))
        )
        return output

    def ending_in(self, result: Tensor) -> Graph:
        self.reshaped(result, self._node.output.shape, self._node.output)
        return Graph(tuple(self._nodes), tuple(self._node.present_inputs), self._node.outputs)
