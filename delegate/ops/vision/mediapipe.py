"""MediaPipe's custom ops for pooling with indices, unpooling and warping."""

from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index, flatten
from delegate.codegen.maths import Number, where
from delegate.codegen.scalars import FLOAT32, INT32
from delegate.codegen.values import literal
from delegate.errors import require
from delegate.graph import Array, Node, Shape
from delegate.graph.params import PoolParams
from delegate.kernels.window import locate, shifted_images
from delegate.lowering.context import Lowering
from delegate.ops.base import (
    FLOAT,
    Op,
    Signature,
    check_no_activation,
    check_window,
    register,
)
from delegate.ops.vision.pooling import MaxPool, pool_axes
from delegate.symbolic import same_shape

INDEX_MARGIN = 0.1  # MediaPipe stores a tap's number as a float, safely above the integer


@register("MaxPoolingWithArgmax2D")
class MaxPoolWithIndices(MaxPool):
    signature = Signature(FLOAT, outputs=2, same_quantization=True)
    scratch_bindings = 1

    def check(self, node: Node) -> None:
        super().check(node)
        check_no_activation(node)

    def shapes(self, node: Node) -> list[Shape]:
        return super().shapes(node) * 2

    def reference(self, node: Node, *values: Any) -> Any:
        axes = pool_axes(node, node.input(0).shape)
        seen = np.stack([image for _, image in shifted_images(values[0], axes, -np.inf)])
        return [seen.max(axis=0), seen.argmax(axis=0) + INDEX_MARGIN]

    def lower(self, node: Node, lowering: Lowering) -> None:
        source, shape = node.input(0), node.output.shape
        down, across = axes = pool_axes(node, source.shape)
        with lowering.kernel() as k:
            for (image, y, x, channel), lanes in k.sweep(shape):
                best = k.variable(literal(-np.inf, FLOAT32, lanes))
                tap = k.variable(literal(0, INT32, lanes))
                with k.loop(down.taps) as tap_y, k.loop(across.taps) as tap_x:
                    pixel, inside = locate(axes, image, (y, x), (tap_y, tap_x))
                    with k.when(inside):
                        value = k.load(source, pixel * shape[3] + channel, lanes)
                        k.assign(tap, where(value > best, (tap_y * across.taps + tap_x).value, tap))
                        k.assign(best, maths.maximum(best, value))
                at = flatten([image, y, x, channel], shape)
                k.write(node.output, at, best)
                k.write(node.outputs[1], at, maths.to_float(tap) + INDEX_MARGIN)


@register("MaxUnpooling2D")
class MaxUnpool(Op):
    signature = Signature(FLOAT, (2, 2))

    def window(self, node: Node) -> tuple[int, ...]:
        return node.params_as(PoolParams).filter

    def check(self, node: Node) -> None:
        super().check(node)
        check_window(node)
        strides = node.params_as(PoolParams).stride
        require(strides == self.window(node), "its strides must equal its window")
        check_no_activation(node)

    def shapes(self, node: Node) -> list[Shape]:
        (batch, height, width, channels), (down, across) = node.input(0).shape, self.window(node)
        alike = same_shape(node.input(1).shape, node.input(0).shape)
        require(alike, "it needs an index for each value")
        return [(batch, height * down, width * across, channels)]

    def reference(self, node: Node, *values: Any) -> Array:
        x, taps = (value[:, :, np.newaxis, :, np.newaxis] for value in values)
        down, across = self.window(node)
        own = np.arange(down * across).reshape(down, 1, across, 1)
        return np.where(taps.astype(np.int32) == own, x, 0)

    def lower(self, node: Node, lowering: Lowering) -> None:
        (source, taps), (down, across) = node.present_inputs, self.window(node)
        batch, height, width, channels = source.shape
        shape = batch * height, down, width, across, channels
        with lowering.kernel() as k:
            for coordinates, lanes in k.sweep(shape):
                row, tap_y, x, tap_x, channel = coordinates
                at = (row * width + x) * channels + channel
                tap = maths.to_int(k.load(taps, at, lanes))
                chosen = maths.equal(tap, (tap_y * across + tap_x).value)
                value = where(chosen, k.load(source, at, lanes), 0)
                k.write(node.output, flatten(coordinates, shape), value)


def _neighbours(coordinate: Number, size: int) -> list[tuple[Number, Number, Number]]:
    """The two pixels around a coordinate: a safe index, whether it is inside, and its share."""
    near = (coordinate > -1) & (coordinate < size)  # false for NaN
    coordinate = where(near, coordinate, 0.0)
    before = maths.floor(coordinate)
    shares = before + 1 - coordinate, coordinate - before
    pixels = [maths.to_int(before) + step for step in (0, 1)]
    return [
        (maths.clamp(pixel, 0, size - 1), near & (pixel >= 0) & (pixel < size), share)
        for pixel, share in zip(pixels, shares, strict=True)
    ]


@register("Resampler")
class Resampler(Op):
    """Samples an image bilinearly at (x, y) points. Outside it, the image is zero."""

    signature = Signature(FLOAT, (2, 2))

    def shapes(self, node: Node) -> list[Shape]:
        image, points = node.input(0).shape, node.input(1).shape
        require(len(image) == len(points) == 4 and all(image[1:3]), "both must be images")
        fits = same_shape((points[0], points[3]), (image[0], 2))
        require(fits, "it needs (x, y) points for each image")
        return [(*points[:3], image[3])]

    def reference(self, node: Node, *values: Any) -> Array:
        image, points = values
        batch = np.arange(len(image)).reshape(-1, 1, 1)
        total = np.zeros(node.output.shape, np.float32)
        for y, y_inside, y_share in _neighbours(points[..., 1], image.shape[1]):
            for x, x_inside, x_share in _neighbours(points[..., 0], image.shape[2]):
                seen = np.where((y_inside & x_inside)[..., np.newaxis], image[batch, y, x], 0)
                total += seen * (y_share * x_share)[..., np.newaxis]
        return total

    def lower(self, node: Node, lowering: Lowering) -> None:
        (image, points), shape = node.present_inputs, node.output.shape
        _, height, width, channels = image.shape
        with lowering.kernel() as k:
            for (*pixel, channel), lanes in k.sweep(shape):
                point, total = flatten(pixel, shape[:3]), literal(0, FLOAT32, lanes)
                for y, y_inside, y_share in _neighbours(k.load(points, point * 2 + 1), height):
                    for x, x_inside, x_share in _neighbours(k.load(points, point * 2), width):
                        row, column = (
                            Index.bounded(y, 0, height - 1),
                            Index.bounded(x, 0, width - 1),
                        )
                        at = flatten([pixel[0], row, column, channel], image.shape)
                        seen = where(y_inside & x_inside, k.load(image, at, lanes), 0)
                        total += seen * (y_share * x_share)
                k.write(node.output, point * channels + channel, total)
