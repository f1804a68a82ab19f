"""The transforms of filters, inputs and sums, which follow from a choice of points."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from delegate.codegen import maths
from delegate.codegen.values import Value
from delegate.graph import Array, derive
from delegate.kernels.operands import Operands
from delegate.kernels.window import WindowAxis
from delegate.sizes import ceil_div

TAPS = 3  # along a side of a filter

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


def on_both_axes(transform: Callable[[Line], Line], square: Sequence[Line]) -> list[Line]:
    columns = map(transform, zip(*map(transform, square), strict=True))
    return list(zip(*columns, strict=True))


def squares_of(operands: Operands, axes: Sequence[WindowAxis], transform: Transform) -> list[int]:
    """How many squares lie along the batch, the rows and the columns."""
    return [operands.source.shape[0], *(ceil_div(x.outputs, transform.outputs) for x in axes)]
