"""Functions made of simpler ones, for languages that lack them, leave them undefined where
TFLite defines them, or call a library for each lane."""

import math
from collections.abc import Callable, Sequence
from operator import truediv

from delegate.codegen import maths
from delegate.codegen.maths import Number, where
from delegate.codegen.operations import Operation
from delegate.codegen.render import division
from delegate.codegen.scalars import Kind
from delegate.codegen.values import Value, apply


def _polynomial(x: Value, coefficients: Sequence[float]) -> Number:
    """Coefficients run from the constant term upwards."""
    result: Number = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = maths.multiply_add(x, result, coefficient)
    return result


def _keeping_nan(result: Number, x: Value) -> Number:
    """A shader compiler may assume that no float is NaN, but cannot ignore its bits."""
    if x.kind is not Kind.FLOAT:
        return result
    # Without its sign, only a NaN has larger bits than infinity.
    return where((maths.float_bits(x) & 0x7FFFFFFF) > 0x7F800000, x, result)


def _exp(x: Value) -> Number:
    x = maths.clamp(x, -104.0, 89.0)  # past these the result is 0 or infinite anyway
    shifted = maths.multiply_add(x, math.log2(math.e), maths.ROUNDER)
    power, exponent = shifted - maths.ROUNDER, maths.float_bits(shifted) - maths.ROUNDER_BITS
    # The first part of ln 2 has few enough bits for its product to be exact.
    rest = maths.multiply_add(power, -355 / 512, x)
    rest = maths.multiply_add(power, 355 / 512 - math.log(2), rest)
    result = _polynomial(rest, [1 / math.factorial(order) for order in range(7)])
    half = exponent >> 1  # 2 ** exponent may be out of range where the result is not
    for part in (half, exponent - half):  # a power of two is just a biased exponent field
        result = result * maths.bits_as_float((part + 127) * (1 << 23))
    return result


def _tanh(x: Value) -> Number:
    # Drivers divide exponentials, which overflows for large x and cancels for small x.
    series = x * _polynomial(x * x, (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835))
    return where(abs(x) < 0.25, series, 1.0 - 2.0 / (maths.exp(2.0 * x) + 1.0))


def _erf(x: Value) -> Number:
    # Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7.
    t = 1.0 / (1.0 + 0.3275911 * abs(x))
    tail = _polynomial(t, (0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429))
    magnitude = 1.0 - tail * maths.exp(-(x * x))
    return where(x < 0, -magnitude, magnitude)


def _power(base: Value, exponent: Value) -> Number:
    at_zero = where(exponent < 0, math.inf, 0.0)
    magnitude = where(maths.equal(base, 0), at_zero, maths.exp(exponent * maths.log(abs(base))))
    whole = maths.equal(maths.floor(exponent), exponent)
    even = maths.equal(maths.floor(exponent * 0.5), exponent * 0.5)
    if_negative = where(whole, where(even, magnitude, -magnitude), math.nan)
    result = _keeping_nan(where(base < 0, if_negative, magnitude), abs(base) + abs(exponent))
    return where(maths.equal(exponent, 0), 1.0, result)


def _atan2(y: Value, x: Value) -> Number:
    # The built-in is undefined at the origin, and may be 4,096 units in the last place off.
    small, large = maths.minimum(abs(x), abs(y)), maths.maximum(abs(x), abs(y))
    ratio = where(maths.equal(large, 0), 0.0, small / large)
    # Halving the angle twice brings it under 0.2, where a short series is exact in float32.
    for _ in range(2):
        ratio = ratio / (1.0 + maths.sqrt(1.0 + ratio * ratio))
    angle = 4.0 * ratio * _polynomial(ratio * ratio, (1, -1 / 3, 1 / 5, -1 / 7, 1 / 9))
    angle = where(abs(x) < abs(y), math.pi / 2 - angle, angle)
    angle = where(maths.float_bits(x) < 0, math.pi - angle, angle)
    return _keeping_nan(where(maths.float_bits(y) < 0, -angle, angle), abs(x) + abs(y))


def _divide_integers(dividend: Value, divisor: Value) -> Number:
    magnitude = apply(Operation.DIVIDE_UNSIGNED, abs(dividend), abs(divisor))
    return where((dividend ^ divisor) < 0, -magnitude, magnitude)  # where the signs differ


Rewrites = dict[Operation, Callable[..., Value]]

FOR_IEEE_DIVISION: Rewrites = {
    Operation.DIVIDE_EXACTLY: truediv,
    Operation.FLOOR_DIVIDE: division.floor_divide,
}
FOR_LOOSE_DIVISION: Rewrites = FOR_IEEE_DIVISION | {Operation.DIVIDE_EXACTLY: division.divide}
FOR_PROCESSORS: Rewrites = FOR_IEEE_DIVISION | {
    Operation.EXP: _exp,
    Operation.TANH: _tanh,
    Operation.ERF: _erf,
}
FOR_SHADERS: Rewrites = FOR_LOOSE_DIVISION | {
    Operation.MAXIMUM: lambda a, b: _keeping_nan(where(a < b, b, a), a),
    Operation.MINIMUM: lambda a, b: _keeping_nan(where(b < a, b, a), a),
    Operation.TANH: _tanh,
    Operation.ERF: _erf,
    Operation.POWER: _power,
    Operation.FMOD: division.fmod,
    Operation.ATAN2: _atan2,
    Operation.DIVIDE_INTEGERS: _divide_integers,
}
