"""Sums short runs of products in float16, which some devices do at twice the rate.

Each channel's weights are scaled so that those of any run add up to less than 1. A run's sum is
then no larger than its largest input, so it cannot overflow. The result is scaled back in float32.
"""

from dataclasses import dataclass

import numpy as np

from delegate.codegen.kernel import Storage
from delegate.graph import Array
from delegate.kernels.operands import Operands
from delegate.lowering.context import Lowering
from delegate.process.forking import cached_property

RUN = 16  # products. A longer one would lose more digits.
HEADROOM = 1.05  # for what rounding may add to a run
LARGEST_WEIGHT = 1e30


def sums_in_halves(lowering: Lowering, operands: Operands) -> bool:
    source, weights, precision = operands.source, operands.weights, lowering.precision
    return (
        lowering.target.limits.half_arithmetic
        and source.dtype == weights.dtype == "float32"
        and source.data is None
        and lowering.allocator.of(source).storage is Storage.FLOAT16
        and not {weights.index, operands.output.index} & set(precision.keep_float32)
        and weights.data is not None
        and source.size != 0
        and bool(abs(weights.data).max(initial=0) < LARGEST_WEIGHT)
    )


def scales_for(magnitudes: Array) -> Array:
    """Powers of two, which change no digit of a weight, given each channel's heaviest run."""
    _, exponents = np.frexp(magnitudes * HEADROOM)
    return np.ldexp(np.float32(1), np.maximum(exponents, -100))


@dataclass(frozen=True, kw_only=True)
class Scaled(Operands):
    """Operands whose sums are of weights that were divided by a scale for each output channel."""

    by_channel: Array

    @classmethod
    def of(cls, given: Operands, by_channel: Array) -> "Scaled":
        return cls(given.source, given.weights, given.bias, given.output, by_channel=by_channel)

    @cached_property
    def scales(self) -> Array:
        return self.by_channel
