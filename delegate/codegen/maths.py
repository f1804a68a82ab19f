"""Functions that work on kernel values and on NumPy arrays alike.

A formula written with them is both an op's kernel and its reference.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from delegate.codegen.operations import Operation
from delegate.codegen.scalars import FLOAT32, INT32, INT64, Kind
from delegate.codegen.values import Value, apply, convert, literal, unify
from delegate.symbolic import SymInt, is_fixed

Number = Any  # a kernel Value, a NumPy array or a Python number

# Floats from 2**23 to 2**24 lie 1 apart. So adding this to a small float rounds it to an integer,
# and the sum's bits less ROUNDER_BITS are that integer.
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000


def _function(operation: Operation, on_arrays: Callable[..., Any]) -> Callable[..., Any]:
    def function(*operands: Number) -> Number:
        if any(isinstance(operand, Value) for operand in operands):
            return apply(operation, *operands)
        return on_arrays(*operands)

    return function


floor = _function(Operation.FLOOR, np.floor)
ceil = _function(Operation.CEIL, np.ceil)
round_even = _function(Operation.ROUND_EVEN, np.rint)
sqrt = _function(Operation.SQRT, np.sqrt)
rsqrt = _function(Operation.RSQRT, lambda x: 1 / np.sqrt(x))
exp = _function(Operation.EXP, np.exp)
log = _function(Operation.LOG, np.log)
sin = _function(Operation.SIN, np.sin)
cos = _function(Operation.COS, np.cos)
tanh = _function(Operation.TANH, np.tanh)
erf = _function(Operation.ERF, np.vectorize(math.erf, otypes=[np.float32]))
power = _function(Operation.POWER, np.power)
# These three are exact, where the `/` operator may be a little off.
divide = _function(Operation.DIVIDE_EXACTLY, np.divide)
floor_divide = _function(
    Operation.FLOOR_DIVIDE, lambda a, b: np.floor(np.divide(a, b, dtype=np.float64))
)
fmod = _function(Operation.FMOD, np.fmod)
atan2 = _function(Operation.ATAN2, np.arctan2)
equal = _function(Operation.EQUAL, np.equal)
multiply_add = _function(Operation.MULTIPLY_ADD, lambda a, b, c: a * b + c)
float_bits = _function(Operation.FLOAT_BITS, lambda x: np.asarray(x, np.float32).view(np.int32))
bits_as_float = _function(Operation.BITS_AS_FLOAT, lambda x: np.asarray(x).view(np.float32))
maximum = _function(Operation.MAXIMUM, lambda a, b: np.where(a < b, b, a))
minimum = _function(Operation.MINIMUM, lambda a, b: np.where(b < a, b, a))
larger, smaller = _function(Operation.LARGER, np.fmax), _function(Operation.SMALLER, np.fmin)
divide_integers = _function(Operation.DIVIDE_INTEGERS, lambda a, b: (a - np.fmod(a, b)) // b)


def kind_of(x: Number) -> Kind:
    if isinstance(x, Value):
        return x.kind
    return {"f": Kind.FLOAT, "b": Kind.BOOL}.get(np.asarray(x).dtype.kind, Kind.INT)


def where(condition: Number, if_true: Number, if_false: Number) -> Number:
    if isinstance(condition, Value):
        return apply(Operation.SELECT, condition, if_true, if_false)
    if isinstance(condition, bool):
        arms = [if_true, if_false]
        if any(isinstance(arm, Value) for arm in arms):
            arms = unify(arms)
        return arms[0] if condition else arms[1]
    return np.where(condition, if_true, if_false)


def clamp(x: Number, low: Number, high: Number) -> Number:
    return minimum(maximum(x, low), high)


def reciprocal(count: int) -> Number:
    """One over a size, which a kernel has to work out unless the size is fixed."""
    return 1 / count if is_fixed(count) else 1.0 / to_float(count)


def to_float(x: Number) -> Number:
    if isinstance(x, SymInt):
        return literal(x, FLOAT32)
    if not isinstance(x, Value):
        return np.asarray(x).astype(np.float32, copy=False)
    if x.kind is Kind.BOOL:
        return where(x, 1.0, 0.0)
    return convert(x, FLOAT32)


def to_int(x: Number) -> Number:
    """Converts to int32, rounding towards zero."""
    if not isinstance(x, Value):
        return np.asarray(x).astype(np.int32, copy=False)
    if x.kind is Kind.BOOL:
        return where(x, 1, 0)
    return convert(x, INT32)


def to_int64(x: Number) -> Number:
    if not isinstance(x, Value):
        return np.asarray(x).astype(np.int64, copy=False)
    return convert(to_int(x) if x.kind is Kind.BOOL else x, INT64)


def shift_left(x: Number, count: Number) -> Number:
    """Shifts int32 values by the last five bits of a count, as processors do."""
    x, count = to_int(x), to_int(count) & 31
    if not isinstance(x, Value):
        return x << count
    factor = where(count < 31, apply(Operation.SHIFT_RIGHT, 1 << 30, 30 - count & 31), -(2**31))
    return apply(Operation.WRAPPING_MULTIPLY_ADD, x, factor, 0)


def sigmoid(x: Number) -> Number:
    return 1.0 / (1.0 + exp(-x))
