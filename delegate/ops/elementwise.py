"""Ops that are a formula of one element of each input. The formula is kernel and reference."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from delegate import numerics
from delegate.codegen import maths
from delegate.codegen.index import flatten
from delegate.codegen.maths import Number, where
from delegate.codegen.values import Kind, Value
from delegate.errors import require
from delegate.graph import Array, Node, Shape
from delegate.lowering.context import Lowering, uniform_run
from delegate.ops.base import ANY, FLOAT, NUMERIC, REAL, Op, add_op, check_type, register


class Elementwise(Op):
    def formula(self, node: Node, *operands: Number) -> Number:
        raise NotImplementedError

    def shapes(self, node: Node) -> list[Shape]:
        return [np.broadcast_shapes(*(tensor.shape for tensor in node.present_inputs))]

    def reference(self, node: Node, *values: Any) -> Array:
        return np.broadcast_to(self.formula(node, *values), node.output.shape)

    def in_kernel(self, node: Node, stored: Sequence[Value]) -> Value:
        operands = stored
        if self.reads_real_numbers:
            operands = list(map(numerics.decode, node.present_inputs, stored))
        result: Value = numerics.finish(node, self.formula(node, *operands))
        return result

    def lower(self, node: Node, lowering: Lowering) -> None:
        output = node.output
        operands = [tensor for member in (node, *node.tail) for tensor in member.present_inputs]
        run = min(uniform_run(output.shape, tensor.shape) for tensor in operands)
        runs = (output.size // run, run)
        with lowering.kernel() as k:
            for coordinates, lanes in k.sweep(runs):
                at = flatten(coordinates, runs)
                stored = [k.load_broadcast(x, at, lanes, output.shape) for x in node.present_inputs]
                k.write_finished(output, at, self.in_kernel(node, stored))


class Formula(Elementwise):
    """An op with no parameters but a fused activation."""

    def __init__(self, function: Callable[..., Number], arity: int, types: Sequence[str]) -> None:
        self.function, self.arity, self.types = function, (arity, arity), types

    def formula(self, node: Node, *operands: Number) -> Number:
        return self.function(*operands)


class Extreme(Formula):
    keeps_quantization = True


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
    return _truncated_quotient(a, b) if maths.kind_of(a) is Kind.INT else a / b


def _floor_divide(a: Number, b: Number) -> Number:
    if maths.kind_of(a) is Kind.FLOAT:
        return maths.floor(a / b)
    quotient = _truncated_quotient(a, b)
    return where(((a ^ b) < 0) & ~maths.equal(quotient * b, a), quotient - 1, quotient)


def _floor_mod(a: Number, b: Number) -> Number:
    if maths.kind_of(a) is Kind.INT:
        return a - _floor_divide(a, b) * b
    rest = maths.fmod(a, b)
    return where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)


def _sign(x: Number) -> Number:
    one = 1.0 if maths.kind_of(x) is Kind.FLOAT else 1
    return where(x > 0, one, where(x < 0, -one, one - one))


def _square(x: Number) -> Number:
    return x * x


WHOLE = (*FLOAT, "int32", "int64")

_UNARY: dict[str, tuple[Callable[[Number], Number], Sequence[str]]] = {
    "ABS": (abs, (*REAL, "int32")),
    "CEIL": (maths.ceil, FLOAT),
    "COS": (maths.cos, FLOAT),
    "ELU": (lambda x: where(x < 0, maths.exp(x) - 1.0, x), REAL),
    "EXP": (maths.exp, REAL),
    "FLOOR": (maths.floor, FLOAT),
    "HARD_SWISH": (lambda x: x * maths.clamp(x * (1 / 6) + 0.5, 0, 1), REAL),
    "LOG": (maths.log, REAL),
    "LOGICAL_NOT": (lambda x: ~x, ("bool",)),
    "LOGISTIC": (maths.sigmoid, REAL),
    "NEG": (lambda x: -x, WHOLE),
    "RELU": (lambda x: maths.maximum(x, 0), REAL),
    "RELU6": (lambda x: maths.clamp(x, 0, 6), REAL),
    "RELU_0_TO_1": (lambda x: maths.clamp(x, 0, 1), REAL),
    "RELU_N1_TO_1": (lambda x: maths.clamp(x, -1, 1), REAL),
    "ROUND": (maths.round_even, FLOAT),
    "RSQRT": (maths.rsqrt, REAL),
    "SIGN": (_sign, (*FLOAT, "int32")),
    "SIN": (maths.sin, FLOAT),
    "SQRT": (maths.sqrt, REAL),
    "SQUARE": (_square, FLOAT),
    "TANH": (maths.tanh, REAL),
}
_BINARY: dict[str, tuple[Callable[[Number, Number], Number], Sequence[str]]] = {
    "ADD": (lambda a, b: a + b, NUMERIC),
    "ATAN2": (maths.atan2, FLOAT),
    "BITWISE_XOR": (lambda a, b: a ^ b, ("int32",)),
    "DIV": (_divide, (*FLOAT, "int32")),
    "FLOOR_DIV": (_floor_divide, (*FLOAT, "int32")),
    "FLOOR_MOD": (_floor_mod, WHOLE),
    "LOGICAL_AND": (lambda a, b: a & b, ("bool",)),
    "LOGICAL_OR": (lambda a, b: a | b, ("bool",)),
    "MUL": (lambda a, b: a * b, NUMERIC),
    "POW": (maths.power, FLOAT),
    "PRELU": (lambda x, slope: where(x < 0, x * slope, x), REAL),
    "RIGHT_SHIFT": (lambda a, b: a >> maths.clamp(b, 0, 31), ("int32",)),
    "SQUARED_DIFFERENCE": (lambda a, b: _square(a - b), (*REAL, "int32")),
    "SUB": (lambda a, b: a - b, NUMERIC),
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
add_op("EQUAL", Comparison(maths.equal, 2, ANY))
add_op("NOT_EQUAL", Comparison(lambda a, b: ~maths.equal(a, b), 2, ANY))
add_op("MAXIMUM", Extreme(maths.maximum, 2, NUMERIC))
add_op("MINIMUM", Extreme(maths.minimum, 2, NUMERIC))


@register("LEAKY_RELU")
class LeakyRelu(Elementwise):
    types = REAL

    def formula(self, node: Node, *operands: Number) -> Number:
        (x,) = operands
        return where(x < 0, x * node.params["alpha"], x)


@register("GELU")
class Gelu(Elementwise):
    types = REAL

    def formula(self, node: Node, *operands: Number) -> Number:
        (x,) = operands
        if node.params["approximate"]:
            return x * maths.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
        return 0.5 * x * (1.0 + maths.erf(x * math.sqrt(0.5)))


@register("SELECT_V2")
class Select(Elementwise):
    types = ANY
    arity = (3, 3)
    keeps_quantization = True

    def check(self, node: Node) -> None:
        check_type(node.input(0), ("bool",))
        super().check(node)

    def data_inputs(self, node: Node) -> list[Any]:
        return list(node.inputs[1:])

    def formula(self, node: Node, *operands: Number) -> Number:
        return where(*operands)


@register("SELECT")
class SelectRows(Op):
    """The older form, whose condition may pick whole rows by the first axis."""

    types = ANY
    arity = (3, 3)
    reads_real_numbers = False

    def check(self, node: Node) -> None:
        check_type(node.input(0), ("bool",))
        self.check_types([node.input(1), node.input(2), node.output])

    def shapes(self, node: Node) -> list[Shape]:
        condition, if_true, if_false = node.present_inputs
        if condition.size == if_true.size == if_false.size == 1:
            return [node.output.shape if node.output.size == 1 else if_true.shape]
        require(if_true.shape == if_false.shape, "its two choices differ in shape")
        fits = condition.shape in (if_true.shape, if_true.shape[:1], ())
        require(fits, "its condition must match the choices, or their first axis")
        return [if_true.shape]

    def reference(self, node: Node, *values: Any) -> Array:
        condition, if_true, if_false = (value.reshape(values[0].size, -1) for value in values)
        return np.where(condition, if_true, if_false)

    def lower(self, node: Node, lowering: Lowering) -> None:
        condition, *choices = node.present_inputs
        size = node.output.size
        per_element = condition.size == size
        rows = (1, size) if per_element else (condition.size, size // condition.size)
        with lowering.kernel() as k:
            for coordinates, lanes in k.sweep(rows):
                at = flatten(coordinates, rows)
                flag_at = (at, lanes) if per_element else (coordinates[0], 1)
                arms = [k.load(choice, at, lanes) for choice in choices]
                k.write(node.output, at, where(k.load_real(condition, *flag_at), *arms))


@register("ADD_N")
class AddN(Op):
    types = (*FLOAT, "int32")
    arity = (2, None)

    def shapes(self, node: Node) -> list[Shape]:
        shapes = {tensor.shape for tensor in node.present_inputs}
        require(len(shapes) == 1, "its inputs must have one shape")
        return list(shapes)

    def reference(self, node: Node, *values: Any) -> Array:
        return reduce(np.add, values)  # type: ignore[no-any-return]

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
