"""Depthwise convolution, in vectors of channels and tiles of neighbouring pixels."""

import numpy as np

from delegate import numerics
from delegate.codegen import maths
from delegate.codegen.builder import ceil_div, pieces
from delegate.codegen.index import Index, flatten
from delegate.codegen.values import Value, literal, stack
from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import register
from delegate.ops.weighted import Operands, Weighted
from delegate.ops.window import Slide, check_window, shifted_images, slides_of

MAX_UNROLLED_TAPS = 7


def _slides(node: Node) -> list[Slide]:
    return slides_of(node, node.input(0).shape[1:3], node.input(1).shape[1:3])


@register("DEPTHWISE_CONV_2D")
class DepthwiseConvolution(Weighted):
    """Weights are [1, height, width, output channel]."""

    def channel_axis(self, node: Node) -> int:
        return 3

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
        return [(source.shape[0], *(slide.outputs for slide in _slides(node)), weights.shape[3])]

    def accumulate(self, node: Node, source: Array, weights: Array) -> Array:
        source = np.repeat(source, weights.shape[3] // source.shape[3], axis=3)
        total = np.zeros(node.output.shape, source.dtype)
        for (y, x), seen in shifted_images(source, _slides(node)):
            total += seen * weights[0, y, x]
        return total

    def lower(self, node: Node, lowering: Lowering) -> None:
        operands, shape, schedule = self.operands(node), node.output.shape, lowering.schedule
        batch, height, width, channels = shape
        weights = operands.weights
        weights = weights if weights.data is None else lowering.weights(weights.data, (3,))
        pixels = min(schedule.tile_pixels, width)
        extents = batch, height, ceil_div(width, pixels), ceil_div(channels, schedule.lanes)
        with lowering.kernel() as k, k.grid(*extents) as (image, y, tile, block):
            for start, length in k.spans(block, schedule.lanes, channels):
                for offset, lanes in pieces(length, schedule.lanes):
                    first = [image, y, tile * pixels, start + offset]
                    sums = _accumulate(k, operands, weights, _slides(node), first, pixels, lanes)
                    for step, total in enumerate(sums):
                        with k.when(first[2] + step < width):
                            operands.write(k, flatten(first, shape) + step * channels, total)


def _accumulate(
    k: TensorKernel,
    operands: Operands,
    weights: Tensor,
    slides: list[Slide],
    first: list[Index],
    pixels: int,
    lanes: int,
) -> list[Value]:
    source, (down, across), (image, y, x, channel) = operands.source, slides, first
    multiplier = weights.shape[3] // source.shape[3]

    def load_input(row: Index, column: Index) -> Value:
        at = flatten([image, row, column.clamped(across.size), 0], source.shape)
        if multiplier == 1:
            stored = k.load(source, at + channel, lanes)
        else:
            stored = stack([k.load(source, at + (channel + i) // multiplier) for i in range(lanes)])
        inside = column.within(across.size)
        return operands.centred(source, maths.where(inside, stored, numerics.zero_of(source)))

    sums = [k.variable(literal(0, operands.kind, lanes)) for _ in range(pixels)]
    unrolled = across.taps if across.taps <= MAX_UNROLLED_TAPS else 1
    with k.loop(down.taps) as tap_y:
        row = down.source(y, tap_y)
        with k.when(row.within(down.size)), k.loop(across.taps // unrolled) as first_tap:
            row, left = row.known_within(down.size), across.source(x, first_tap)
            loaded: dict[int, Value] = {}  # neighbouring pixels' windows overlap
            for tap in range(unrolled):
                at = flatten([0, tap_y, first_tap + tap, channel], weights.shape)
                weight = operands.centred(operands.weights, k.load(weights, at, lanes))
                for step, total in enumerate(sums):
                    shift = step * across.stride + tap * across.dilation
                    if shift not in loaded:
                        loaded[shift] = load_input(row, left + shift)
                    k.assign(total, maths.multiply_add(loaded[shift], weight, total))
    return sums
