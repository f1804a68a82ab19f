"""Maximum, average and L2 pooling."""

import math
from functools import reduce
from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index, flatten
from delegate.codegen.maths import Number
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.values import Value
from delegate.errors import require
from delegate.graph import Array, Node, Shape
from delegate.graph.params import PoolParams
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops import reduce_kernels
from delegate.ops.base import Op, register
from delegate.ops.traits import FLOAT, REAL, Signature
from delegate.ops.window import WindowAxis, check_window, locate, shifted_images, window_axes


def pool_axes(node: Node, image: Shape) -> list[WindowAxis]:
    require(len(image) == 4, "its input must have rank 4")
    return window_axes(node, image[1:3], node.params_as(PoolParams).filter)


def _trimmed_axes(node: Node) -> list[WindowAxis]:
    return [axis.trimmed() for axis in pool_axes(node, node.input(0).shape)]


def _covered(axis: WindowAxis, output: Number) -> Number:
    """How many of an output's taps lie inside the image. Padding counts for nothing."""
    first = axis.source(output, 0)
    return maths.minimum(first + axis.taps, axis.size) - maths.maximum(first, 0)


class Pool(Op):
    signature = Signature(REAL, same_quantization=True)
    reducer = reduce_kernels.SUM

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
        if self.reducer is reduce_kernels.SUM:
            x = x.astype(np.float64)  # a large window would lose digits
        seen = (image for _, image in shifted_images(x, axes, self.reducer.float_identity))
        count = np.outer(*(_covered(axis, np.arange(axis.outputs)) for axis in axes))
        total = reduce(self.reducer.combine, seen, self.reducer.float_identity)
        return np.asarray(self.result(total, count[..., None]))

    def lower(self, node: Node, lowering: Lowering) -> None:
        source, output = node.input(0), node.output
        axes = _trimmed_axes(node)
        if all(axis.outputs == 1 and _covered(axis, 0) == axis.size for axis in axes):
            self._lower_whole_image(node, lowering)
            return
        with lowering.kernel() as k:
            for (image, y, x, channel), lanes in k.sweep(output.shape):
                total = k.variable(self.reducer.identity(FLOAT32, lanes))
                with k.loop(axes[0].taps) as tap_y, k.loop(axes[1].taps) as tap_x:
                    pixel, inside = locate(axes, image, (y, x), (tap_y, tap_x))
                    with k.when(inside):
                        value = k.load_real(source, pixel * source.shape[3] + channel, lanes)
                        k.assign(total, self.reducer.combine(total, self.term(value)))
                count = maths.to_float(_covered(axes[0], y.value) * _covered(axes[1], x.value))
                at = flatten([image, y, x, channel], output.shape)
                k.write(output, at, self.result(total, count))

    def _lower_whole_image(self, node: Node, lowering: Lowering) -> None:
        source = node.input(0)
        shape = source.shape[0], math.prod(source.shape[1:3]), source.shape[3]

        def read(k: TensorKernel, at: Index, lanes: int) -> Any:
            return self.term(k.load_real(source, at, lanes))

        def write(k: TensorKernel, at: Index, total: Value) -> None:
            k.write(node.output, at, self.result(total, shape[1]))

        reduce_kernels.reduce_axis(lowering, self.reducer, FLOAT32, shape, read, write)


@register("MAX_POOL_2D")
class MaxPool(Pool):
    reducer = reduce_kernels.MAXIMUM


@register("AVERAGE_POOL_2D")
class AveragePool(Pool):
    def result(self, total: Number, count: Number) -> Number:
        return total * (1.0 / count)


@register("L2_POOL_2D")
class L2Pool(Pool):
    signature = Signature(FLOAT, same_quantization=True)

    def term(self, x: Number) -> Number:
        return x * x

    def result(self, total: Number, count: Number) -> Number:
        return maths.sqrt(total / count)
