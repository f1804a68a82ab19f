"""Ops that make a tensor from a shape, or a shape from a tensor."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.graph.interval import EXTENT, Interval
from delegate.lowering.context import Lowering
from delegate.ops.base import (
    INDICES,
    MOVED,
    RESHAPED,
    Op,
    Reads,
    Signature,
    check_type,
    register,
)
from delegate.ops.movement.base import Strided


class AlwaysFolded(Op):
    """An op whose result is fixed once shapes are, so that it never becomes a kernel."""

    reads = Reads.STORED

    def lower(self, node: Node, lowering: Lowering) -> None:
        raise AssertionError(f"{node} was not folded")

    def work(self, node: Node) -> int:
        return 0


@register("SHAPE")
class ShapeOf(AlwaysFolded):
    signature = Signature(RESHAPED, asymmetric_int16=True)
    reads = Reads.SHAPES

    def check(self, node: Node) -> None:
        check_type(node.input(0), self.signature.types)
        check_type(node.output, INDICES)

    def bounds(self, node: Node, of: Callable[[Tensor], Interval]) -> Interval | None:
        return EXTENT

    def shapes(self, node: Node) -> list[Shape]:
        return [(node.input(0).rank,)]

    def reference(self, node: Node, *values: Any) -> Array:
        return np.array(node.input(0).shape, np.int64)


@register("RANK")
class Rank(ShapeOf):
    def shapes(self, node: Node) -> list[Shape]:
        return [()]

    def reference(self, node: Node, *values: Any) -> Array:
        return np.array(node.input(0).rank)


@register("ZEROS_LIKE")
class ZerosLike(AlwaysFolded):
    signature = Signature(("float32", "int32", "int64"))
    reads = Reads.SHAPES

    def bounds(self, node: Node, of: Callable[[Tensor], Interval]) -> Interval | None:
        return Interval(0, 0)

    def shapes(self, node: Node) -> list[Shape]:
        return [node.input(0).shape]

    def reference(self, node: Node, *values: Any) -> Array:
        return np.zeros(node.output.shape, node.output.dtype)


@register("RANGE")
class Range(AlwaysFolded):
    signature = Signature(
        ("float32", "int32", "int64"),
        (3, 3),
        static=(0, 1, 2),
        static_types=("float32", "int32", "int64"),
    )

    def check(self, node: Node) -> None:
        self.check_types([*node.present_inputs, node.output])

    def bounds(self, node: Node, of: Callable[[Tensor], Interval]) -> Interval | None:
        return Interval.around(of(node.input(0)), of(node.input(1)))

    def shapes(self, node: Node) -> list[Shape]:
        known = all(each.data is not None for each in node.present_inputs)
        require(known, "its inputs must be known before the graph runs")
        start, limit, step = (np.asarray(each.data).reshape(())[()] for each in node.present_inputs)
        towards = (start <= limit and step > 0) or (start >= limit and step < 0)
        require(towards and np.isfinite(limit - start), f"steps of {step} never reach {limit}")
        if node.output.dtype == "float32":
            return [(math.ceil(abs((limit - start) / step)),)]
        return [(len(range(start, limit, step)),)]

    def reference(self, node: Node, *values: Any) -> Array:
        # The stock kernel adds the step again and again, and floats round accordingly.
        steps = np.full(node.output.shape, values[2].item(), node.output.dtype)
        steps[0] = values[0].item()
        return np.cumsum(steps, dtype=steps.dtype)


@register("FILL")
class Fill(Strided):
    signature = Signature(MOVED, (2, 2), static=(0,))
    source_position = 1

    def views(self, node: Node, x: Array) -> list[Array]:
        return [np.broadcast_to(x.reshape(()), node.integers(0))]
