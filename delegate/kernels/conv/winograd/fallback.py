"""The plain convolution, for the squares whose inputs would spoil Winograd's result."""

import itertools
import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index, block_start, flatten
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.split_k import split_k_for
from delegate.codegen.values import Value
from delegate.graph import Tensor, derive
from delegate.kernels.conv.winograd.transforms import TAPS
from delegate.kernels.operands import Operands
from delegate.kernels.reduce.axis import SUM, reduce_row
from delegate.kernels.window import WindowAxis, locate
from delegate.lowering.context import Lowering
from delegate.lowering.pieces import count_pieces
from delegate.lowering.storage import stored_bytes
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div, power_of_two_within
from delegate.symbolic import is_fixed

BLOCK = 2  # pixels along a side
# A square's energy over its quietest block's. Rounding errors grow as the root of it. It is 9 in an
# even image, and a few hundred at the most in published networks.
MOST_CONTRAST = 2.0**13
# Zeros lie beside ordinary values in many images, and have no scale. They count as outputs near 3.
ENERGY_OF_ZEROS = 32.0
MOST_ENERGY = 1e36  # under which no transform overflows
MAGNITUDE_BITS = 0x7FFFFFFF


def can_fall_back(lowering: Lowering, axes: Sequence[WindowAxis], epilogue_bindings: int) -> bool:
    """Whether a block shows every window's inputs, and the device can bind all that is needed."""
    node, piece_bytes = lowering.node, lowering.allocator.piece_bytes
    result = node.destination.tensor if node.destination else node.result
    tensors = [*(each for each in node.outside_inputs if each.data is None), result]
    bindings = sum(count_pieces(stored_bytes(each), piece_bytes) for each in tensors)
    bindings += epilogue_bindings
    bindings += lowering.precision.range_check_bindings + 2  # the energies, and the constants
    meets_the_image = all(is_fixed(x) and x < TAPS for axis in axes for x in axis.margins)
    return meets_the_image and bindings <= lowering.target.limits.bindings


