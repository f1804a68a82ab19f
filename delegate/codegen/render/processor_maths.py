"""Functions for which LLVM would call the C library once for each lane.

They take denormals to be flushed to zero, as they are while our kernels run.
"""

import math

from delegate.codegen import maths
from delegate.codegen.maths import Number, where
from delegate.codegen.render.portable_maths import polynomial
from delegate.codegen.scalars import FLOAT32, FLOAT64
from delegate.codegen.values import Value, convert

SIGN = -(2**31)
# Cody and Waite's reduction. Each part but the last has so few bits that its product with a number
# of half turns is exact, up to LARGEST_ANGLE.
PI_PARTS = 201 / 2**6, 507 / 2**19, 337 / 2**29, 267 / 2**41
LARGEST_ANGLE = 30_000.0
# Minimax fits: sin(x) / x in x squared up to pi / 2, and (log(1 + x) - x) over x squared.
SINE = 1.0, -0.166666592, 0.00833305653, -0.00019808846, 2.60402028e-06
LOGARITHM = (
    *(-0.5, 0.333339108, -0.250013373, 0.199630611),
    *(-0.165775756, 0.149147899, -0.142675747, 0.0870048525),
)


def sin(x: Value) -> Number:
    """The sine of an angle up to LARGEST_ANGLE."""
    shifted = maths.multiply_add(x, 1 / math.pi, maths.ROUNDER)
    return _sine_past(x, shifted - maths.ROUNDER, shifted)


def cos(x: Value) -> Number:
    """The cosine of an angle up to LARGEST_ANGLE, which is the sine a quarter turn later."""
    shifted = maths.multiply_add(x, 1 / math.pi, 0.5) + maths.ROUNDER
    return _sine_past(x, shifted - maths.ROUNDER - 0.5, shifted)


def _sine_past(x: Value, half_turns: Value, shifted: Value) -> Number:
    """The sine of what is left after some half turns, negated if `shifted` has an odd integer."""
    # The sine of math.pi is what that lacks of pi.
    for part in (*PI_PARTS, math.pi - sum(PI_PARTS) + math.sin(math.pi)):
        x = maths.multiply_add(half_turns, -part, x)
    x = maths.bits_as_float(maths.float_bits(x) ^ (maths.float_bits(shifted) * SIGN))
    return x * polynomial(x * x, SINE)


def _split(x: Value) -> tuple[Value, Value]:
    """An exponent, and a mantissa within a factor of the root of 2 from 1."""
    bits = maths.float_bits(x)
    above = bits - int(maths.float_bits(math.sqrt(0.5)))
    return above >> 23, maths.bits_as_float(bits - (above & -(1 << 23)))


def _logarithm_or_limit(x: Value, result: Value) -> Number:
    """A logarithm's `result` for positive finite numbers, and its limit or NaN for others."""
    result = where(x < math.inf, result, x)
    return where(x <= 0, where(x < 0, math.nan, -math.inf), result)


def log(x: Value) -> Number:
    exponent, mantissa = _split(x)
    rest = mantissa - 1.0
    result = maths.multiply_add(rest * rest, polynomial(rest, LOGARITHM), rest)
    return _logarithm_or_limit(x, maths.multiply_add(maths.to_float(exponent), math.log(2), result))


def power(base: Value, exponent: Value) -> Number:
    """Raises a base to an exponent.

    The exponent magnifies the logarithm's error, so that is taken in float64.
    """
    size = abs(base)
    octaves, mantissa = (convert(each, FLOAT64) for each in _split(size))
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = polynomial(ratio * ratio, [2 / (odd * math.log(2)) for odd in range(1, 13, 2)])
    # Zero and infinity get a logarithm that overflows with any exponent.
    ordinary, beyond = (size > 0) & (size < math.inf), where(size < 1, -math.inf, size)
    logarithm = where(
        ordinary, maths.multiply_add(ratio, series, octaves), convert(beyond, FLOAT64)
    )
    product = maths.clamp(logarithm * convert(exponent, FLOAT64), -160.0, 160.0)
    whole = (product + 1.5 * 2**52) - 1.5 * 2**52  # as with maths.ROUNDER
    powers = [math.log(2) ** order / math.factorial(order) for order in range(8)]
    result = polynomial(convert(product - whole, FLOAT32), powers)
    steps = maths.to_int(whole)
    for part in (steps >> 1, steps - (steps >> 1)):  # 2 ** steps may be out of range
        result = result * maths.bits_as_float((part + 127) * (1 << 23))
    result = where(maths.equal(size, 1) | maths.equal(exponent, 0), 1.0, result)
    # Every float from 2 ** 24 up is even.
    count = maths.to_int(maths.minimum(abs(exponent), 2.0**24))
    is_whole = maths.equal(maths.to_float(count), maths.minimum(abs(exponent), 2.0**24))
    sign = where(is_whole, maths.float_bits(base) & (count * SIGN), 0)
    result = maths.bits_as_float(maths.float_bits(result) | sign)
    return where((base < 0) & (base > -math.inf) & ~is_whole, math.nan, result)
