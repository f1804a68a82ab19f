"""Convolutions in two and three dimensions, with any number of groups."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from delegate.codegen.index import Index, flatten
from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.kernels import dynamic_range
from delegate.kernels.conv.depthwise import convolve_privately, lower_depthwise
from delegate.kernels.conv.winograd import Winograd, best_transform
from delegate.kernels.copies import lower_padding
from delegate.kernels.gemm import Gemm, Source, lower_gemm, wants_padding
from delegate.kernels.gemm.problem import Prologue
from delegate.kernels.operands import Operands
from delegate.kernels.window import WindowAxis, locate, shifted_images
from delegate.lowering.context import Lowering
from delegate.ops.base import (
    FLOAT,
    REAL,
    REGISTRY,
    SIXTEEN_BIT,
    Signature,
    check_window,
    register,
    window_axes,
)
from delegate.ops.linear.base import Weighted

MOST_PADDING = 9  # times the image, that a padded copy may be: a dilation can make it any size


@register("CONV_2D")
class Convolution(Weighted):
    """Weights are [output channel, height, width, input channel of the group]."""

    signature = Signature((*REAL, *SIXTEEN_BIT), (2, 3))
    int4_sources = ("float32", "int8", "int16")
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

    def axes(self, node: Node) -> list[WindowAxis]:
        return window_axes(node, node.input(0).shape[1:-1], self.layout(node.input(1).shape)[1])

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
        return [(source.shape[0], *(axis.outputs for axis in self.axes(node)), channels)]

    def accumulate(self, node: Node, source: Array, weights: Array) -> Array:
        channels, _, depth = self.layout(weights.shape)
        groups, by_tap = source.shape[-1] // depth, self.by_tap(weights)
        total = np.zeros((groups, node.output.size // channels, channels // groups), source.dtype)
        for taps, seen in shifted_images(source, self.axes(node)):
            matrices = by_tap[taps].reshape(depth, groups, -1).swapaxes(0, 1)
            rows = seen.reshape(-1, groups, depth).swapaxes(0, 1)
            total += np.ascontiguousarray(rows) @ np.ascontiguousarray(matrices)
        return total.swapaxes(0, 1)

    def lower(self, node: Node, lowering: Lowering) -> None:
        operands, axes = self.operands(node), self.axes(node)
        epilogue_bindings = sum(REGISTRY[each.op].scratch_bindings for each in node.epilogue)
        if transform := best_transform(lowering, operands, axes, epilogue_bindings):
            Winograd(lowering, operands, axes, transform).lower()
            return
        channels, window, depth = self.layout(operands.weights.shape)
        tap_stride, depth_stride, column_stride = self.weight_strides(operands.weights.shape)
        pixel_size = operands.source.shape[-1]
        groups = pixel_size // depth
        columns = channels // groups
        padded = math.prod(axis.size + sum(axis.margins) for axis in axes)
        pixels = math.prod(axis.size for axis in axes)
        wanted = wants_padding(lowering, operands, math.prod(window), columns)
        by_image = groups == 1 and math.prod(window) > 1 and padded <= MOST_PADDING * pixels
        products = math.prod(window) * depth
        if by_image and dynamic_range.should_quantize(lowering, operands, products, columns):
            operands, axes = dynamic_range.by_image(lowering, operands, axes), _with_margins(axes)
        elif wanted and pixels < padded <= MOST_PADDING * pixels:
            operands, axes = _padded_first(lowering, operands, axes), _with_margins(axes)
        if groups == 1 and axes[-1].dilation == 1 and not any(axes[-1].margins):
            # Each row of the window is then one unbroken run of inputs, and of weights.
            depth, tap_stride = depth * window[-1], tap_stride * window[-1]
            window = (*window[:-1], 1)
        flat = all(axis.is_identity for axis in axes) and not node.prologue
        rows = (node.output.size // channels,) if flat else node.output.shape[:-1]

        def source_at(group: Index, row: list[Index], taps: list[Index]) -> Source:
            if flat:
                return Source(row[0] * pixel_size + group * depth)
            line, line_exists = locate(axes[:-1], row[0], row[1:-1], taps[:-1])
            pixel, exists_on_line = locate(axes[-1:], line, row[-1:], taps[-1:])
            return Source(pixel * pixel_size + group * depth, line_exists, exists_on_line)

        gemm = Gemm(
            operands,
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
            is_plain_matrix=flat and groups == 1,
            prologue=DepthwiseConvolution().as_prologue(node.prologue, lowering)
            if node.prologue
            else None,
        )
        lower_gemm(lowering, gemm)


def _with_margins(axes: list[WindowAxis]) -> list[WindowAxis]:
    return [replace(axis, size=axis.size + sum(axis.margins), before=0) for axis in axes]


def _padded_first(lowering: Lowering, operands: Operands, axes: list[WindowAxis]) -> Operands:
    source, margins = operands.source, [(0, 0), *(axis.margins for axis in axes), (0, 0)]
    shape = tuple(size + sum(pair) for size, pair in zip(source.shape, margins, strict=True))
    padded = Tensor(source.dtype, shape, quantization=source.quantization)
    lowering.derive_valid_length(padded, source, math.prod(source.shape[1:]))
    lower_padding(lowering, source, padded, margins)
    return replace(operands, source=padded)


@register("CONV_3D")
class Convolution3d(Convolution):
    """Weights are [depth, height, width, input channel, output channel]."""

    signature = Signature(FLOAT, (2, 3))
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


class _OfOneChannel(Convolution):
    """With one input channel it is an ordinary convolution, as a spectrogram's first often is."""

    def layout(self, weights: Shape) -> tuple[int, Shape, int]:
        return weights[3], weights[1:3], 1

    def weight_strides(self, weights: Shape) -> tuple[int, int, int]:
        return weights[3], weights[3], 1


