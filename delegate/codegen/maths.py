"""Functions that work on kernel values and on NumPy arrays alike.

A formula written with them is both an op's kernel and its reference.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from delegate.codegen.values import Kind, Value, apply, unify

Number = Any  # a kernel Value, a NumPy array or a Python number

# Adding this to a small float rounds it to an integer, which is then the sum's lowest bits.
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000


def _function(
    op: str, on_arrays: Callable[..., Any], kind: Kind | None = None
) -> Callable[..., Any]:
    def function(*operands: Number) -> Number:
        if any(isinstance(operand, Value) for operand in operands):
            return apply(op, *operands, kind=kind)
        return on_arrays(*operands)

    return function


floor = _function("floor", np.floor)
ceil = _function("ceil", np.ceil)
round_even = _function("round_even", np.rint)
sqrt = _function("sqrt", np.sqrt)
rsqrt = _function("rsqrt", lambda x: 1 / np.sqrt(x))
exp = _function("exp", np.exp)
log = _function("log", np.log)
sin = _function("sin", np.sin)
cos = _function("cos", np.cos)
tanh = _function("tanh", np.tanh)
erf = _function("erf", np.vectorize(math.erf, otypes=[np.float32]))
power = _function("power", np.power)
# These three are exact, where the `/` operator may be a little off.
divide = _function("divide_exactly", np.divide)
floor_divide = _function("floor_divide", lambda a, b: np.floor(np.divide(a, b, dtype=np.float64)))
fmod = _function("fmod", np.fmod)
atan2 = _function("atan2", np.arctan2)
equal = _function("equal", np.equal, Kind.BOOL)
multiply_add = _function("multiply_add", lambda a, b, c: a * b + c)
float_bits = _function("float_bits", lambda x: np.asarray(x, np.float32).view(np.int32), Kind.INT)
bits_as_float = _function("bits_as_float", lambda x: np.asarray(x).view(np.float32), Kind.FLOAT)
# These two give their first operand when either one is NaN.
maximum = _function("maximum", lambda a, b: np.where(a < b, b, a))
minimum = _function("minimum", lambda a, b: np.where(b < a, b, a))
# Rounds towards zero. The divisor must not be zero.
divide_integers = _function("divide_integers", lambda a, b: (a - np.fmod(a, b)) // b)


def kind_of(x: Number) -> Kind:
    if isinstance(x, Value):
        return x.kind
    return {"f": Kind.FLOAT, "b": Kind.BOOL}.get(np.asarray(x).dtype.kind, Kind.INT)


def where(condition: Number, if_true: Number, if_false: Number) -> Number:
    if isinstance(condition, Value):
        arms = unify([if_true, if_false], condition.lanes)
        return Value("select", arms[0].kind, arms[0].lanes, (condition, *arms))
    if isinstance(condition, bool):
        arms = [if_true, if_false]
        if any(isinstance(arm, Value) for arm in arms):
            arms = unify(arms)
        return arms[0] if condition else arms[1]
    return np.where(condition, if_true, if_false)


def clamp(x: Number, low: Number, high: Number) -> Number:
    return minimum(maximum(x, low), high)


def to_float(x: Number) -> Number:
    if not isinstance(x, Value):
        return np.asarray(x).astype(np.float32, copy=False)
    if x.kind is Kind.BOOL:
        return where(x, 1.0, 0.0)
    return x if x.kind is Kind.FLOAT else apply("convert", x, kind=Kind.FLOAT)


def to_int(x: Number) -> Number:
    """Rounds towards zero."""
    if not isinstance(x, Value):
        return np.asarray(x).astype(np.int32, copy=False)
    if x.kind is Kind.BOOL:
        return where(x, 1, 0)
    return x if x.kind is Kind.INT else apply("convert", x, kind=Kind.INT)


def sigmoid(x: Number) -> Number:
    return 1.0 / (1.0 + exp(-x))
