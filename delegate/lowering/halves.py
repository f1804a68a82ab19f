"""Rounds, loads and stores float16 by way of a float32's bits."""

import numpy as np

from delegate.codegen import maths
from delegate.codegen.maths import Number, bits_as_float, float_bits, where
from delegate.codegen.values import Value

ONE = 1 << 23  # in a float32's exponent
INFINITY, SIGN = 255 * ONE, -(2**31)
REBIAS = (127 - 15) * ONE
DROPPED_BITS = 13
HALF_INFINITY, HALF_NAN, HALF_SIGN = 0x7C00, 0x7E00, -(2**15)
SMALLEST_NORMAL, SMALLEST = 2.0**-14, 2.0**-24


def round_to_float16(value: Number) -> Number:
    """Rounds a float32 to the nearest float16.

    A fused result is never stored, and shaders may round a store in any direction.
    """
    if not isinstance(value, Value):
        return np.asarray(value).astype(np.float16)
    exponent = maths.clamp(float_bits(value) & INFINITY, (127 - 14) * ONE, (127 + 15) * ONE)
    step = exponent - 10 * ONE
    steps = value * bits_as_float(254 * ONE - step)  # over the step, exactly
    rounded = maths.round_even(steps) * bits_as_float(step)
    infinite = bits_as_float(float_bits(value) & SIGN | INFINITY)
    return where(abs(rounded) > float(np.finfo(np.float16).max), infinite, rounded)


def for_truncating(value: Number) -> Number:
    """Rounds a value to float16's digits, ahead of a store that would truncate it.

    Errors that all lean one way would add up.
    """
    return bits_as_float(float_bits(value) + (1 << DROPPED_BITS - 1) & -(1 << DROPPED_BITS))


def from_int16(stored: Value) -> Value:
    """Decodes float16 bits that were loaded as int16, for a device that cannot load float16."""
    magnitude = stored & ~HALF_SIGN
    raised = magnitude * (1 << DROPPED_BITS)
    bits = where(magnitude < HALF_INFINITY, raised + REBIAS, raised | INFINITY)
    bits = where(raised < ONE, float_bits(maths.to_float(magnitude) * SMALLEST), bits)
    value: Value = bits_as_float(bits | stored & SIGN)
    return value


def to_int16(rounded: Value) -> Value:
    """Encodes a rounded value as float16 bits, for a device that cannot store float16."""
    bits = float_bits(rounded) & ~SIGN
    stored = maths.minimum((bits - REBIAS) >> DROPPED_BITS, HALF_INFINITY)
    stored = where(abs(rounded) < SMALLEST_NORMAL, maths.to_int(abs(rounded) / SMALLEST), stored)
    signed: Value = where(bits > INFINITY, HALF_NAN, stored) | float_bits(rounded) >> 16 & HALF_SIGN
    return signed
