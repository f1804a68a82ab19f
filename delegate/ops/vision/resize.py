"""Image resizing. Source pixels are tabulated on the host, so every backend picks the same ones."""

import math
from typing import Any

import numpy as np

from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.graph.params import ResizeParams
from delegate.kernels.resize import blend, lower_bilinear, lower_nearest
from delegate.lowering.context import Lowering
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
            image = blend(image.take(before, axis), image.take(after, axis), share)
        return image

    def lower(self, node: Node, lowering: Lowering) -> None:
        source, output = node.input(0), node.output
        if source.shape == output.shape and lowering.alias(output, source):
            return
        down, across = (tuple(map(Tensor.constant, self.neighbours(node, axis))) for axis in (1, 2))
        lower_bilinear(lowering, source, output, down, across)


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
        lower_nearest(lowering, source, output, rows, columns)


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
