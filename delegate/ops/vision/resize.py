"""Image resizing. Source pixels are tabulated on the host, so every backend picks the same ones."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from delegate.codegen.index import Index, flatten
from delegate.codegen.kernel import Space, Storage
from delegate.codegen.maths import Number, multiply_add, to_float
from delegate.codegen.values import Value
from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.graph.params import ResizeParams
from delegate.kernels.reduce.rows import along_row
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.lowering.narrowing import Narrowing
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import (
    REAL,
    SIXTEEN_BIT,
    Fusion,
    Op,
    Reads,
    Signature,
    register,
)

POSITION_UNIT = 1 << 10  # parts of a pixel, in the stock int16 kernel


class Resize(Op):
    fusion = Fusion.BY_PIXEL

    def shapes(self, node: Node) -> list[Shape]:
        shape, size = node.input(0).shape, node.integers(1)
        require(len(shape) == 4 and min(shape[1:3]) > 0, "its input must be a batch of images")
        require(len(size) == 2 and min(size) > 0, f"it cannot resize to {size}")
        return [(shape[0], *size, shape[3])]

    def centres(self, node: Node, axis: int) -> Array:
        """Where each output pixel falls in the input, in float32 as in the stock kernels."""
        size, outputs = node.input(0).shape[axis], node.output.shape[axis]
        corner = int(node.params_as(ResizeParams).align_corners and outputs > 1)
        scale = np.float32(size - corner) / np.float32(outputs - corner)
        half = np.float32(0.5 if node.params_as(ResizeParams).half_pixel_centers else 0)
        return (np.arange(outputs, dtype=np.float32) + half) * scale


def _look_up(k: TensorKernel, table: Tensor, position: Index, extent: int) -> Index:
    return Index.bounded(k.load(table, position), 0, extent - 1)


def _blend(first: Number, second: Number, share: Number) -> Number:
    return multiply_add(second, share, first * (1.0 - share))


def _interpolate(
    k: TensorKernel,
    tables: Sequence[Tensor],
    at: Index,
    extent: int,
    load: Callable[[Index], Value],
) -> Value:
    *sides, shares = tables
    first, second = (load(_look_up(k, side, at, extent)) for side in sides)
    blended: Value = _blend(first, second, k.load(shares, at))
    return blended


@register("RESIZE_BILINEAR")
class ResizeBilinear(Resize):
    signature = Signature((*REAL, "int16"), (2, 2), static=(1,), same_quantization=True)

    def variant_for(self, node: Node) -> Op:
        source = node.optional(0)
        return FixedPointBilinear() if source and source.dtype == "int16" else self

    def check(self, node: Node) -> None:
        super().check(node)
        params = node.params_as(ResizeParams)
        both = params.align_corners and params.half_pixel_centers
        require(not both, "align_corners and half_pixel_centers exclude each other")

    def neighbours(self, node: Node, axis: int) -> tuple[Array, Array, Array]:
        """The input pixels on either side of each output pixel, and the second one's share."""
        last = node.input(0).shape[axis] - 1
        half = np.float32(node.params_as(ResizeParams).half_pixel_centers / 2)
        centres = self.centres(node, axis) - half
        centres = np.clip(centres, 0, last)
        before = np.floor(centres)
        return before.astype(np.int32), np.ceil(centres).astype(np.int32), centres - before

    def reference(self, node: Node, *values: Any) -> Array:
        image: Array = values[0]
        for axis in (2, 1):
            before, after, share = self.neighbours(node, axis)
            share = share.reshape(-1, *[1] * (3 - axis))
            image = _blend(image.take(before, axis), image.take(after, axis), share)
        return image

    def lower(self, node: Node, lowering: Lowering) -> None:
        source, output = node.input(0), node.output
        if source.shape == output.shape and lowering.alias(output, source):
            return
        down, across = (tuple(map(Tensor.constant, self.neighbours(node, axis))) for axis in (1, 2))
        (_, height, width, channels), (batch, rows, columns, _) = source.shape, output.shape
        length = width * channels
        with lowering.kernel() as k:

            def between_rows(image: Index, y: Index, at: Index, lanes: int) -> Value:
                """Blending stored elements comes to the same, since the scales are alike."""

                def load(row: Index) -> Any:
                    return to_float(k.load(source, (image * height + row) * length + at, lanes))

                return _interpolate(k, down, y, height, load)

            def write(place: list[Index], lanes: int, row: Callable[[Index, int], Value]) -> None:
                x, channel = place[2:]
                value = _interpolate(
                    k, across, x, width, lambda i: row(i * channels + channel, lanes)
                )
                if numerics.quantization_of(output):
                    zero = numerics.zero_of(output)
                    value = numerics.quantize(output, value - zero if zero else value, 1.0)
                k.write(output, flatten(place, output.shape), value)

            if columns < width or length * Storage.FLOAT32.itemsize > k.limits.private_bytes:
                for place, lanes in k.sweep(output.shape):
                    write(place, lanes, partial(between_rows, place[0], place[1]))
                return
            # An output row's pixels share their neighbours, so each of those is blended once.
            blended = k.array(Space.PRIVATE, Storage.FLOAT32, length)
            with k.grid(batch, rows) as (image, y):
                for at, lanes, _, _ in along_row(k, length):
                    k.store(blended, at, between_rows(image, y, at, lanes))
                with k.loop(columns) as x, k.loop(k.blocks(channels)) as block:
                    for channel, lanes in k.vectors(block, channels):
                        write([image, y, x, channel], lanes, blended.load)


