"""Image resizing. Source pixels are tabulated on the host, so every backend picks the same ones."""

from typing import Any

import numpy as np

from delegate.codegen.index import Index, flatten
from delegate.codegen.maths import Number
from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.graph.params import ResizeParams
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import Op, register
from delegate.ops.traits import REAL, Fusion, Reads, Signature


class Resize(Op):
    signature = Signature(REAL, (2, 2), static=(1,), same_quantization=True)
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
    return first * (1.0 - share) + second * share


@register("RESIZE_BILINEAR")
class ResizeBilinear(Resize):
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
        (*row_tables, row_shares), (*column_tables, column_shares) = (
            map(Tensor.constant, self.neighbours(node, axis)) for axis in (1, 2)
        )
        with lowering.kernel() as k:
            for (image, y, x, channel), lanes in k.sweep(output.shape):
                rows = [_look_up(k, table, y, source.shape[1]) for table in row_tables]
                columns = [_look_up(k, table, x, source.shape[2]) for table in column_tables]
                corners = [
                    k.load_real(source, flatten([image, row, column, channel], source.shape), lanes)
                    for row in rows
                    for column in columns
                ]
                share = k.load(column_shares, x)
                top, bottom = (_blend(corners[i], corners[i + 1], share) for i in (0, 2))
                at = flatten([image, y, x, channel], output.shape)
                k.write(output, at, _blend(top, bottom, k.load(row_shares, y)))


@register("RESIZE_NEAREST_NEIGHBOR")
class ResizeNearest(Resize):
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
            for (image, y, x, channel), lanes in k.sweep(output.shape):
                row = _look_up(k, rows, y, source.shape[1])
                column = _look_up(k, columns, x, source.shape[2])
                value = k.load(source, flatten([image, row, column, channel], source.shape), lanes)
                k.write(output, flatten([image, y, x, channel], output.shape), value)
