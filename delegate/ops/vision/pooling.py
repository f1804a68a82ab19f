"""Maximum, average and L2 pooling."""

import math
from functools import reduce
from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.maths import Number
from delegate.errors import require
from delegate.graph import Array, Node, Shape
from delegate.graph.params import PoolParams
from delegate.kernels.reduce.axis import (
    MAXIMUM,
    SUM,
)
from delegate.kernels.reduce.sliding import Pooling, taps_inside
from delegate.kernels.window import WindowAxis, shifted_images
from delegate.lowering.context import Lowering
from delegate.ops.base import (
    FLOAT,
    REAL,
    SIXTEEN_BIT,
    Op,
    Signature,
    check_window,
    register,
    window_axes,
)


def pool_axes(node: Node, image: Shape) -> list[WindowAxis]:
    require(len(image) == 4, "its input must have rank 4")
    return window_axes(node, image[1:3], node.params_as(PoolParams).filter)


def _trimmed_axes(node: Node) -> list[WindowAxis]:
    return [axis.trimmed() for axis in pool_axes(node, node.input(0).shape)]


class Pool2d(Op):
    reducer = SUM

    def term(self, x: Number) -> Number:
        return x

    def result(self, total: Number, count: Number) -> Number:
        return total

    def check(self, node: Node) -> None:
        super().check(node)
        check_window(node)

    def work(self, node: Node) -> int:
        return node.output.size * math.prod(node.params_as(PoolParams).filter)

    def shapes(self, node: Node) -> list[Shape]:
        shape = node.input(0).shape
        down, across = pool_axes(node, shape)
        return [(shape[0], down.outputs, across.outputs, shape[3])]

    def reference(self, node: Node, *values: Any) -> Array:
        x, axes = self.term(values[0]), _trimmed_axes(node)
        if self.reducer is SUM:
            x = x.astype(np.float64)  # a large window would lose digits
        seen = (image for _, image in shifted_images(x, axes, self.reducer.float_identity))
        count = np.outer(*(taps_inside(axis, np.arange(axis.outputs)) for axis in axes))
        total = reduce(self.reducer.combine, seen, self.reducer.float_identity)
        return np.asarray(self.result(total, count[..., None]))

    def lower(self, node: Node, lowering: Lowering) -> None:
        Pooling(node, self.reducer, self.term, self.result).lower(lowering, _trimmed_axes(node))


@register("MAX_POOL_2D")
class MaxPool(Pool2d):
    signature = Signature((*REAL, "int16"), same_quantization=True)
    reducer = MAXIMUM


@register("AVERAGE_POOL_2D")
class AveragePool(Pool2d):
    signature = Signature((*REAL, *SIXTEEN_BIT), same_quantization=True)

    def result(self, total: Number, count: Number) -> Number:
        return total * (1.0 / count)


@register("L2_POOL_2D")
class L2Pool(Pool2d):
    signature = Signature(FLOAT, same_quantization=True)

    def term(self, x: Number) -> Number:
        return x * x

    def result(self, total: Number, count: Number) -> Number:
        return maths.sqrt(total / count)
