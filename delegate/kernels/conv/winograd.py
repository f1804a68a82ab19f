"""Winograd's 3x3 convolution, which gets a square of outputs from fewer multiplications.

Each square of inputs and each filter become the values of polynomials at a few points. A GEMM for
each point multiplies those and sums over the channels, and the outputs are interpolated from that.
`Fallback` then recomputes any square whose inputs do not suit this.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index, block_start, flatten, unflatten
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.split_k import split_k_for
from delegate.codegen.values import Value
from delegate.graph import Array, Tensor, derive
from delegate.kernels.gemm import Gemm, Source, lower_gemm
from delegate.kernels.operands import Operands
from delegate.kernels.reduce.axis import SUM, reduce_row
from delegate.kernels.window import WindowAxis, locate
from delegate.lowering.context import Lowering
from delegate.lowering.pieces import count_pieces
from delegate.lowering.plan import Launch
from delegate.lowering.storage import stored_bytes
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div, power_of_two_within
from delegate.symbolic import greater, is_fixed, typical

TAPS, BLOCK = 3, 2  # pixels along a side
# Costs, where a multiply-add is 1: of transforming an element in a thread's own cache and through
# memory, and of fetching a weight from memory.
TRANSFORM_COST, UNCACHED_TRANSFORM_COST, FETCH_COST = 8, 32, 8
LEAST_GAIN = 1.2
# In bytes, of a layer's weights as they are transformed. Past the first, it must gain much more.
MODEST_GROWTH, MOST_GROWTH, GROWTH_PENALTY = 6 << 20, 8 << 20, 1.4
STRIP_BYTES = 400_000  # of transformed squares for each thread, so that they stay in its cache
FEWEST_SQUARES = 24  # in a thread's strip, to repay reading the weights again
SKEW = 16  # floats after each square's points, or all squares would share a few cache sets
# A square's energy over its quietest block's. Rounding errors grow as the root of it. It is 9 in an
# even image, and a few hundred at the most in published networks.
MOST_CONTRAST = 2.0**13
# Zeros lie beside ordinary values in many images, and have no scale. They count as outputs near 3.
ENERGY_OF_ZEROS = 32.0
MOST_ENERGY = 1e36  # under which no transform overflows
MAGNITUDE_BITS = 0x7FFFFFFF

Line = Sequence[Value]


@dataclass(frozen=True)
class Transform:
    """One size of Winograd's transforms, given by its points.

    They are zero, each of `pairs` with either sign, and infinity.
    """

    pairs: tuple[float, ...]

    @property
    def outputs(self) -> int:
        """How many outputs lie along a side of a square."""
        return 2 * len(self.pairs)

    @property
    def points(self) -> int:
        return self.outputs + TAPS - 1

    def of_filters(self, weights: Array) -> Array:
        """Transforms weights, from [column, y, x, depth] to [y, x, column, depth]."""
        finite = [0.0, *(sign * point for point in self.pairs for sign in (1, -1))]

        def factors(point: float) -> Array:
            return point ** np.arange(TAPS) / math.prod(point - q for q in finite if q != point)

        table = np.concatenate([factors(0.0)[:1], *map(factors, self.pairs)])
        return derive.winograd_filters(weights, table.astype(np.float32))

    def of_inputs(self, line: Line) -> Line:
        whole = _with_roots(self.pairs)
        values = [_combine(whole, line[::2])]
        for point in self.pairs:
            rest = _with_roots([each for each in self.pairs if each != point])
            even, odd = _combine(rest, line[2::2]), _combine(rest, line[1:-1:2])
            values += [_combine([sign * point, 1], [odd, even]) for sign in (1, -1)]
        return [*values, _combine(whole, line[1::2])]

    def to_outputs(self, line: Line) -> Line:
        signed = list(zip(line[1:-1:2], line[2::2], strict=True))
        by_parity = [a + b for a, b in signed], [a - b for a, b in signed]
        outputs = [
            _combine([point**power for point in self.pairs], by_parity[power % 2])
            for power in range(self.outputs)
        ]
        return [outputs[0] + line[0], *outputs[1:-1], outputs[-1] + line[-1]]


# Points on both sides of 1 lose fewer digits than the usual 1 and 2.
TRANSFORMS = Transform((1.0,)), Transform((0.625, 1.5))


def _with_roots(pairs: Sequence[float]) -> list[float]:
    """The coefficients, from the lowest, of the polynomial in x² that is zero at these points."""
    return [float(x) for x in np.atleast_1d(np.poly(np.square(pairs)))[::-1]]


def _combine(factors: Sequence[float], values: Line) -> Value:
    total = values[-1] if factors[-1] == 1 else values[-1] * factors[-1]
    for factor, value in zip(factors[:-1], values[:-1], strict=True):
        total = total + value if factor == 1 else maths.multiply_add(value, factor, total)
    return total


def _on_both_axes(transform: Callable[[Line], Line], square: Sequence[Line]) -> list[Line]:
    columns = map(transform, zip(*map(transform, square), strict=True))
    return list(zip(*columns, strict=True))


def best_transform(
    lowering: Lowering, operands: Operands, axes: Sequence[WindowAxis], epilogue_bindings: int
) -> Transform | None:
    """Chooses the cheapest transform for a convolution, if any repays its cost.

    It gives None if the plain convolution is about as fast, or is another kind. `epilogue_bindings`
    counts the buffers that the epilogue binds besides its tensors.
    """
    source, weights, schedule = operands.source, operands.weights, lowering.schedule
    if lowering.precision.float16 and not schedule.has_own_cache:
        return None  # a whole image of float32 squares would undo what float16 saves
    if not (
        [(axis.taps, axis.stride, axis.dilation) for axis in axes] == [(TAPS, 1, 1)] * 2
        and source.dtype == weights.dtype == "float32"
        and weights.data is not None
        and weights.shape[-1] == source.shape[-1]
        and source.size
        and _can_fall_back(lowering, axes, epilogue_bindings)
    ):
        return None
    columns, depth = weights.shape[0], weights.shape[-1]
    wide, deep = (ceil_div(each, schedule.lanes) * schedule.lanes for each in (columns, depth))
    per_element = TRANSFORM_COST if schedule.has_own_cache else UNCACHED_TRANSFORM_COST

    def growth(transform: Transform) -> int:
        return 4 * (transform.points**2 - TAPS**2) * depth * columns

    def cost(transform: Transform) -> float:
        squares = typical(math.prod(_squares(operands, axes, transform)))
        products = (squares + FETCH_COST) * depth * wide
        penalty = GROWTH_PENALTY if growth(transform) > MODEST_GROWTH else 1
        return transform.points**2 * (products + squares * (deep + wide) * per_element) * penalty

    plain = TAPS**2 * (typical(operands.output.size) // columns + FETCH_COST) * depth * wide
    small = [x for x in TRANSFORMS if growth(x) <= MOST_GROWTH]
    best = min((x for x in small if cost(x) * LEAST_GAIN < plain), key=cost, default=None)
    # The transform of an infinite weight is NaN, where the plain sum is infinite.
    return best if best and np.isfinite(weights.data).all() else None


def _squares(operands: Operands, axes: Sequence[WindowAxis], transform: Transform) -> list[int]:
    return [operands.source.shape[0], *(ceil_div(x.outputs, transform.outputs) for x in axes)]


class Winograd:
    """The launches of one Winograd convolution.

    A thread with a cache of its own takes the squares a strip at a time, and a GPU takes them all
    at once.
    """

    def __init__(
        self, lowering: Lowering, operands: Operands, axes: Sequence[WindowAxis], how: Transform
    ) -> None:
        self._lowering, self._operands, self._axes, self._how = lowering, operands, axes, how
        self._columns, self._depth = operands.weights.shape[0], operands.weights.shape[-1]
        self._grid, self._points = _squares(operands, axes, how), how.points**2
        self._count, schedule = math.prod(self._grid), lowering.schedule
        square_bytes = 4 * self._points * (self._depth + self._columns)
        most = lowering.allocator.piece_bytes // (square_bytes + 8 * SKEW) or 1
        if schedule.has_own_cache:
            most = min(most, max(STRIP_BYTES // square_bytes, FEWEST_SQUARES) * schedule.workers)
        # A GPU's lanes each take a register for every point, and spilling them is slow.
        fitting = power_of_two_within(schedule.registers * schedule.lanes // self._points) or 1
        self._lanes = min(schedule.lanes, fitting) if schedule.lockstep else schedule.lanes
        self._strips = ceil_div(self._count, most)
        self._strip = ceil_div(self._count, self._strips)
        if not is_fixed(self._strip):  # so that the product needs no second version for few rows
            self._strip = greater(self._strip, min(schedule.tile_rows, most))
        self._inputs, self._sums = (
            lowering.scratch((self._strip, self._points * channels + SKEW))
            for channels in (self._depth, self._columns)
        )

    def lower(self) -> None:
        lowering, side = self._lowering, self._how.outputs
        with lowering.repeat(self._strips) as counting:
            counting.append(self._launch(self._transform_inputs))
            lower_gemm(lowering, self._gemm())
            counting.append(self._launch(self._transform_sums))
        Fallback(lowering, self._operands, self._axes, side).lower()
        lowering.remark = f"Winograd {side}x{side}, {lowering.remark}"

    def _launch(self, stage: Callable[[TensorKernel, Index], None]) -> Launch:
        """Adds a launch whose argument is the strip. The stage gets the strip's first square."""
        with self._lowering.kernel(0) as k:
            end = greater(self._count, self._strip)
            stage(k, block_start(k.argument(self._strips), self._strip, end))
        return self._lowering.plan.launches[-1]

    def _transform_inputs(self, k: TensorKernel, first: Index) -> None:
        source, side = self._operands.source, range(self._how.points)
        for (square, channel), lanes in k.sweep((self._strip, self._depth), lanes=self._lanes):
            batch, *corner = self._corner(first + square)
            pixels = [[locate(self._axes, batch, corner, (y, x)) for x in side] for y in side]
            inputs = [
                [k.load_or(source, at * self._depth + channel, lanes, ok, 0.0) for at, ok in row]
                for row in pixels
            ]
            start = square * self._inputs.shape[1] + channel
            values = itertools.chain(*_on_both_axes(self._how.of_inputs, inputs))
            for point, value in enumerate(values):
                k.write(self._inputs, start + point * self._depth, value)

    def _gemm(self) -> Gemm:
        depth, columns, inputs, sums = self._depth, self._columns, self._inputs, self._sums
        filters = Tensor.constant(self._how.of_filters(self._operands.weights.elements))
        return Gemm(
            Operands(inputs, filters, None, sums),
            groups=self._points,
            rows=(self._strip,),
            taps=(),
            depth=depth,
            columns=columns,
            source_at=lambda point, row, taps: Source(row[0] * inputs.shape[1] + point * depth),
            output_at=lambda point, row: (row[0] * sums.shape[1] + point * columns, True),
            weight_sets=self._points,
            weights_at=lambda point, tap: (point * (columns * depth), True),
            weight_strides=(1, depth),
        )

    def _transform_sums(self, k: TensorKernel, first: Index) -> None:
        how, side, operands = self._how, range(self._how.points), self._operands
        height, width = operands.output.shape[1:3]
        for (square, column), lanes in k.sweep((self._strip, self._columns), lanes=self._lanes):
            batch, top, left = self._corner(first + square)
            start = square * self._sums.shape[1] + column
            places = [[start + (y * how.points + x) * self._columns for x in side] for y in side]
            sums = [[k.load(self._sums, at, lanes) for at in row] for row in places]
            bias = operands.initial(k, column, lanes)
            results = [[x + bias for x in row] for row in _on_both_axes(how.to_outputs, sums)]
            k.hoist(*itertools.chain(*results))
            for y, x in itertools.product(range(how.outputs), repeat=2):
                with k.when((top + y < height) & (left + x < width)):
                    place = [batch, top + y, left + x, column]
                    operands.write(k, flatten(place, operands.output.shape), results[y][x])

    def _corner(self, square: Index) -> list[Index]:
        """The batch, row and column of a square's first output."""
        batch, down, across = unflatten(square.clamped(self._count), self._grid)
        return [batch, down * self._how.outputs, across * self._how.outputs]


def _can_fall_back(lowering: Lowering, axes: Sequence[WindowAxis], epilogue_bindings: int) -> bool:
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
