"""Activation functions, and the transcendental ones."""

import math
from collections.abc import Callable, Sequence

from delegate.codegen import maths
from delegate.codegen.maths import Number, where
from delegate.errors import require
from delegate.graph import Node
from delegate.graph.params import GeluParams, LeakyReluParams
from delegate.ops.base import FLOAT, REAL, Signature, add_op, register
from delegate.ops.elementwise.arithmetic import Formula
from delegate.ops.elementwise.base import Elementwise

MOST_FACTORS = 16  # of a power that is multiplied out, as each one adds its rounding

_UNARY: dict[str, tuple[Callable[[Number], Number], Sequence[str]]] = {
    "COS": (maths.cos, FLOAT),
    "ELU": (lambda x: where(x < 0, maths.exp(x) - 1.0, x), REAL),
    "EXP": (maths.exp, REAL),
    "HARD_SWISH": (lambda x: x * maths.clamp(x * (1 / 6) + 0.5, 0, 1), REAL),
    "LOG": (maths.log, REAL),
    "LOGISTIC": (maths.sigmoid, REAL),
    "RELU": (lambda x: maths.maximum(x, 0), REAL),
    "RELU6": (lambda x: maths.clamp(x, 0, 6), REAL),
    "RELU_0_TO_1": (lambda x: maths.clamp(x, 0, 1), REAL),
    "RELU_N1_TO_1": (lambda x: maths.clamp(x, -1, 1), REAL),
    "RSQRT": (maths.rsqrt, REAL),
    "SIN": (maths.sin, FLOAT),
    "SQRT": (maths.sqrt, REAL),
    "TANH": (maths.tanh, REAL),
}

for _name, (_unary, _types) in _UNARY.items():
    add_op(_name, Formula(_unary, 1, _types))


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
    """By repeated squaring."""
    if count == 1:
        return x
    root = _product(x, count // 2)
    return root * root * x if count % 2 else root * root


@register("LEAKY_RELU")
class LeakyRelu(Elementwise):
    signature = Signature(REAL)

    def check(self, node: Node) -> None:
        super().check(node)
        fits = node.output.dtype == "float32" or abs(node.params_as(LeakyReluParams).alpha) < 2**16
        require(fits, "its alpha would overflow the stock kernel's 8-bit arithmetic")

    def formula(self, node: Node, *operands: Number) -> Number:
        (x,) = operands
        return where(x < 0, x * node.params_as(LeakyReluParams).alpha, x)


@register("GELU")
class Gelu(Elementwise):
    signature = Signature(REAL)

    def formula(self, node: Node, *operands: Number) -> Number:
        (x,) = operands
        if node.params_as(GeluParams).approximate:
            return x * maths.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
        return 0.5 * x * (1.0 + maths.erf(x * math.sqrt(0.5)))
