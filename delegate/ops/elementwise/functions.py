"""Activation functions, and the transcendental ones.

Some stock int16 kernels differ from the usual formula by far more than a step. Those ops have a
variant that computes as the stock kernel does.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.maths import Number, where
from delegate.codegen.values import Value, stack
from delegate.errors import require
from delegate.graph import Array, Node, Tensor
from delegate.graph.params import GeluParams, LeakyReluParams
from delegate.lowering import fixed_point
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import (
    FLOAT,
    REAL,
    SIXTEEN_BIT,
    Op,
    Reads,
    Signature,
    add_op,
    check_quantization,
    register,
)
from delegate.ops.elementwise.base import Elementwise, Formula

MOST_FACTORS = 16  # of a power that is multiplied out, as each one adds its rounding
LIMITS = np.iinfo(np.int16)
SEGMENTS, SEGMENT_BITS = 512, 7  # of an int16 table: how many, and the low bits that run along one


@register("POW")
class Power(Elementwise):
    signature = Signature(FLOAT, (2, 2))

    def formula(self, node: Node, *operands: Number) -> Number:
        (base, exponent), known = operands, node.input(1).data
        if known is None or not known.size or known.min() != known.max():
            return maths.power(base, exponent)
        number = float(known.flat[0])
        if abs(number) == 0.5:  # unlike a square root, it is positive at -0 and at -infinity
            root = maths.float_bits(maths.sqrt(base)) & 0x7FFFFFFF  # a driver would drop abs()
            result = where(base <= -math.inf, math.inf, maths.bits_as_float(root))
        elif number.is_integer() and 0 < abs(number) <= MOST_FACTORS:
            result = _product(base, int(abs(number)))
        else:
            return maths.power(base, exponent)
        return result if number > 0 else 1.0 / result


def _product(x: Number, count: int) -> Number:
    """Raises a number to a whole power, by repeated squaring."""
    if count == 1:
        return x
    root = _product(x, count // 2)
    return root * root * x if count % 2 else root * root


@register("LEAKY_RELU")
class LeakyRelu(Elementwise):
    signature = Signature((*REAL, *SIXTEEN_BIT))

    def check(self, node: Node) -> None:
        super().check(node)
        fits = node.output.dtype == "float32" or abs(node.params_as(LeakyReluParams).alpha) < 2**16
        require(fits, "its alpha would overflow the stock kernel's 8-bit arithmetic")

    def formula(self, node: Node, *operands: Number) -> Number:
        (x,) = operands
        return where(x < 0, x * node.params_as(LeakyReluParams).alpha, x)


@register("GELU")
class Gelu(Elementwise):
    signature = Signature((*REAL, *SIXTEEN_BIT))

    def formula(self, node: Node, *operands: Number) -> Number:
        (x,) = operands
        if node.params_as(GeluParams).approximate:
            return x * maths.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
        return 0.5 * x * (1.0 + maths.erf(x * math.sqrt(0.5)))


def _round(x: Array) -> Array:
    """Rounds to whole numbers, with ties away from zero."""
    return np.copysign(np.floor(abs(x.astype(np.float64)) + 0.5), x).astype(np.float32)


def _range_of(tensor: Tensor) -> Array:
    assert tensor.quantization
    return np.array([LIMITS.min, LIMITS.max], np.float32) * tensor.quantization.scales[0]


class Interpolated(Elementwise):
    """An int16 function as straight segments. `function` also gets the range of the output."""

    signature = Signature(("int16",))
    reads = Reads.STORED

    def __init__(self, function: Callable[[Array, Array], Array]) -> None:
        self.function = function

    def check(self, node: Node) -> None:
        super().check(node)
        check_quantization(node.input(0))
        check_quantization(node.output)

    def segments(self, node: Node) -> Array:
        """Tabulates the segments, a word for each.

        A word has the segment's first value in its low half, and its last in the high.
        """
        (low, high), results = _range_of(node.input(0)), _range_of(node.output)
        step = (high - low) / SEGMENTS
        points = low + np.arange(SEGMENTS + 1, dtype=np.float32) * step
        points[-1] = high
        with np.errstate(all="ignore"):
            factor = 2**16 / (results[1] - results[0])
            exact, middles = (
                self.function(x, results) * factor for x in (points, points + step / 2)
            )
            # Each point moves by half the error in the middle of its segment.
            ends = _round(exact)
            ends[:-1] -= _round((_round((exact[1:] + ends[:-1]) / 2) - _round(middles[:-1])) / 2)
        ends = np.where(np.isfinite(ends), ends, LIMITS.max)  # only an exponential overflows
        ends = ends.clip(LIMITS.min, LIMITS.max).astype(np.int16)
        return np.stack([ends[:-1], ends[1:]], axis=1).view(np.int32).ravel()

    def formula(self, node: Node, *operands: Number) -> Number:
        x = maths.to_int(operands[0])
        return _along(self.segments(node)[_segment_of(x)], x)

    def in_kernel(self, k: TensorKernel, node: Node, stored: Sequence[Value]) -> Value:
        (x,), table = stored, k.memory.table(self.segments(node))
        numbers = map(_segment_of(x).part, range(x.lanes))
        words = [k.load(table, Index.from_data(number, SEGMENTS)) for number in numbers]
        result: Value = _along(stack(words), x)
        return result


def _segment_of(x: Number) -> Number:
    return (x >> SEGMENT_BITS) + SEGMENTS // 2


def _along(segment: Number, x: Number) -> Number:
    first, last = ((segment & 0xFFFF) ^ 0x8000) - 0x8000, segment >> 16
    length = 1 << SEGMENT_BITS
    return first + (((last - first) * (x & length - 1) + length // 2) >> SEGMENT_BITS)


class Tabulated(Formula):
    """A function whose stock int16 kernel interpolates in a table."""

    def __init__(
        self, function: Callable[[Number], Number], in_table: Callable[[Array, Array], Array]
    ) -> None:
        super().__init__(function, 1, (*REAL, *SIXTEEN_BIT))
        self._in_int16 = Interpolated(in_table)

    def variant_for(self, node: Node) -> Op:
        source = node.optional(0)
        return self._in_int16 if source and source.dtype == "int16" else self


class Sigmoid(Formula):
    """LOGISTIC or TANH, whose stock int16 kernels give only Q15."""

    def __init__(self, function: Callable[[Number], Number], series: Mapping[float, Op]) -> None:
        """Takes the formula, and a variant for each int16 input scale that sums a series."""
        super().__init__(function, 1, (*REAL, *SIXTEEN_BIT))
        self._series: dict[tuple[float, ...], Op] = {(scale,): op for scale, op in series.items()}

    def variant_for(self, node: Node) -> Op:
        source = node.optional(0)
        quantization = source.quantization if source and source.dtype == "int16" else None
        return self._series.get(quantization.scales, self) if quantization else self

    def check_int16(self, node: Node) -> None:
        super().check_int16(node)
        _check_q15(node.output)


class FixedPointSigmoid(Elementwise):
    """An int16 LOGISTIC or TANH as a series in fixed point, such as an LSTM's gates have."""

    signature = Signature(("int16",))
    reads = Reads.STORED

    def __init__(self, function: Callable[[Number, int], Number], integer_bits: int) -> None:
        self.function, self.integer_bits = function, integer_bits

    def check(self, node: Node) -> None:
        super().check(node)
        check_quantization(node.output)

    def check_int16(self, node: Node) -> None:
        super().check_int16(node)
        _check_q15(node.output)

    def formula(self, node: Node, *operands: Number) -> Number:
        return self.function(maths.to_int(operands[0]), self.integer_bits)