@register("DEPTHWISE_CONV_2D")
class DepthwiseConvolution(Weighted):
    """Weights are [1, height, width, output channel]."""

    signature = Signature((*REAL, *SIXTEEN_BIT), (2, 3))
    int4_sources = ("int8",)  # with int16, it reads the weights as if they were int8

    def channel_axis(self, node: Node) -> int:
        return 3

    def axes(self, node: Node) -> list[WindowAxis]:
        return window_axes(node, node.input(0).shape[1:3], node.input(1).shape[1:3])

    def check(self, node: Node) -> None:
        super().check(node)
        check_window(node)

    def shapes(self, node: Node) -> list[Shape]:
        source, weights = node.input(0), node.input(1)
        require(source.rank == weights.rank == 4, "its input and weights must have rank 4")
        require(
            weights.shape[0] == 1 and source.shape[3] and weights.shape[3] % source.shape[3] == 0,
            "its weights must be [1, height, width, a multiple of the input channels]",
        )
        self.check_bias(node, weights.shape[3])
        return [(source.shape[0], *(axis.outputs for axis in self.axes(node)), weights.shape[3])]

    def accumulate(self, node: Node, source: Array, weights: Array) -> Array:
        source = np.repeat(source, weights.shape[3] // source.shape[3], axis=3)
        total = np.zeros(node.output.shape, source.dtype)
        for (y, x), seen in shifted_images(source, self.axes(node)):
            total += seen * weights[0, y, x]
        return total

    def lower(self, node: Node, lowering: Lowering) -> None:
        if node.input(0).shape[3] == 1:
            _OfOneChannel().lower(node, lowering)
        else:
            lower_depthwise(lowering, self.operands(node), self.axes(node))

    def as_prologue(self, node: Node, lowering: Lowering) -> Prologue:
        """Computes the node inside the kernel of the pointwise convolution that follows it."""
        return partial(convolve_privately, lowering, node, self.operands(node), self.axes(node))
