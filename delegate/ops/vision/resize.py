"""Image resizing. One formula says where each pixel comes from, for tables and kernels alike."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.maths import Number
from delegate.codegen.scalars import INT32
from delegate.codegen.values import literal
from delegate.errors import require
from delegate.executable.formulas import Operator, float_of
from delegate.graph import Array, Node, Shape, Tensor
from delegate.graph.params import ResizeParams
from delegate.kernels.resize import Sampling, blend, lower_bilinear, lower_nearest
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
from delegate.symbolic import greater, is_fixed, lesser
from delegate.symbolic.integers import applied

POSITION_UNIT = 1 << 10  # parts of a pixel, in the stock int16 kernel


class Resize(Op):
    fusion = Fusion.BY_PIXEL

    def shapes(self, node: Node) -> list[Shape]:
        shape, size = node.input(0).shape, node.integers(1)
        require(len(shape) == 4 and all(shape[1:3]), "its input must be a batch of images")
        require(len(size) == 2 and all(each > 0 for each in size), f"it cannot resize to {size}")
        return [(shape[0], *size, shape[3])]

    def sizes(self, node: Node, axis: int) -> tuple[int, int]:
        """The lengths in the input and in the output, whose ratio is the scale along an axis."""
        size, outputs = node.input(0).shape[axis], node.output.shape[axis]
        corner = lesser(outputs - 1, 1) if node.params_as(ResizeParams).align_corners else 0
        return size - corner, greater(outputs - corner, 1)

    def centres(self, node: Node, axis: int, pixels: Number) -> Number:
        """Where output pixels fall in the input, in float32 as in the stock kernels."""
        floats = (applied(Operator.TO_FLOAT, each) for each in self.sizes(node, axis))
        bits = applied(Operator.FLOAT_DIVIDE, *floats)  # a GPU would not divide exactly
        scale = float_of(bits) if is_fixed(bits) else maths.bits_as_float(literal(bits, INT32))
        half = 0.5 if node.params_as(ResizeParams).half_pixel_centers else 0.0
        return (maths.to_float(pixels) + half) * scale

    def sources(self, node: Node, axis: int, pixels: Number) -> Sequence[Number]:
        """The input pixels that some output pixels are made of, and how."""
        raise NotImplementedError

    def tables(self, node: Node, axis: int) -> Sequence[Array]:
        return self.sources(node, axis, np.arange(node.output.shape[axis]))

    def sampling(self, node: Node, axis: int) -> Sampling:
        """Gives a kernel the sources of a pixel: from tables, unless the axis is free."""
        if not is_fixed(node.input(0).shape[axis], node.output.shape[axis]):
            return lambda k, pixel: self.sources(node, axis, pixel.value)
        tables = list(map(Tensor.constant, self.tables(node, axis)))
        return lambda k, pixel: [k.load(table, pixel) for table in tables]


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

    def position(self, node: Node, axis: int, pixels: Number) -> Number:
        half = 0.5 if node.params_as(ResizeParams).half_pixel_centers else 0.0
        return self.centres(node, axis, pixels) - half

    def sources(self, node: Node, axis: int, pixels: Number) -> Sequence[Number]:
        """The input pixels on either side of each output pixel, and the second one's share."""
        position = maths.clamp(self.position(node, axis, pixels), 0, node.input(0).shape[axis] - 1)
        position = maths.to_float(position)
        before = maths.floor(position)
        return maths.to_int(before), maths.to_int(maths.ceil(position)), position - before

    def reference(self, node: Node, *values: Any) -> Array:
        image: Array = values[0]
        for axis in (2, 1):
            before, after, share = self.tables(node, axis)
            share = share.reshape(-1, *[1] * (3 - axis))
            image = blend(image.take(before, axis), image.take(after, axis), share)
        return image

    def lower(self, node: Node, lowering: Lowering) -> None:
        source, output = node.input(0), node.output
        if source.shape == output.shape and lowering.alias(output, source):
            return
        lower_bilinear(lowering, source, output, self.sampling(node, 1), self.sampling(node, 2))


@register("RESIZE_NEAREST_NEIGHBOR")
class ResizeNearest(Resize):
    signature = Signature((*REAL, *SIXTEEN_BIT), (2, 2), static=(1,), same_quantization=True)
    reads = Reads.STORED

    def sources(self, node: Node, axis: int, pixels: Number) -> Sequence[Number]:
        centres = self.centres(node, axis, pixels)
        nearest = maths.to_int(before := maths.floor(centres))
        if node.params_as(ResizeParams).align_corners:
            nearest = nearest + maths.to_int(centres >= before + 0.5)
        return [maths.minimum(nearest, node.input(0).shape[axis] - 1)]

    def reference(self, node: Node, *values: Any) -> Array:
        (rows,), (columns,) = self.tables(node, 1), self.tables(node, 2)
        image: Array = values[0]
        return image.take(rows, 1).take(columns, 2)

    def lower(self, node: Node, lowering: Lowering) -> None:
        rows, columns = self.sampling(node, 1), self.sampling(node, 2)
        lower_nearest(lowering, node.input(0), node.output, rows, columns)


class FixedPointBilinear(ResizeBilinear):
    """The int16 bilinear resize, whose ratio of sizes is rounded, so that its pixels drift."""

    signature = Signature(("int16",), (2, 2), static=(1,), same_quantization=True)

    def position(self, node: Node, axis: int, pixels: Number) -> Number:
        size, outputs = self.sizes(node, axis)
        ratio, params = (
            (2 * size * POSITION_UNIT + outputs) // (2 * outputs),
            node.params_as(ResizeParams),
        )
        shift = ratio // 2 - POSITION_UNIT // 2 if params.half_pixel_centers else 0
        return maths.to_float(pixels * ratio + shift) * (1 / POSITION_UNIT)
