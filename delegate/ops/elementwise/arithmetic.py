"""Arithmetic, logic and comparisons."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.maths import Number, where
from delegate.codegen.scalars import Kind
from delegate.codegen.values import Value
from delegate.errors import require
from delegate.graph import Array, Node, Shape
from delegate.lowering import integer_results, numerics
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import (
    ANY,
    FLOAT,
    NUMERIC,
    REAL,
    SIXTEEN_BIT,
    Op,
    Signature,
    add_op,
    check_type,
    register,
)
from delegate.ops.elementwise.base import Formula
from delegate.symbolic import same_shape


class AddOrSubtract(Formula):
    """ADD and SUB, which keep 8-bit tensors in integers."""

    def in_kernel(self, k: TensorKernel, node: Node, stored: Sequence[Value]) -> Value:
        signs = self.function(1, 0), self.function(0, 1)
        total = integer_results.weighted_sum(node, stored, signs)
        return super().in_kernel(k, node, stored) if total is None else total


class MinMax(Formula):
    signature = Signature(FLOAT, same_quantization=True)


class Division(Formula):
    """A division or a remainder, which fails on a zero divisor wherever the stock kernel does."""

    scratch_bindings = 1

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


def _squared_difference(a: Number, b: Number) -> Number:
    return _square(a - b)


add_op("ADD", AddOrSubtract(operator.add, 2, (*NUMERIC, *SIXTEEN_BIT)))
add_op("SUB", AddOrSubtract(operator.sub, 2, (*NUMERIC, *SIXTEEN_BIT)))
add_op("MUL", Formula(operator.mul, 2, (*NUMERIC, *SIXTEEN_BIT)))
add_op("NEG", Formula(operator.neg, 1, (*FLOAT, "int32", "int64", "float16")))
add_op("ABS", Formula(abs, 1, (*REAL, "int32", *SIXTEEN_BIT)))
add_op("SQUARE", Formula(_square, 1, (*FLOAT, "float16")))
add_op("SQUARED_DIFFERENCE", Formula(_squared_difference, 2, (*REAL, "int32", "float16")))
add_op("DIV", Division(_divide, 2, (*FLOAT, "int32", "float16")))
add_op("FLOOR_DIV", Division(_floor_divide, 2, (*FLOAT, "int32")))
add_op("FLOOR_MOD", Division(_floor_mod, 2, (*FLOAT, "int32", "int64")))
add_op("ATAN2", Formula(maths.atan2, 2, (*FLOAT, "float16")))
# In int16 the stock PRELU wraps around.
add_op("PRELU", Formula(lambda x, slope: where(x < 0, x * slope, x), 2, (*REAL, "float16")))
# With a NaN on either side, the stock kernels give the second input.
add_op("MAXIMUM", MinMax(lambda a, b: maths.maximum(b, a), 2, (*NUMERIC, *SIXTEEN_BIT)))
add_op("MINIMUM", MinMax(lambda a, b: maths.minimum(b, a), 2, (*NUMERIC, *SIXTEEN_BIT)))

add_op("CEIL", Formula(maths.ceil, 1, (*FLOAT, "float16")))
add_op("FLOOR", Formula(maths.floor, 1, (*FLOAT, "float16")))
add_op("ROUND", Formula(maths.round_even, 1, (*FLOAT, "float16")))
add_op("SIGN", Formula(_sign, 1, (*FLOAT, "int32")))

add_op("LOGICAL_NOT", Formula(operator.invert, 1, ("bool",)))
add_op("LOGICAL_AND", Formula(operator.and_, 2, ("bool",)))
add_op("LOGICAL_OR", Formula(operator.or_, 2, ("bool",)))
add_op("BITWISE_XOR", Formula(operator.xor, 2, ("int32",)))
add_op("RIGHT_SHIFT", Formula(lambda a, b: a >> maths.clamp(b, 0, 31), 2, ("int32",)))

add_op("GREATER", Comparison(operator.gt, 2, (*NUMERIC, *SIXTEEN_BIT)))
add_op("GREATER_EQUAL", Comparison(operator.ge, 2, (*NUMERIC, *SIXTEEN_BIT)))
add_op("LESS", Comparison(operator.lt, 2, (*NUMERIC, *SIXTEEN_BIT)))
add_op("LESS_EQUAL", Comparison(operator.le, 2, (*NUMERIC, *SIXTEEN_BIT)))
# In int16 the stock EQUAL and NOT_EQUAL ignore low bits.
add_op("EQUAL", Comparison(maths.equal, 2, (*ANY, "float16")))
add_op("NOT_EQUAL", Comparison(lambda a, b: ~maths.equal(a, b), 2, (*ANY, "float16")))


@register("ADD_N")
class AddN(Op):
    signature = Signature(("float32", "int32"), (2, None))

    def shapes(self, node: Node) -> list[Shape]:
        first, *others = (tensor.shape for tensor in node.present_inputs)
        require(all(same_shape(first, each) for each in others), "its inputs must have one shape")
        return [first]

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
