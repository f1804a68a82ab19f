"""Transposed convolutions, as one small ordinary convolution for each phase of the stride."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from delegate.codegen.index import Index, flatten, unflatten
from delegate.codegen.sizes import ceil_div
from delegate.codegen.values import Condition
from delegate.errors import require
from delegate.graph import Array, Node, Shape
from delegate.graph.params import Padding, WindowParams
from delegate.lowering.context import Lowering
from delegate.ops.base import register
from delegate.ops.gemm import Gemm, Located, Source, lower_gemm
from delegate.ops.traits import FLOAT, REAL, Fusion, Signature
from delegate.ops.weighted import Operands, Weighted
from delegate.ops.window import WindowAxis, check_window, window_axes


def _with_taps_as_channels(operands: Operands) -> Operands:
    data = np.asarray(operands.weights.data).swapaxes(0, 2)
    return replace(operands, weights=replace(operands.weights, shape=data.shape, data=data))


@register("TRANSPOSE_CONV")
class TransposedConvolution(Weighted):
    """Weights are [output channel, height, width, input channel]."""

    signature = Signature(REAL, (3, 4), static=(0,))
    positions = (2, 1, 3)
    fusion = Fusion.EPILOGUE

    def check(self, node: Node) -> None:
        super().check(node)
        check_window(node)

    def work(self, node: Node) -> int:
        return super().work(node) // math.prod(node.params_as(WindowParams).stride)

    def output_shape(self, node: Node) -> Shape:
        return tuple(node.integers(0))

    def axes(self, node: Node) -> list[WindowAxis]:
        """Those of the forward convolution, from our output to our input."""
        return window_axes(node, node.output.shape[1:3], node.input(1).shape[1:3])

    def shapes(self, node: Node) -> list[Shape]:
        source, weights = self.operands(node).source, node.input(1)
        require(source.rank == weights.rank == 4, "its input and weights must have rank 4")
        require(source.shape[3] == weights.shape[3], "its input and weights differ in channels")
        require(weights.size, "its weights are empty")
        shape = self.output_shape(node)
        require(
            len(shape) == 4 and (shape[0], shape[3]) == (source.shape[0], weights.shape[0]),
            f"its output shape {list(shape)} does not fit its batch and its weights",
        )
        self.check_bias(node, shape[3])
        return [shape]

    def accumulate(self, node: Node, source: Array, weights: Array) -> Array:
        down, across = self.axes(node)
        batch, height, width, _ = source.shape
        rows = max(height * down.stride + down.taps, down.before + down.size)
        columns = max(width * across.stride + across.taps, across.before + across.size)
        total = np.zeros((batch, rows, columns, len(weights)), source.dtype)
        for y, x in np.ndindex(down.taps, across.taps):
            reached = total[:, y :: down.stride, x :: across.stride]
            reached[:, :height, :width] += np.tensordot(source, weights[:, y, x], (3, 1))
        return total[:, down.before :, across.before :][:, : down.size, : across.size]

    def lower(self, node: Node, lowering: Lowering) -> None:
        operands, axes = self.operands(node), self.axes(node)
        batch, *sizes, depth = operands.source.shape
        channels = node.output.shape[3]
        across = axes[1]
        tiles_rows = across.taps == across.stride and across.size == sizes[1] * across.stride
        if tiles_rows and operands.weights.data is not None and channels == 1:
            # Windows that tile a row make one wider pixel of each input pixel.
            operands, channels = _with_taps_as_channels(operands), channels * across.taps
            axes[1] = replace(across, size=sizes[1], taps=1, stride=1)
        phases = tuple(axis.stride for axis in axes)
        taps = tuple(ceil_div(axis.taps, axis.stride) for axis in axes)
        # Output `cell * stride + phase - before` meets input `cell - tap`.
        skipped = [axis.before // axis.stride for axis in axes]
        cells = [
            ceil_div(axis.before + axis.size, axis.stride) - first
            for axis, first in zip(axes, skipped, strict=True)
        ]

        def weights_at(group: Any, tap: Any) -> tuple[Any, Any]:
            y, x = (
                step * axis.stride + phase
                for axis, phase, step in zip(
                    axes, unflatten(group, phases), unflatten(tap, taps), strict=True
                )
            )
            return (y * axes[1].taps + x) * depth, (y < axes[0].taps) & (x < axes[1].taps)

        def source_at(group: Index, row: list[Index], tap: list[Index]) -> Source:
            y, x = (cell + at - step for cell, at, step in zip(row[1:], skipped, tap, strict=True))
            tap_exists = weights_at(group, tap[0] * taps[1] + tap[1])[1]
            position = flatten([row[0], y, x, 0], operands.source.shape)
            return Source(position, tap_exists & y.within(sizes[0]), x.within(sizes[1]))

        def output_at(group: Index, row: list[Index]) -> Located:
            pixel = row[0]
            inside: Condition = True
            for axis, cell, phase in zip(axes, row[1:], unflatten(group, phases), strict=True):
                target = cell * axis.stride + phase - axis.before % axis.stride
                pixel, inside = pixel * axis.size + target, inside & target.within(axis.size)
            return pixel * channels, inside

        gemm = Gemm(
            operands,
            groups=phases[0] * phases[1],
            rows=(batch, *cells),
            taps=taps,
            depth=depth,
            columns=channels,
            source_at=source_at,
            output_at=output_at,
            weight_sets=phases[0] * phases[1],
            weights_at=weights_at,
            weight_strides=(1, operands.weights.size // channels),
        )
        lower_gemm(lowering, gemm)


@register("Convolution2DTransposeBias")
class MediaPipeTransposedConvolution(TransposedConvolution):
    signature = Signature(FLOAT, (2, 3))
    positions = (0, 1, 2)

    def output_shape(self, node: Node) -> Shape:
        (batch, *sizes, _), (channels, *window, _) = node.input(0).shape, node.input(1).shape
        # Several output sizes fit one input size. XNNPACK takes the stored one, so we do too.
        stored = node.output.shape[1:3]
        if (
            len(stored) == 2
            and [axis.outputs for axis in window_axes(node, stored, window)] == sizes
        ):
            return (batch, *stored, channels)
        params = node.params_as(WindowParams)
        strides, same = params.stride, params.padding is Padding.SAME
        image = [
            size * stride if same else (size - 1) * stride + taps
            for size, stride, taps in zip(sizes, strides, window, strict=True)
        ]
        return (batch, *image, channels)
