"""Functions made of simpler ones, for languages that lack them, leave them undefined where
TFLite defines them, or call a library for each lane."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import truediv

from delegate.codegen import maths
from delegate.codegen.maths import Number, where
from delegate.codegen.operations import Operation
from delegate.codegen.render import division
from delegate.codegen.scalars import Kind
from delegate.codegen.values import Apply, Literal, Splat, Value, apply

# Minimax fits, good to 1e-7 or better. The first is for half of ln 2 on either side of zero.
EXPONENTIAL = 1.0, 0.999999707, 0.499991491, 0.166676365, 0.0418979821, 0.00829031554
# These are f(x) / x, as a numerator and a denominator in x squared.
TANH = (
    (1.0, 0.133839752, 0.00349899006, 2.0661163e-05, 1.34196827e-08),
    (1.0, 0.467172967, 0.0258901835, 0.000329102851, 7.80467268e-07),
)
ERF = (
    (1.12837915, 0.189668693, 0.0526683127, 0.00373842207, 0.000285063163, 2.06644863e-06),
    (1.0, 0.501422284, 0.113819715, 0.0149144291, 0.00115739326, 3.82698174e-05),
)


def polynomial(x: Value, coefficients: Sequence[float]) -> Number:
    """Coefficients run from the constant term upwards."""
    result: Number = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = maths.multiply_add(x, result, coefficient)
    return result


def _keeping_nan(result: Number, x: Value) -> Number:
    """Gives NaN where the operand is NaN.

    A shader compiler may assume that no float is NaN, but cannot ignore its bits.
    """
    if x.kind is not Kind.FLOAT:
        return result
    # Without its sign, only a NaN has larger bits than infinity.
    return where((maths.float_bits(x) & 0x7FFFFFFF) > 0x7F800000, x, result)


def _extreme(operation: Operation, a: Value, b: Value) -> Number:
    """A minimum or a maximum that keeps NaN.

    A clamp is NaN only where its operand is, so one test serves both its limits.
    """
    origin = a
    if operation is Operation.SMALLER and isinstance(a, Apply) and a.operation is Operation.MAXIMUM:
        origin, a = a.args[0], maths.larger(*a.args)
    if b.kind is Kind.FLOAT and not isinstance(b.args[0] if isinstance(b, Splat) else b, Literal):
        return _keeping_nan(where(a < b if operation is Operation.LARGER else b < a, b, a), origin)
    return _keeping_nan(apply(operation, a, b), origin)


def _exp(x: Value) -> Number:
    """The exponential function. A result under 1.7e-38, which is all but denormal, is zero."""
    x = maths.clamp(x, -87.5, 89.0)  # past these the result is 0 or infinite anyway
    # It is twice the polynomial times 2 ** (power - 1), since 2 ** 128 is out of range.
    rounder = maths.ROUNDER + 126  # the sum's low bits are then that factor's exponent field
    shifted = maths.multiply_add(x, math.log2(math.e), rounder)
    power = shifted - rounder
    # The first part of ln 2 has few enough bits for its product to be exact.
    rest = maths.multiply_add(power, -355 / 512, x)
    rest = maths.multiply_add(power, 355 / 512 - math.log(2), rest)
    field = apply(Operation.WRAPPING_MULTIPLY_ADD, maths.float_bits(shifted), 1 << 23, 0)
    return polynomial(rest, [2 * each for each in EXPONENTIAL]) * maths.bits_as_float(field)


def _sigmoidal(x: Value, limit: float, top: Sequence[float], bottom: Sequence[float]) -> Number:
    """An odd rational function, which has passed 1 by the limit."""
    x = maths.clamp(x, -limit, limit)
    square = x * x
    return maths.clamp(x * polynomial(square, top) / polynomial(square, bottom), -1.0, 1.0)


def _tanh(x: Value) -> Number:
    # Drivers divide exponentials, which overflows for large x and cancels for small x.
    return _sigmoidal(x, 11.0, *TANH)


def _erf(x: Value) -> Number:
    return _sigmoidal(x, 4.5, *ERF)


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
    angle = 4.0 * ratio * polynomial(ratio * ratio, (1, -1 / 3, 1 / 5, -1 / 7, 1 / 9))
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
    Operation.LARGER: maths.maximum,
    Operation.SMALLER: maths.minimum,
    Operation.EXP: _exp,
    Operation.TANH: _tanh,
    Operation.ERF: _erf,
}
FOR_SHADERS: Rewrites = FOR_LOOSE_DIVISION | {
    Operation.MAXIMUM: partial(_extreme, Operation.LARGER),
    Operation.MINIMUM: partial(_extreme, Operation.SMALLER),
    Operation.TANH: _tanh,
    Operation.ERF: _erf,
    Operation.POWER: _power,
    Operation.FMOD: division.fmod,
    Operation.ATAN2: _atan2,
    Operation.DIVIDE_INTEGERS: _divide_integers,
}