def _check_q15(output: Tensor) -> None:
    if output.dtype == "int16" and output.quantization:
        usual = abs(output.quantization.scales[0] * 2**15 - 1) < 5e-4
        require(usual, "its output's scale must be 1/32768")


def _hard_swish(x: Number) -> Number:
    return x * maths.clamp(x * (1 / 6) + 0.5, 0, 1)


add_op("RELU", Formula(lambda x: maths.maximum(x, 0), 1, (*REAL, *SIXTEEN_BIT)))
add_op("RELU6", Formula(lambda x: maths.clamp(x, 0, 6), 1, (*REAL, *SIXTEEN_BIT)))
add_op("RELU_0_TO_1", Formula(lambda x: maths.clamp(x, 0, 1), 1, REAL))
add_op("RELU_N1_TO_1", Formula(lambda x: maths.clamp(x, -1, 1), 1, (*REAL, "float16")))
add_op("ELU", Formula(lambda x: where(x < 0, maths.exp(x) - 1.0, x), 1, (*REAL, "float16")))
add_op("HARD_SWISH", Formula(_hard_swish, 1, (*REAL, "float16")))
add_op("LOGISTIC", Sigmoid(maths.sigmoid, {2**-12: FixedPointSigmoid(fixed_point.logistic, 3)}))
add_op(
    "TANH",
    Sigmoid(
        maths.tanh,
        {
            2**-12: FixedPointSigmoid(fixed_point.tanh, 3),
            2**-11: FixedPointSigmoid(fixed_point.tanh, 4),
        },
    ),
)

add_op("SIN", Formula(maths.sin, 1, (*FLOAT, "float16")))
add_op("COS", Formula(maths.cos, 1, (*FLOAT, "float16")))
add_op("SQRT", Formula(maths.sqrt, 1, (*REAL, *SIXTEEN_BIT)))
add_op("RSQRT", Tabulated(maths.rsqrt, lambda x, ends: np.where(x > 0, 1 / np.sqrt(x), ends[1])))
add_op("EXP", Tabulated(maths.exp, lambda x, ends: np.exp(x)))
add_op("LOG", Tabulated(maths.log, lambda x, ends: np.where(x > 0, np.log(x), ends[0])))
