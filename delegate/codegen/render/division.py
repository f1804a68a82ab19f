"""Float division and remainders that are exact on any GPU.

A GPU may divide 2.5 units in the last place off, so that 41 / 41 falls short of 1. Its compiler may
also regroup float arithmetic. So a float quotient is only an estimate here, which integer
arithmetic on the 24-bit mantissas corrects.
"""

import math
from typing import NamedTuple

from delegate.codegen import maths
from delegate.codegen.maths import Number, to_float, to_int, where
from delegate.codegen.operations import Operation
from delegate.codegen.values import Value, apply

ONE = 1 << 23  # the mantissa of 1.0, and the lowest bit of the exponent
BIAS, INFINITE = 127, 255  # exponents, as they are stored
SIGN = -(2**31)


class _Parts(NamedTuple):
    exponent: Value
    mantissa: Value  # with its leading 1

    @classmethod
    def of(cls, x: Value) -> "_Parts":
        bits = maths.float_bits(x)
        return cls((bits >> 23) & 255, (bits & (ONE - 1)) + ONE)


def divide(a: Value, b: Value) -> Number:
    """The correctly rounded quotient, unless an operand or the result is denormal."""
    return _quotient(a, b)[0]


def floor_divide(a: Value, b: Value) -> Number:
    """The floor of the true quotient, which may have been rounded up to a whole number."""
    quotient, rounded_up = _quotient(a, b)
    whole = maths.floor(quotient)
    return where(rounded_up & maths.equal(whole, quotient), whole - 1.0, whole)


def fmod(a: Value, b: Value) -> Number:
    """The exact remainder.

    With mantissas m and n, and exponents that differ by d, it is m * 2**d modulo n.
    """
    top, bottom = _Parts.of(a), _Parts.of(b)
    distance, modulus = maths.maximum(top.exponent - bottom.exponent, 0), bottom.mantissa
    # The high four bits of d give a small power of two. Each low bit squares it, and may double it.
    power = to_int(_power_of_two((distance >> 4) + BIAS))
    for bit in (3, 2, 1, 0):
        _, power = _divide_product(power, power * (((distance >> bit) & 1) + 1), modulus)
    _, rest = _divide_product(top.mantissa, power, modulus)
    rest = where(rest < 0, rest + modulus, rest)
    magnitude = to_float(rest) * (1 / ONE) * _power_of_two(bottom.exponent)
    result = maths.bits_as_float(maths.float_bits(magnitude) ^ (maths.float_bits(a) & SIGN))
    is_nan = (maths.float_bits(b) & ~SIGN) > INFINITE * ONE
    undefined = (top.exponent >= INFINITE) | (bottom.exponent < 1) | is_nan
    return where(undefined, math.nan, where(top.exponent < bottom.exponent, a, result))


def _quotient(a: Value, b: Value) -> tuple[Number, Number]:
    """The rounded quotient, and whether it lies above the true one."""
    top, bottom = _Parts.of(a), _Parts.of(b)
    smaller = to_int(top.mantissa < bottom.mantissa)  # doubling it then gives a full 24 bits
    mantissa, rest = _divide_product(top.mantissa * (smaller + 1), ONE, bottom.mantissa)
    # The estimate may have fallen on the wrong side of a half. It is never exactly one.
    step = to_int(rest * 2 > bottom.mantissa) - to_int(rest * -2 > bottom.mantissa)
    mantissa, rest = mantissa + step, rest - step * bottom.mantissa
    exponent = top.exponent - bottom.exponent - smaller + BIAS
    sign = (maths.float_bits(a) ^ maths.float_bits(b)) & SIGN
    # The mantissa's leading 1 adds one to the exponent.
    bits = (maths.clamp(exponent, 1, INFINITE - 1) - 1) * ONE + mantissa
    finite = _is_normal(top.exponent) & _is_normal(bottom.exponent)
    ordinary = finite & _is_normal(exponent)
    quotient = where(ordinary, maths.bits_as_float(bits ^ sign), a / b)
    excess = where(ordinary, -rest, to_int(finite & (exponent < 1)) * -1)  # of the magnitude
    return quotient, where(sign < 0, -excess, excess) > 0


def _divide_product(x: Value, y: Number, divisor: Value) -> tuple[Value, Value]:
    """x * y / divisor to about the nearest integer, and the exact remainder, of either sign.

    The product overflows, but the remainder is small, so the low 32 bits are all that count.
    """
    times = to_int(to_float(x) * (to_float(y) if isinstance(y, Value) else y) / to_float(divisor))
    rest = apply(Operation.WRAPPING_MULTIPLY_ADD, x, y, 0)
    rest = apply(Operation.WRAPPING_MULTIPLY_ADD, times, -divisor, rest)
    more = to_int(maths.round_even(to_float(rest) / to_float(divisor)))
    return times + more, rest - more * divisor


def _power_of_two(exponent: Value) -> Number:
    return maths.bits_as_float(exponent * ONE)


def _is_normal(exponent: Value) -> Number:
    return (exponent > 0) & (exponent < INFINITE)
