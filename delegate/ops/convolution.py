"""Convolutions in two and three dimensions, with any number of groups."""

import math

import numpy as np

from delegate.codegen.index import Index, flatten
from delegate.errors import require
from delegate.graph import Array, Node, Shape
from delegate.lowering.context import Lowering
from delegate.ops.base import FLOAT, register
from delegate.ops.product import Located, Product, lower_product
from delegate.ops.weighted import Weighted
from delegate.ops.window import Slide, check_window, locate, shifted_images, slides_of


@register("CONV_2D")
class Convolution(Weighted):
    """Weights are [output channel, height, width, input channel of the group]."""

    rank = 4

    def layout(self, weights: Shape) -> tuple[int, Shape, int]:
        """The output channels, the window, and the input channels of one group."""
        return weights[0], weights[1:-1], weights[-1]

    def weight_strides(self, weights: Shape) -> tuple[int, int, int]:
        """Along flat taps, input channels and output channels."""
        return weights[-1], 1, math.prod(weights[1:])

    def by_tap(self, weights: Array) -> Array:
        """The weights as [*window, input channel, output channel]."""
        return np.moveaxis(weights, 0, -1)

    def slides(self, node: Node) -> list[Slide]:
        return slides_of(node, node.input(0).shape[1:-1], self.layout(node.input(1).shape)[1])

    def check(self, node: Node) -> None:
        super().check(node)
        check_window(node)

    def shapes(self, node: Node) -> list[Shape]:
        source, weights = node.input(0), node.input(1)
        require(source.rank == weights.rank == self.rank, f"both must have rank {self.rank}")
        channels, _, depth = self.layout(weights.shape)
        groups = source.shape[-1] // max(depth, 1)
        require(
            groups and groups * depth == source.shape[-1] and channels % groups == 0,
            "its channels do not divide into groups",
        )
        self.check_bias(node, channels)
        return [(source.shape[0], *(slide.outputs for slide in self.slides(node)), channels)]

    def accumulate(self, node: Node, source: Array, weights: Array) -> Array:
        channels, _, depth = self.layout(weights.shape)
        groups, by_tap = source.shape[-1] // depth, self.by_tap(weights)
        total = np.zeros((groups, node.output.size // channels, channels // groups), source.dtype)
        for taps, seen in shifted_images(source, self.slides(node)):
            matrices = by_tap[taps].reshape(depth, groups, -1).swapaxes(0, 1)
            rows = seen.reshape(-1, groups, depth).swapaxes(0, 1)
            total += np.ascontiguousarray(rows) @ np.ascontiguousarray(matrices)
        return total.swapaxes(0, 1)

    def lower(self, node: Node, lowering: Lowering) -> None:
        source, weights, slides = node.input(0), node.input(1), self.slides(node)
        channels, window, depth = self.layout(weights.shape)
        tap_stride, depth_stride, column_stride = self.weight_strides(weights.shape)
        groups = source.shape[-1] // depth
        columns = channels // groups
        pointwise = all(
            (slide.taps, slide.stride, slide.outputs) == (1, 1, slide.size) for slide in slides
        )
        rows = (node.output.size // channels,) if pointwise else node.output.shape[:-1]

        def source_at(group: Index, row: list[Index], taps: list[Index]) -> Located:
            pixel, inside = (row[0], True) if pointwise else locate(slides, row[0], row[1:], taps)
            return pixel * source.shape[-1] + group * depth, inside

        product = Product(
            self.operands(node),
            groups=groups,
            rows=rows,
            taps=window,
            depth=depth,
            columns=columns,
            source_at=source_at,
            output_at=lambda group, row: (flatten(row, rows) * channels + group * columns, True),
            weight_sets=groups,
            weights_at=lambda group, tap: (
                group * (columns * column_stride) + tap * tap_stride,
                True,
            ),
            weight_strides=(depth_stride, column_stride),
        )
        lower_product(lowering, product)


@register("CONV_3D")
class Convolution3d(Convolution):
    """Weights are [depth, height, width, input channel, output channel]."""

    types = FLOAT
    rank = 5

    def check(self, node: Node) -> None:
        super().check(node)
        self.check_types(node.present_inputs)

    def layout(self, weights: Shape) -> tuple[int, Shape, int]:
        return weights[4], weights[:3], weights[3]

    def weight_strides(self, weights: Shape) -> tuple[int, int, int]:
        return weights[3] * weights[4], weights[4], 1

    def by_tap(self, weights: Array) -> Array:
        return weights