@register("RESIZE_NEAREST_NEIGHBOR")
class ResizeNearest(Resize):
    signature = Signature((*REAL, *SIXTEEN_BIT), (2, 2), static=(1,), same_quantization=True)
    reads = Reads.STORED

    def nearest(self, node: Node, axis: int) -> Array:
        centres = self.centres(node, axis).astype(np.float64)
        pixels = np.floor(centres + (0.5 if node.params_as(ResizeParams).align_corners else 0))
        return np.clip(pixels, 0, node.input(0).shape[axis] - 1).astype(np.int32)

    def reference(self, node: Node, *values: Any) -> Array:
        image: Array = values[0]
        return image.take(self.nearest(node, 1), 1).take(self.nearest(node, 2), 2)

    def lower(self, node: Node, lowering: Lowering) -> None:
        source, output = node.input(0), node.output
        rows, columns = (Tensor.constant(self.nearest(node, axis)) for axis in (1, 2))
        with lowering.kernel() as k:
            vector = Narrowing.of(k.target, source).lanes
            for (image, y, x, channel), lanes in k.sweep(output.shape, lanes=vector):
                row = _look_up(k, rows, y, source.shape[1])
                column = _look_up(k, columns, x, source.shape[2])
                value = k.load(source, flatten([image, row, column, channel], source.shape), lanes)
                k.write(output, flatten([image, y, x, channel], output.shape), value)


class FixedPointBilinear(ResizeBilinear):
    """The int16 bilinear resize, whose ratio of sizes is rounded, so that its pixels drift."""

    signature = Signature(("int16",), (2, 2), static=(1,), same_quantization=True)

    def neighbours(self, node: Node, axis: int) -> tuple[Array, Array, Array]:
        size, outputs = node.input(0).shape[axis], node.output.shape[axis]
        params = node.params_as(ResizeParams)
        corner = int(params.align_corners and outputs > 1)
        ratio = math.floor((size - corner) * POSITION_UNIT / (outputs - corner) + 0.5)
        shift = ratio // 2 - POSITION_UNIT // 2 if params.half_pixel_centers else 0
        centres = np.clip((np.arange(outputs) * ratio + shift) / POSITION_UNIT, 0, size - 1)
        before, after = np.floor(centres).astype(np.int32), np.ceil(centres).astype(np.int32)
        return before, after, (centres - before).astype(np.float32)
