"""Arithmetic, logic and comparisons."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.maths import Number, where
from delegate.codegen.scalars import Kind
from delegate.codegen.values import Value
from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.graph.interval import Interval
from delegate.lowering import integer_results, numerics
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import ANY, FLOAT, NUMERIC, REAL, Op, Signature, add_op, check_type, register
from delegate.ops.elementwise.base import Elementwise


class Formula(Elementwise):
    """An op with no parameters but a fused activation."""

    def __init__(self, function: Callable[..., Number], arity: int, types: Sequence[str]) -> None:
        self.function = function
        self.signature = replace(self.signature, types=types, arity=(arity, arity))

    def formula(self, node: Node, *operands: Number) -> Number:
        return self.function(*operands)


class Polynomial(Formula):
    """Its formula works on intervals too."""

    def bounds(self, node: Node, of: Callable[[Tensor], Interval]) -> Interval | None:
        # A fused activation moves a value towards zero.
        return Interval.around(self.function(*map(of, node.present_inputs)))


class Sum(Polynomial):
    """ADD and SUB, which keep 8-bit tensors in integers."""

    def in_kernel(self, k: TensorKernel, node: Node, stored: Sequence[Value]) -> Value:
        signs = self.function(1, 0), self.function(0, 1)
        total = integer_results.weighted_sum(node, stored, signs)
        return super().in_kernel(k, node, stored) if total is None else total


class Extreme(Formula):
    signature = Signature(FLOAT, same_quantization=True)

    def bounds(self, node: Node, of: Callable[[Tensor], Interval]) -> Interval | None:
        (a, b), pick = map(of, node.present_inputs), max if node.op == "MAXIMUM" else min
        return Interval(pick(a.low, b.low), pick(a.high, b.high))


class Division(Formula):
    """Fails on a zero divisor wherever the stock kernel does."""

    scratch_bindings = 1

    def bounds(self, node: Node, of: Callable[[Tensor], Interval]) -> Interval | None:
        dividend, divisor = map(of, node.present_inputs)
        if node.op == "FLOOR_MOD":
            return Interval.around(divisor)
        # The quotient is furthest from zero where the divisor is nearest, on either side.
        known = node.input(1).data
        values = np.array([max(divisor.low, -1), 1]) if known is None else known.astype(np.int64)
        sides = [side for side in (values[values < 0], values[values > 0]) if side.size]
        nearest = [int(side[abs(side).argmin()]) for side in sides]
        ends = [(end, by) for end in (dividend.low, dividend.high) for by in nearest]
        return Interval.around(*(Interval(end // by, -(-end // by)) for end, by in ends))

    def rejects_zero(self, node: Node) -> bool:
        return node.op == "FLOOR_DIV" or not node.output.dtype.startswith("float")

    def reference(self, node: Node, *values: Any) -> Array:
        require(not self.rejects_zero(node) or values[1].all(), f"{node} divides by zero")
        return super().reference(node, *values)

    def in_kernel(self, k: TensorKernel, node: Node, stored: Sequence[Value]) -> Value:
        constant = node.input(1).data
        if self.rejects_zero(node) and (constant is None or not constant.all()):
            lanes = map(stored[1].part, range(stored[1].lanes))
            any_zero = reduce(operator.or_, (maths.equal(lane, 0) for lane in lanes))
            k.status.fail_when(any_zero, f"{node} divides by zero")
        return super().in_kernel(k, node, stored)


class Comparison(Formula):
    def check(self, node: Node) -> None:
        self.check_types(node.present_inputs)
        check_type(node.output, ("bool",))
        # The stock kernels rescale in fixed point, and so break near-ties their own way.
        scales = {numerics.quantization_of(tensor) for tensor in node.present_inputs}
        require(len(scales) == 1, "its inputs must be quantized alike")


def _truncated_quotient(a: Number, b: Number) -> Number:
    # A zero divisor would trap on a processor, and so would the lowest integer over -1.
    risky = maths.equal(b, 0) | maths.equal(b, -1)
    return where(risky, a * b, maths.divide_integers(a, where(risky, 1, b)))


def _divide(a: Number, b: Number) -> Number:
    return _truncated_quotient(a, b) if maths.kind_of(a) is Kind.INT else maths.divide(a, b)


def _floor_divide(a: Number, b: Number) -> Number:
    if maths.kind_of(a) is Kind.FLOAT:
        return maths.floor_divide(a, b)
    quotient = _truncated_quotient(a, b)
    # The XOR is negative where the signs differ, which is where truncating rounded up.
    return where(((a ^ b) < 0) & ~maths.equal(quotient * b, a), quotient - 1, quotient)


def _floor_mod(a: Number, b: Number) -> Number:
    if maths.kind_of(a) is Kind.INT:
        return a - _floor_divide(a, b) * b
    rest = maths.fmod(a, b)
    return where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)


def _sign(x: Number) -> Number:
    one = 1.0 if maths.kind_of(x) is Kind.FLOAT else 1
    return where(x > 0, one, where(x < 0, -one, x))


def _square(x: Number) -> Number:
    return x * x


WHOLE = (*FLOAT, "int32", "int64")

_UNARY: dict[str, tuple[Callable[[Number], Number], Sequence[str]]] = {
    "CEIL": (maths.ceil, FLOAT),
    "FLOOR": (maths.floor, FLOAT),
    "LOGICAL_NOT": (lambda x: ~x, ("bool",)),
    "ROUND": (maths.round_even, FLOAT),
    "SIGN": (_sign, (*FLOAT, "int32")),
    "SQUARE": (_square, FLOAT),
}
_BINARY: dict[str, tuple[Callable[[Number, Number], Number], Sequence[str]]] = {
    "ATAN2": (maths.atan2, FLOAT),
    "BITWISE_XOR": (lambda a, b: a ^ b, ("int32",)),
    "LOGICAL_AND": (lambda a, b: a & b, ("bool",)),
    "LOGICAL_OR": (lambda a, b: a | b, ("bool",)),
    "PRELU": (lambda x, slope: where(x < 0, x * slope, x), REAL),
    "RIGHT_SHIFT": (lambda a, b: a >> maths.clamp(b, 0, 31), ("int32",)),
}
_ORDERINGS: dict[str, Callable[[Number, Number], Number]] = {
    "GREATER": lambda a, b: a > b,
    "GREATER_EQUAL": lambda a, b: a >= b,
    "LESS": lambda a, b: a < b,
    "LESS_EQUAL": lambda a, b: a <= b,
}

for _name, (_unary, _types) in _UNARY.items():
    add_op(_name, Formula(_unary, 1, _types))
for _name, (_binary, _types) in _BINARY.items():
    add_op(_name, Formula(_binary, 2, _types))
for _name, _binary in _ORDERINGS.items():
    add_op(_name, Comparison(_binary, 2, NUMERIC))
add_op("ADD", Sum(operator.add, 2, NUMERIC))
add_op("SUB", Sum(operator.sub, 2, NUMERIC))
add_op("MUL", Polynomial(operator.mul, 2, NUMERIC))
add_op("NEG", Polynomial(operator.neg, 1, WHOLE))
add_op("ABS", Polynomial(abs, 1, (*REAL, "int32")))
add_op("SQUARED_DIFFERENCE", Polynomial(lambda a, b: _square(a - b), 2, (*REAL, "int32")))
add_op("DIV", Division(_divide, 2, (*FLOAT, "int32")))
add_op("FLOOR_DIV", Division(_floor_divide, 2, (*FLOAT, "int32")))
add_op("FLOOR_MOD", Division(_floor_mod, 2, WHOLE))
add_op("EQUAL", Comparison(maths.equal, 2, ANY))
add_op("NOT_EQUAL", Comparison(lambda a, b: ~maths.equal(a, b), 2, ANY))
# With a NaN on either side, the stock kernels give the second input.
add_op("MAXIMUM", Extreme(lambda a, b: maths.maximum(b, a), 2, NUMERIC))
add_op("MINIMUM", Extreme(lambda a, b: maths.minimum(b, a), 2, NUMERIC))


@register("ADD_N")
class AddN(Op):
    signature = Signature(("float32", "int32"), (2, None))

    def shapes(self, node: Node) -> list[Shape]:
        shapes = {tensor.shape for tensor in node.present_inputs}
        require(len(shapes) == 1, "its inputs must have one shape")
        return list(shapes)

    def reference(self, node: Node, *values: Any) -> Array:
        return reduce(np.add, values)

    def lower(self, node: Node, lowering: Lowering) -> None:
        waiting, output = node.present_inputs, node.output
        at_once = lowering.target.limits.bindings - 2  # room for the output and the constants
        while waiting:
            terms, waiting = waiting[:at_once], waiting[at_once:]
            total = lowering.scratch(output.shape, output.dtype) if waiting else output
            with lowering.kernel() as k:
                for (at,), lanes in k.sweep((output.size,)):
                    first, *rest = (k.load(term, at, lanes) for term in terms)
                    k.write(total, at, sum(rest, first))
            waiting = [total, *waiting] if waiting else []
