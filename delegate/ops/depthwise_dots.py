"""An 8-bit depthwise convolution by Arm's dot product.

Four rows of a column are interleaved, so that each lane has a word of one channel. That word then
serves every window that covers the column. As in a GEMM, the inputs keep their zero point.
"""

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index, block_start, flatten
from delegate.codegen.integer_products import NARROWEST, WORD
from delegate.codegen.operations import Operation
from delegate.codegen.scalars import INT8
from delegate.codegen.values import Shuffle, Value, Words, apply, convert
from delegate.graph import Tensor
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.weighted import Operands
from delegate.ops.window import WindowAxis
from delegate.sizes import ceil_div
from delegate.targets.target import IntegerProducts

LANES = 2 * NARROWEST
ROWS = range(2, 2 * WORD + 1)  # of a window. One would fill only a quarter of a word.
MOST_COLUMNS = 7


def _words(rows: list[Value]) -> list[Value]:
    """A missing row's weights are zero, so any other row will do for it."""
    a, b, c, d = [*rows, *[rows[-1]] * (WORD - len(rows))]
    riffle = [lane + LANES * side for lane in range(LANES) for side in range(2)]
    pairs = Shuffle(a, b, riffle), Shuffle(c, d, riffle)
    picks = [2 * lane + i for lane in range(LANES) for i in (0, 1, 2 * LANES, 2 * LANES + 1)]
    return [Words(Shuffle(*pairs, half)) for half in (picks[: 2 * LANES], picks[2 * LANES :])]


class ColumnDots:
    lanes = LANES

    def __init__(self, operands: Operands, axes: list[WindowAxis]) -> None:
        self._operands, self._axes, self._channels = operands, axes, operands.output.shape[3]
        self.blocks = ceil_div(self._channels, LANES)
        window = operands.weights.elements.reshape(axes[0].taps, axes[1].taps, -1)
        padded = np.pad(window, [(0, -len(window) % WORD), (0, 0), (0, 0)])
        by_word = np.moveaxis(padded.reshape(-1, WORD, *window.shape[1:]), 1, -1)
        self._weights = Tensor.constant(np.ascontiguousarray(by_word).view(np.int32)[..., 0])
        term = -numerics.zero_of(operands.source) * window.sum((0, 1), np.int32)
        self._constant_term = Tensor.constant(term)

    @staticmethod
    def suits(lowering: Lowering, operands: Operands, axes: list[WindowAxis]) -> bool:
        source, weights, limits = operands.source, operands.weights, lowering.target.limits
        return (
            limits.shuffles
            and limits.integer_products in (IntegerProducts.SDOT, IntegerProducts.I8MM)
            and source.dtype == weights.dtype == "int8"
            and weights.data is not None
            and source.size > 0
            and source.shape[3] == weights.shape[3] >= LANES
            and axes[0].taps in ROWS
            and axes[1].taps <= MOST_COLUMNS
        )

    def convolve(
        self, k: TensorKernel, first: list[Index], tile: tuple[int, int], block: Index
    ) -> None:
        operands, channels, (down, across) = self._operands, self._channels, self._axes
        (image, y, x), (_, pixels) = first, tile
        channel = block_start(block, LANES, channels)
        position = flatten(first, (1, down.outputs, across.outputs)) * channels + channel
        initial = k.load(self._constant_term, channel, LANES) + operands.initial(k, position, LANES)
        sums = [[initial.part(at, NARROWEST) for at in (0, NARROWEST)] for _ in range(pixels)]
        rows = [down.source(y, tap) for tap in range(down.taps)]
        lines = [(image * down.size + row.clamped(down.size)) * across.size for row in rows]
        exists = [row.within(down.size) for row in rows]
        windows = [
            {step * across.stride + tap * across.dilation: tap for tap in range(across.taps)}
            for step in range(pixels)
        ]
        for shift in sorted({shift for window in windows for shift in window}):
            own_x = across.source(x, 0) + shift
            column, inside = own_x.clamped(across.size), own_x.within(across.size)
            stored = [
                k.load(operands.source, (at + column) * channels + channel, LANES) for at in lines
            ]
            masked = [
                maths.where(on_row & inside, convert(each, INT8), numerics.zero_of(operands.source))
                for each, on_row in zip(stored, exists, strict=True)
            ]
            words = [_words(masked[at : at + WORD]) for at in range(0, down.taps, WORD)]
            for step in (step for step in range(pixels) if shift in windows[step]):
                for number, halves in enumerate(words):
                    at = flatten([number, windows[step][shift], channel], self._weights.shape)
                    for half, word in enumerate(halves):
                        weights = k.load(self._weights, at + half * NARROWEST, NARROWEST)
                        sums[step][half] = apply(
                            Operation.DOT4_S8_S8, sums[step][half], word, weights
                        )
                if shift == max(windows[step]):  # finishing it now frees its registers
                    total = Shuffle(sums[step][0], sums[step][1], range(LANES))
                    operands.write(k, position + step * channels, total)
