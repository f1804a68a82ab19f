"""The 8-bit depthwise convolution for a processor with a dot product, such as sdot or VNNI.

Four rows of a column are interleaved, so that each lane has a word of one channel. That word then
serves every window that covers the column. As in a GEMM, the inputs keep their zero point.
"""

from collections.abc import Callable
from functools import reduce

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index, block_start, flatten
from delegate.codegen.integer_products import NARROWEST, WORD
from delegate.codegen.permutations import joined
from delegate.codegen.scalars import INT8, INT32
from delegate.codegen.values import Condition, Shuffle, Value, Words, convert, literal
from delegate.graph import Tensor, derive
from delegate.kernels.gemm.byte_packing import Encoding, word_of
from delegate.kernels.operands import Operands
from delegate.kernels.window import WindowAxis
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div, power_of_two_within
from delegate.targets.target import IntegerProducts

FEWEST_CHANNELS = 2 * NARROWEST
ROWS = range(2, 2 * WORD + 1)  # of a window. One would fill only a quarter of a word.
MOST_COLUMNS = 7
# uint8 weights have a zero point, which on Arm costs as much as widening them does.
TYPES = {
    IntegerProducts.VNNI: numerics.EIGHT_BIT,
    IntegerProducts.SDOT: ("int8",),
    IntegerProducts.I8MM: ("int8",),
}

Column = list[Value]  # a word for each four rows of a window


class ColumnDots:
    def __init__(self, lowering: Lowering, operands: Operands, axes: list[WindowAxis]) -> None:
        self._operands, self._axes, self._channels = operands, axes, operands.output.shape[3]
        self._encoding, full = Encoding.of(lowering, operands), lowering.schedule.lanes
        self.lanes = max(min(full, power_of_two_within(self._channels)), FEWEST_CHANNELS)
        self.blocks, self._width = ceil_div(self._channels, self.lanes), min(self.lanes, full)
        window = operands.weights.elements.reshape(axes[0].taps, axes[1].taps, -1)
        padded = derive.padded(window, 0, WORD)
        by_word = np.moveaxis(padded.reshape(-1, WORD, *window.shape[1:]), 1, -1)
        words = derive.contiguous(by_word).view(np.int32)[..., 0]
        shift = word_of(self._encoding.weight_shift) % 2**32
        self._weights = Tensor.constant(derive.flipped(words, shift))

    @staticmethod
    def suits(lowering: Lowering, operands: Operands, axes: list[WindowAxis]) -> bool:
        source, weights, limits = operands.source, operands.weights, lowering.target.limits
        return (
            limits.shuffles
            and source.dtype == weights.dtype in TYPES.get(limits.integer_products, ())
            and weights.data is not None
            and source.data is None
            and source.size != 0
            and source.shape[3] == weights.shape[3] >= FEWEST_CHANNELS
            and axes[0].taps in ROWS
            and axes[1].taps <= MOST_COLUMNS
        )

    def convolve(
        self, k: TensorKernel, first: list[Index], tile: tuple[int, int], block: Index
    ) -> None:
        operands, channels, (down, across) = self._operands, self._channels, self._axes
        (image, y, x), (_, pixels), lanes, width = first, tile, self.lanes, self._width
        channel = block_start(block, lanes, channels)
        position = flatten(first, (1, down.outputs, across.outputs)) * channels + channel
        rows = [down.source(y, tap) for tap in range(down.taps)]
        lines = [(image * down.size + row.clamped(down.size)) * across.size for row in rows]
        masks = _masks([row.within(down.size) for row in rows])
        filters = [
            _Filter(k, self._encoding, self._weights, channel + at, width, masks)
            for at in range(0, lanes, width)
        ]
        bias = operands.initial(k, position, lanes)
        initial = [bias.part(at * width, width) - x.of_padding() for at, x in enumerate(filters)]
        sums = [initial] * pixels
        windows = [
            {step * across.stride + tap * across.dilation: tap for tap in range(across.taps)}
            for step in range(pixels)
        ]
        for shift in sorted({shift for window in windows for shift in window}):
            columns = self._columns(k, lines, across.source(x, 0) + shift, channel)
            adders = list(map(_Filter.adder, filters, columns))
            for step in (step for step in range(pixels) if shift in windows[step]):
                tap = windows[step][shift]
                sums[step] = [add(x, tap) for add, x in zip(adders, sums[step], strict=True)]
                if shift == max(windows[step]):  # finishing it now frees its registers
                    operands.write(k, position + step * channels, joined(sums[step]))

    def _columns(
        self, k: TensorKernel, lines: list[Index], x: Index, channel: Index
    ) -> list[Column]:
        """Loads the inputs that lie one above another, for each vector of a block's channels."""
        source, size, zero = self._operands.source, self._axes[1].size, self._encoding.source_zero
        starts = [(line + x.clamped(size)) * self._channels + channel for line in lines]
        rows = [k.load(source, at, self.lanes) for at in starts]
        if raised := zero - numerics.zero_of(source):
            rows = [row + raised for row in rows]
        rows = [convert(row, INT8) for row in rows]
        by_word = [_words(rows[at : at + WORD], self._width) for at in range(0, len(rows), WORD)]
        return [
            [maths.where(x.within(size), word, word_of(zero)) for word in column]
            for column in zip(*by_word, strict=True)
        ]


