"""Transposed convolutions, in two and three dimensions and in MediaPipe's form."""

import math
from dataclasses import replace

import numpy as np

from delegate.errors import require
from delegate.graph import Array, Node, Shape
from delegate.graph.params import Padding, WindowParams
from delegate.kernels.conv.transposed import lower_transposed
from delegate.kernels.operands import Operands
from delegate.kernels.window import WindowAxis
from delegate.lowering.context import Lowering
from delegate.ops.base import (
    FLOAT,
    REAL,
    Fusion,
    Signature,
    check_window,
    fixed,
    register,
    window_axes,
)
from delegate.ops.linear.base import Weighted
from delegate.symbolic import same, same_shape
from delegate.symbolic.integers import truth


def _with_taps_as_channels(operands: Operands) -> Operands:
    data = np.asarray(operands.weights.data).swapaxes(0, 2)
    return replace(operands, weights=replace(operands.weights, shape=data.shape, data=data))


@register("TRANSPOSE_CONV")
class TransposedConvolution(Weighted):
    """A 2D transposed convolution.

    Its weights are [output channel, height, width, input channel].
    """

    signature = Signature((*REAL, "int16"), (3, 4), static=(0,))
    positions = (2, 1, 3)
    fusion = Fusion.EPILOGUE
    rank = 4

    def check(self, node: Node) -> None:
        super().check(node)
        check_window(node)

    def work(self, node: Node) -> int:
        return super().work(node) // math.prod(node.params_as(WindowParams).stride)

    def output_shape(self, node: Node) -> Shape:
        return tuple(node.integers(0))

    def layout(self, weights: Shape) -> tuple[int, Shape]:
        """The output channels and the window."""
        return weights[0], weights[1:-1]

    def weight_strides(self, weights: Shape) -> tuple[int, int]:
        """The weights' strides along flat taps, and along output channels."""
        return weights[-1], math.prod(weights[1:])

    def by_tap(self, weights: Array) -> Array:
        """The weights as [*window, output channel, input channel]."""
        return np.moveaxis(weights, 0, -2)

    def axes(self, node: Node) -> list[WindowAxis]:
        """The window's axes in the forward convolution, from our output to our input."""
        return window_axes(node, node.output.shape[1:-1], self.layout(node.input(1).shape)[1])

    def shapes(self, node: Node) -> list[Shape]:
        source, weights, rank = self.operands(node).source, node.input(1), self.rank
        require(source.rank == weights.rank == rank, f"its input and weights must have rank {rank}")
        alike = same(source.shape[-1], fixed(weights.shape)[-1])
        require(alike, "its input and weights differ in channels")
        require(weights.size, "its weights are empty")
        shape, (channels, _) = self.output_shape(node), self.layout(weights.shape)
        require(
            len(shape) == rank and same_shape((shape[0], shape[-1]), (source.shape[0], channels)),
            f"its output shape {list(shape)} does not fit its batch and its weights",
        )
        self.check_bias(node, channels)
        return [shape]

    def accumulate(self, node: Node, source: Array, weights: Array) -> Array:
        axes, by_tap, (batch, *sizes, _) = self.axes(node), self.by_tap(weights), source.shape
        reach = [
            max(size * axis.stride + axis.taps * axis.dilation, axis.before + axis.size)
            for axis, size in zip(axes, sizes, strict=True)
        ]
        total = np.zeros((batch, *reach, by_tap.shape[-2]), source.dtype)
        for taps in np.ndindex(by_tap.shape[:-2]):
            cuts = [
                slice(tap * axis.dilation, tap * axis.dilation + size * axis.stride, axis.stride)
                for axis, tap, size in zip(axes, taps, sizes, strict=True)
            ]
            total[(slice(None), *cuts)] += np.tensordot(source, by_tap[taps], (-1, 1))
        return total[(slice(None), *(slice(x.before, x.before + x.size) for x in axes))]

    def lower(self, node: Node, lowering: Lowering) -> None:
        operands, axes = self.operands(node), self.axes(node)
        sizes = operands.source.shape[1:-1]
        channels, across = node.output.shape[-1], axes[-1]
        tiles_rows = across.taps == across.stride and across.size == sizes[-1] * across.stride
        if tiles_rows and operands.weights.data is not None and channels == 1 and self.rank == 4:
            # Windows that tile a row make one wider pixel of each input pixel.
            operands, channels = _with_taps_as_channels(operands), channels * across.taps
            axes[-1] = replace(across, size=sizes[-1], taps=1, stride=1)
        lower_transposed(
            lowering, operands, axes, channels, self.weight_strides(operands.weights.shape)
        )


@register("CONV_3D_TRANSPOSE")
class TransposedConvolution3d(TransposedConvolution):
    """A 3D transposed convolution.

    Its weights are [depth, height, width, output channel, input channel].
    """

    signature = Signature(FLOAT, (3, 4), static=(0,), static_types=("int32",))
    rank = 5

    def check(self, node: Node) -> None:
        super().check(node)
        self.check_types(self.data_inputs(node))

    def layout(self, weights: Shape) -> tuple[int, Shape]:
        return weights[3], weights[:3]

    def weight_strides(self, weights: Shape) -> tuple[int, int]:
        return weights[3] * weights[4], weights[4]

    def by_tap(self, weights: Array) -> Array:
        return weights

    def shapes(self, node: Node) -> list[Shape]:
        (shape,) = super().shapes(node)
        axes = window_axes(node, shape[1:-1], node.input(1).shape[:3])
        fits = same_shape([axis.outputs for axis in axes], node.input(2).shape[1:-1])
        require(fits, f"its output shape {list(shape)} does not fit its input")
        return [shape]


@register("Convolution2DTransposeBias")
class MediaPipeTransposedConvolution(TransposedConvolution):
    signature = Signature(FLOAT, (2, 3))
    positions = (0, 1, 2)

    def output_shape(self, node: Node) -> Shape:
        (batch, *sizes, _), (channels, *window, _) = node.input(0).shape, node.input(1).shape
        # Several output sizes fit one input size. XNNPACK takes the stored one, so we do too.
        stored, params = node.output.shape[1:3], node.params_as(WindowParams)
        is_same = params.padding is Padding.SAME
        image = [
            size * stride if is_same else (size - 1) * stride + taps
            for size, stride, taps in zip(sizes, params.stride, window, strict=True)
        ]
        if len(stored) == 2:
            axes = zip(window_axes(node, stored, window), sizes, strict=True)
            fits = truth(-sum(abs(axis.outputs - size) for axis, size in axes))
            image = [x + fits * (own - x) for x, own in zip(image, stored, strict=True)]
        return (batch, *image, channels)
