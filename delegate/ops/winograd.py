"""Winograd's 3x3 convolution, which gets a square of outputs from fewer multiplications.

Each square of inputs and each filter become the values of polynomials at a few points. A GEMM for
each point multiplies those and sums over the channels, and the outputs are interpolated from that.
`winograd_fallback.py` then recomputes any square whose inputs do not suit this.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index, block_start, flatten, unflatten
from delegate.codegen.values import Value
from delegate.graph import Array, Tensor
from delegate.lowering.context import Lowering
from delegate.lowering.plan import Launch
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.gemm import Gemm, Source, lower_gemm
from delegate.ops.weighted import Operands
from delegate.ops.window import WindowAxis, locate
from delegate.ops.winograd_fallback import TAPS, Fallback, can_fall_back
from delegate.process import forking
from delegate.sizes import ceil_div, power_of_two_within

# Costs, where a multiply-add is 1: of transforming an element on a processor and on a GPU, and of
# fetching a weight from memory.
TRANSFORM_COST, GPU_TRANSFORM_COST, FETCH_COST = 8, 32, 8
LEAST_GAIN = 1.2
# In bytes, of a layer's weights as they are transformed. Past the first, it must gain much more.
MODEST_GROWTH, MOST_GROWTH, GROWTH_PENALTY = 6 << 20, 8 << 20, 1.4
STRIP_BYTES = 400_000  # of transformed squares for each thread, so that they stay in its cache
FEWEST_SQUARES = 24  # in a thread's strip, to repay reading the weights again
SKEW = 16  # floats after each square's points, or all squares would share a few cache sets

Line = Sequence[Value]


@dataclass(frozen=True)
class Transform:
    """The points are zero, each of `pairs` with either sign, and infinity."""

    pairs: tuple[float, ...]

    @property
    def outputs(self) -> int:
        """Along a side of a square."""
        return 2 * len(self.pairs)

    @property
    def points(self) -> int:
        return self.outputs + TAPS - 1

    def of_filters(self, weights: Array) -> Array:
        """From [column, y, x, depth] to [y, x, column, depth]."""
        finite = [0.0, *(sign * point for point in self.pairs for sign in (1, -1))]
        rows = [p ** np.arange(TAPS) / math.prod(p - q for q in finite if q != p) for p in finite]
        matrix = np.array([*rows, np.eye(TAPS)[-1]])
        by_tap = weights.transpose(1, 2, 0, 3).reshape(TAPS * TAPS, -1)
        with np.errstate(all="ignore"), forking.IN_BLAS:
            flat: Array = np.kron(matrix, matrix).astype(np.float32) @ by_tap
        return flat.reshape(self.points, self.points, len(weights), -1)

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
    lowering: Lowering, operands: Operands, axes: Sequence[WindowAxis]
) -> Transform | None:
    """None if the plain convolution is about as fast, or is another kind."""
    source, weights, schedule = operands.source, operands.weights, lowering.schedule
    if lowering.precision.float16 and not schedule.has_own_cache:
        return None  # a whole image of float32 squares would undo what float16 saves
    if not (
        [(axis.taps, axis.stride, axis.dilation) for axis in axes] == [(TAPS, 1, 1)] * 2
        and source.dtype == weights.dtype == "float32"
        and weights.data is not None
        and weights.shape[-1] == source.shape[-1]
        and source.size
        and can_fall_back(lowering, operands, axes)
    ):
        return None
    columns, depth = weights.shape[0], weights.shape[-1]
    wide, deep = (ceil_div(each, schedule.lanes) * schedule.lanes for each in (columns, depth))
    per_element = TRANSFORM_COST if schedule.has_own_cache else GPU_TRANSFORM_COST

    def growth(transform: Transform) -> int:
        return 4 * (transform.points**2 - TAPS**2) * depth * columns

    def cost(transform: Transform) -> float:
        squares = math.prod(_squares(operands, axes, transform))
        products = (squares + FETCH_COST) * depth * wide
        penalty = GROWTH_PENALTY if growth(transform) > MODEST_GROWTH else 1
        return transform.points**2 * (products + squares * (deep + wide) * per_element) * penalty

    plain = TAPS**2 * (operands.output.size // columns + FETCH_COST) * depth * wide
    small = [x for x in TRANSFORMS if growth(x) <= MOST_GROWTH]
    best = min((x for x in small if cost(x) * LEAST_GAIN < plain), key=cost, default=None)
    # The transform of an infinite weight is NaN, where the plain sum is infinite.
    return best if best and np.isfinite(weights.data).all() else None


def _squares(operands: Operands, axes: Sequence[WindowAxis], transform: Transform) -> list[int]:
    return [operands.source.shape[0], *(ceil_div(x.outputs, transform.outputs) for x in axes)]


class Winograd:
    """A processor takes the squares a strip at a time, and a GPU takes them all at once."""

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
        room = power_of_two_within(schedule.registers * schedule.lanes // self._points) or 1
        self._lanes = min(schedule.lanes, room) if schedule.lockstep else schedule.lanes
        self._strips = ceil_div(self._count, most)
        self._strip = ceil_div(self._count, self._strips)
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
        """Its argument is the strip, whose first square the stage gets."""
        with self._lowering.kernel(0) as k:
            stage(k, block_start(k.argument(self._strips), self._strip, self._count))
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
        batch, down, across = unflatten(square, self._grid)
        return [batch, down * self._how.outputs, across * self._how.outputs]
