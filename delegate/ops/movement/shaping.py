"""Ops that make a tensor from a shape, or a shape from a tensor."""

from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.scalars import INT32
from delegate.codegen.values import lane_numbers, literal
from delegate.errors import ModelError, require
from delegate.executable.formulas import Operator, bits_of
from delegate.graph import Array, Node, Shape
from delegate.graph.strided_view import StridedView
from delegate.lowering.context import Lowering
from delegate.lowering.storage import STORAGE
from delegate.ops.base import (
    INDICES,
    MOVED,
    RESHAPED,
    Op,
    Reads,
    Signature,
    broadcast_shapes,
    check_type,
    register,
)
from delegate.ops.movement.base import Strided
from delegate.sizes import ceil_div
from delegate.symbolic.integers import applied


class Folded(Op):
    """An op whose result follows from shapes. It needs a kernel only if its own shape is free."""

    reads = Reads.STORED

    def lower(self, node: Node, lowering: Lowering) -> None:
        raise ModelError(f"{node} has values that no formula can give")

    def work(self, node: Node) -> int:
        return 0


@register("SHAPE")
class ShapeOf(Folded):
    signature = Signature(RESHAPED, asymmetric_int16=True)
    reads = Reads.SHAPES

    def check(self, node: Node) -> None:
        check_type(node.input(0), self.signature.types)
        check_type(node.output, INDICES)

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
class ZerosLike(Folded):
    signature = Signature(("float32", "int32", "int64"))
    reads = Reads.SHAPES

    def shapes(self, node: Node) -> list[Shape]:
        return [node.input(0).shape]

    def reference(self, node: Node, *values: Any) -> Array:
        return np.zeros(node.output.shape, node.output.dtype)

    def lower(self, node: Node, lowering: Lowering) -> None:
        with lowering.kernel() as k:
            for (at,), lanes in k.sweep((node.output.size,)):
                k.write(node.output, at, literal(0, STORAGE[node.output.dtype].arithmetic, lanes))


@register("RANGE")
class Range(Folded):
    signature = Signature(
        ("float32", "int32", "int64"),
        (3, 3),
        static=(0, 1, 2),
        static_types=("float32", "int32", "int64"),
    )

    def check(self, node: Node) -> None:
        self.check_types([*node.present_inputs, node.output])

    def shapes(self, node: Node) -> list[Shape]:
        known = all(each.data is not None for each in node.present_inputs)
        require(known, "its inputs must be known before the graph runs")
        start, limit, step = _bounds_and_step(node)
        if node.input(0).dtype != "float32":
            towards = (step > 0 and start <= limit) or (step < 0 and start >= limit)
            require(towards, f"steps of {step} never reach {limit}")
            return [
                (ceil_div(limit - start, step) if step > 0 else ceil_div(start - limit, -step),)
            ]
        # It is -ceil((limit - start) / step), from the floats' bits. NaN gives a positive number.
        behind = applied(
            Operator.FLOAT_ADD, start, applied(Operator.FLOAT_MULTIPLY, limit, bits_of(-1))
        )
        steps = applied(Operator.FLOAT_FLOOR, applied(Operator.FLOAT_DIVIDE, behind, step))
        count = -applied(Operator.TO_INTEGER, steps)
        require(0 <= count < 2**31, "its steps never reach its limit")
        return [(count,)]

    def reference(self, node: Node, *values: Any) -> Array:
        # The stock kernel adds the step again and again, and floats round accordingly.
        steps = np.full(node.output.shape, values[2].item(), node.output.dtype)
        steps[0] = values[0].item()
        return np.cumsum(steps, dtype=steps.dtype)

    def lower(self, node: Node, lowering: Lowering) -> None:
        (start, _, step), output = _bounds_and_step(node), node.output
        with lowering.kernel() as k:
            if output.dtype != "float32":
                for (at,), lanes in k.sweep(output.shape):
                    k.write(output, at, (lane_numbers(lanes) + at.value) * step + start)
                return
            first, stride = (maths.bits_as_float(literal(each, INT32)) for each in (start, step))
            with k.grid(1):
                value = k.variable(first)
                with k.loop(output.size) as at:
                    k.write(output, at, value)
                    k.assign(value, value + stride)


def _bounds_and_step(node: Node) -> list[int]:
    """A range's start, limit and step, with floats as their bits."""
    elements = (np.asarray(each.data).reshape(()).item() for each in node.present_inputs)
    return [bits_of(each) if isinstance(each, float) else each for each in elements]


@register("BROADCAST_ARGS")
class BroadcastArguments(Folded):
    """An op that gives the shape to which two others are broadcast."""

    signature = Signature(INDICES, (2, 2), static=(0, 1))

    def check(self, node: Node) -> None:
        self.check_types([*node.present_inputs, node.output])

    def shapes(self, node: Node) -> list[Shape]:
        require(node.input(0).rank == node.input(1).rank == 1, "its inputs must be shapes")
        return [(len(self.reference(node)),)]

    def reference(self, node: Node, *values: Any) -> Array:
        return np.array(broadcast_shapes(tuple(node.integers(0)), tuple(node.integers(1))), object)


@register("FILL")
class Fill(Strided):
    signature = Signature(MOVED, (2, 2), static=(0,))
    source_position = 1

    def views(self, node: Node, x: StridedView) -> list[StridedView]:
        return [x.reshaped(()).broadcast(node.integers(0))]