class Fallback:
    """Two launches that recompute, with the plain convolution, the squares that would be wrong.

    Winograd's transforms mix all the pixels of a square, and rely on their cancelling where a pixel
    lies outside an output's window. A NaN or an infinity never cancels, and a no-data mark such as
    -9999 leaves its rounding error behind.

    So one launch measures the *energy* of each block of 2x2 pixels: the sum of squares of its
    elements, each times those of its channel's weights. Every window holds a whole block, so no
    output's own terms are weaker than its square's quietest block. A second launch recomputes the
    squares whose energy is far above that, and does nothing for the others. A square has `side`
    outputs a side.
    """

    def __init__(
        self, lowering: Lowering, operands: Operands, axes: Sequence[WindowAxis], side: int
    ) -> None:
        self._lowering, self._operands, self._axes, self._side = lowering, operands, axes, side
        self._columns, self._depth = operands.weights.shape[0], operands.weights.shape[-1]
        self._lanes = min(lowering.schedule.lanes, power_of_two_within(self._columns))
        batch, squares = operands.source.shape[0], [ceil_div(x.outputs, side) for x in axes]
        self._squares = batch, *squares
        self._energies = lowering.scratch((batch, *(x * side // BLOCK + 1 for x in squares)))

    def lower(self) -> None:
        lowering, weights = self._lowering, self._operands.weights
        filters, lanes = weights.elements, self._lanes
        with np.errstate(over="ignore"):
            gains = np.einsum("cyxd,cyxd->d", filters, filters) / np.float32(self._columns)
        with lowering.kernel() as k:
            self._measure(k, Tensor.constant(gains))
        starts = np.minimum(np.arange(0, self._columns, lanes), self._columns - lanes)
        # As [vector, y, depth, x, lane], which is the order in which they are read.
        columns = starts[:, None] + np.arange(lanes)
        packed = derive.rearranged(filters, lambda x: x[columns].transpose(0, 2, 4, 3, 1))
        with lowering.kernel() as k:
            self._recompute(k, lowering.weights(weights, derive.contiguous(packed), (0, 4)))

    def _measure(self, k: TensorKernel, gains: Tensor) -> None:
        """Stores each block's energy. The image's edge stands for its padding."""
        source, energies = self._operands.source, self._energies
        size = split_k_for(k.schedule, energies.size, self._depth // k.schedule.lanes)
        with k.split_grid(*energies.shape, size=size) as (batch, *place):
            rows, columns = (
                [(at * BLOCK + step - axis.before).clamped(axis.size) for step in range(BLOCK)]
                for axis, at in zip(self._axes, place, strict=True)
            )
            pixels = [flatten([batch, y, x, 0], source.shape) for y in rows for x in columns]
            k.hoist(*pixels)

            def read(channel: Index, lanes: int) -> Value:
                first, *others = (k.load(source, at + channel, lanes) for at in pixels)
                total = reduce(
                    lambda sum_, x: maths.multiply_add(x, x, sum_), others, first * first
                )
                return total * k.load(gains, channel, lanes)

            energy = reduce_row(k, SUM, FLOAT32, self._depth, read)
            with k.when(k.split_k.lane < 1):
                k.write(energies, flatten([batch, *place], energies.shape), energy)

    def _is_unsafe(self, k: TensorKernel, batch: Index, down: Index, across: Index) -> Value:
        step, shape = self._side // BLOCK, self._energies.shape
        energies = [
            k.load(self._energies, flatten([batch, down * step + y, across * step + x], shape))
            for y, x in itertools.product(range(step + 1), repeat=2)
        ]
        quietest = reduce(maths.minimum, (maths.where(x > 0, x, ENERGY_OF_ZEROS) for x in energies))
        most = maths.minimum(quietest * MOST_CONTRAST, MOST_ENERGY)
        # As an integer a NaN is above every number, whatever a driver assumes of floats.
        total = maths.float_bits(reduce(operator.add, energies)) & MAGNITUDE_BITS
        unsafe: Value = total > maths.float_bits(most)
        return unsafe

    def _recompute(self, k: TensorKernel, weights: Tensor) -> None:
        """Recomputes the unsafe squares, with a work item for each row of one.

        A work item takes all the channels, unless threads run in lockstep.
        """
        turns = 1 if k.schedule.lockstep else weights.shape[0]
        with k.grid(*self._squares, self._side, weights.shape[0] // turns) as coordinates:
            batch, down, across, row, part = coordinates
            y, unsafe = down * self._side + row, self._is_unsafe(k, batch, down, across)
            with k.when(unsafe & (y < self._axes[0].outputs)), k.loop(turns) as turn:
                self._convolve(k, weights, [batch, y, across * self._side, part * turns + turn])

    def _convolve(self, k: TensorKernel, weights: Tensor, place: Sequence[Index]) -> None:
        """Computes and stores one vector of channels for a row of pixels, from `place` on."""
        (batch, y, left, vector), operands, lanes = place, self._operands, self._lanes
        column = block_start(vector, lanes, self._columns)
        sums = [k.variable(operands.initial(k, column, lanes)) for _ in range(self._side)]
        with k.loop(TAPS) as tap:
            reach = range(self._side + TAPS - 1)
            pixels = [locate(self._axes, batch, (y, left), (tap, x)) for x in reach]
            starts = [((at * self._depth).or_zero(inside), inside) for at, inside in pixels]
            k.hoist(*itertools.chain(*starts))
            with k.loop(self._depth, rolled=True) as channel:
                inputs = [
                    maths.where(inside, k.load(operands.source, at + channel), 0.0)
                    for at, inside in starts
                ]
                for x in range(TAPS):
                    at = flatten([vector, tap, channel, x, 0], weights.shape)
                    factors = k.load(weights, at, lanes)
                    for value, total in zip(inputs[x:], sums, strict=False):
                        k.assign(total, maths.multiply_add(factors, value, total))
        for x, total in enumerate(sums):
            with k.when(left + x < self._axes[1].outputs):
                at = flatten([batch, y, left + x, column], operands.output.shape)
                operands.write(k, at, total)
