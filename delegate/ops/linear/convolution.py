"""Convolutions in two and three dimensions with any number of groups, and the depthwise one."""

import math
from functools import partial

import numpy as np

from delegate.errors import require
from delegate.graph import Array, Node, Shape
from delegate.kernels.conv.depthwise import convolve_privately, lower_depthwise
from delegate.kernels.conv.implicit_gemm import lower_implicit_gemm
from delegate.kernels.conv.winograd import best_transform, lower_winograd
from delegate.kernels.gemm.problem import Prologue
from delegate.kernels.window import WindowAxis, shifted_images
from delegate.lowering.context import Lowering
from delegate.ops.base import (
    FLOAT,
    REAL,
    REGISTRY,
    SIXTEEN_BIT,
    Signature,
    check_window,
    fixed,
    register,
    window_axes,
)
from delegate.ops.linear.base import Weighted


@register("CONV_2D")
class Convolution(Weighted):
    """A 2D convolution.

    Its weights are [output channel, height, width, input channel of the group].
    """

    signature = Signature((*REAL, *SIXTEEN_BIT), (2, 3))
    int4_sources = ("float32", "int8", "int16")
    rank = 4

    def layout(self, weights: Shape) -> tuple[int, Shape, int]:
        """The output channels, the window, and the input channels of one group."""
        return weights[0], weights[1:-1], weights[-1]

    def weight_strides(self, weights: Shape) -> tuple[int, int, int]:
        """The weights' strides along flat taps, input channels and output channels."""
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
        (channels, _, depth), given = self.layout(fixed(weights.shape)), int(source.shape[-1])
        groups = given // max(depth, 1)
        require(
            groups and groups * depth == given and channels % groups == 0,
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
            lower_winograd(lowering, operands, axes, transform)
            return
        shape, prologue = operands.weights.shape, None
        if node.prologue:
            prologue = DepthwiseConvolution().as_prologue(node.prologue, lowering)
        lower_implicit_gemm(
            lowering, operands, axes, self.layout(shape), self.weight_strides(shape), prologue
        )


@register("CONV_3D")
class Convolution3d(Convolution):
    """A 3D convolution. Its weights are [depth, height, width, input channel, output channel]."""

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
    """A depthwise convolution of one input channel, which is an ordinary convolution.

    A spectrogram's first layer is often one.
    """

    def layout(self, weights: Shape) -> tuple[int, Shape, int]:
        return weights[3], weights[1:3], 1

    def weight_strides(self, weights: Shape) -> tuple[int, int, int]:
        return weights[3], weights[3], 1


@register("DEPTHWISE_CONV_2D")
class DepthwiseConvolution(Weighted):
    """A convolution of each channel apart. Its weights are [1, height, width, output channel]."""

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
        (sets, _, _, channels), given = fixed(weights.shape), int(source.shape[3])
        require(
            sets == 1 and given and channels % given == 0,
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
