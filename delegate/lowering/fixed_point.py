"""The integer arithmetic of the stock kernels, to the last bit and within 32 bits.

A recurrent state is fed back, so a result that is one step off would not stay one step off.
"""

import math

import numpy as np

from delegate.codegen import maths
from delegate.codegen.maths import Number, where
from delegate.codegen.operations import Operation
from delegate.codegen.values import Value, apply

FRACTION_BITS = 15  # of an LSTM's gate, which lies between -1 and 1
ONE = (1 << FRACTION_BITS) - 1  # as near as 16 bits come


def saturate(x: Number, dtype: str) -> Number:
    limits = np.iinfo(dtype)
    return maths.clamp(x, int(limits.min), int(limits.max))


def wrapping_multiply_add(a: Number, b: Number, c: Number) -> Number:
    if isinstance(a, Value):
        return apply(Operation.WRAPPING_MULTIPLY_ADD, a, b, c)
    return (np.asarray(a, np.int64) * b + c).astype(np.int32)


def shift_right(x: Number, bits: int) -> Number:
    """Divides by a power of two, rounding to the nearest, and ties away from zero."""
    if not bits:
        return x
    mask = (1 << bits) - 1
    return (x >> bits) + where((x & mask) + (x >> 31) > mask >> 1, 1, 0)


def rescale(x: Number, factor: float) -> Number:
    """Multiplies any int32 by a factor that is cut to 31 bits.

    Like the stock kernels, it rounds twice.
    """
    fraction, exponent = math.frexp(factor)
    multiplier = math.floor(fraction * 2**31 + 0.5)
    if multiplier == 2**31:
        multiplier, exponent = multiplier // 2, exponent + 1
    if not -31 <= exponent <= 30:
        return x * 0
    if exponent > 0:
        x = wrapping_multiply_add(x, 1 << exponent, 0)
    # Long multiplication, in halves whose products all fit.
    high, low = divmod(multiplier + 0x8000, 0x10000)
    low -= 0x8000
    upper, lower = x >> 16, x & 0xFFFF
    middle = lower * high + (lower * low >> 16)
    carry = (upper * low + (middle & 0x7FFF) + 0x4000) >> 15
    return shift_right(upper * (2 * high) + ((middle >> 15) + carry), max(-exponent, 0))


def logistic(x: Number, integer_bits: int) -> Number:
    upper = maths.minimum(_reciprocal(_exp(-abs(x), integer_bits)) * 2, ONE)
    return where(x < 0, ONE - upper, where(x > 0, upper, _fixed(0.5)))


def tanh(x: Number, integer_bits: int) -> Number:
    # Reading the same bits with one more integer bit doubles them.
    halved = _reciprocal(_exp(-abs(x), integer_bits + 1)) - _fixed(1, 2)
    magnitude = maths.minimum(halved * 4, ONE)
    return where(x < 0, -magnitude, where(x > 0, magnitude, 0))


def _fixed(number: float, integer_bits: int = 0) -> int:
    return round(number * 2 ** (FRACTION_BITS - integer_bits))


def _times(a: Number, b: Number) -> Number:
    return (a * b + _fixed(0.5)) >> FRACTION_BITS


def _exp(x: Number, integer_bits: int) -> Number:
    """The exponential of a negative number.

    It takes a series within a quarter, and a factor for each bit above that.
    """
    quarter = _fixed(0.25, integer_bits)
    part = (x & quarter - 1) - quarter
    offset, centre = part * (1 << integer_bits) + _fixed(1 / 8), _fixed(math.exp(-1 / 8))
    square = _times(offset, offset)
    tail = _times(shift_right(_times(square, square), 2) + _times(square, offset), _fixed(1 / 3))
    result = maths.minimum(_times(offset + shift_right(tail + square, 1), centre) + centre, ONE)
    whole = part - x
    for power in range(-2, min(integer_bits, 5)):
        factor = _fixed(math.exp(-(2.0**power)))
        result = where(
            (whole & _fixed(2.0**power, integer_bits)) > 0, _times(result, factor), result
        )
    return where(x < _fixed(-32, integer_bits), 0, result) if integer_bits > 5 else result


def _reciprocal(x: Number) -> Number:
    """Computes 2 / (1 + x) with two integer bits, by Newton's method."""
    half = (x + ONE + 1) >> 1
    result = _times(half, _fixed(-32 / 17, 2)) + _fixed(48 / 17, 2)
    for _ in range(3):
        result = result + _times(result, _fixed(1, 2) - _times(half, result)) * 4
    return result