class _Filter:
    """The weights for one vector of channels. Those of a row outside the image are zero."""

    def __init__(
        self,
        k: TensorKernel,
        encoding: Encoding,
        weights: Tensor,
        channel: Index,
        lanes: int,
        masks: Column,
    ) -> None:
        self._encoding, self._masks, self._zero = encoding, masks, literal(0, INT32, lanes)
        self._taps = [
            [
                k.load(weights, flatten([word, tap, channel], weights.shape), lanes) & mask
                for word, mask in enumerate(masks)
            ]
            for tap in range(weights.shape[1])
        ]

    def adder(self, column: Column) -> Callable[[Value, int], Value]:
        """Gives a function that adds a column's products with one tap to a sum."""
        if not (zero := self._encoding.weight_zero):
            return lambda total, tap: self._dot(total, column, self._taps[tap])
        excess = self._dot(self._zero, column, [mask & word_of(zero) for mask in self._masks])
        return lambda total, tap: self._dot(total, column, self._taps[tap]) - excess

    def of_padding(self) -> Value:
        """The sum of a window that is all padding, which every sum has too much."""
        if not (zero := self._encoding.source_zero):
            return self._zero
        add = self.adder([literal(word_of(zero), INT32)] * len(self._masks))
        return reduce(add, range(len(self._taps)), self._zero)

    def _dot(self, total: Value, column: Column, weights: Column) -> Value:
        for word, weight in zip(column, weights, strict=True):
            total = self._encoding.dot.add(total, word, weight)
        return total


def _masks(exists: list[Condition]) -> Column:
    """For each word of a column, the bytes whose rows exist."""
    bytes_ = [word_of(255, WORD - at) ^ word_of(255, WORD - 1 - at) for at in range(WORD)]
    each = [maths.where(row, bytes_[at % WORD], 0) for at, row in enumerate(exists)]
    return [sum(each[at : at + WORD], literal(0, INT32)) for at in range(0, len(each), WORD)]


def _words(rows: list[Value], width: int) -> list[Value]:
    """Interleaves up to four rows into vectors of words.

    A missing row's weights are zero, so any other row will do for it.
    """
    (a, b, c, d), lanes = [*rows, *[rows[-1]] * (WORD - len(rows))], rows[0].lanes
    riffle = [lane + lanes * side for lane in range(lanes) for side in range(2)]
    pairs = Shuffle(a, b, riffle), Shuffle(c, d, riffle)
    picks = [2 * lane + i for lane in range(lanes) for i in (0, 1, 2 * lanes, 2 * lanes + 1)]
    starts = range(0, WORD * lanes, WORD * width)
    return [Words(Shuffle(*pairs, picks[at : at + WORD * width])) for at in starts]
