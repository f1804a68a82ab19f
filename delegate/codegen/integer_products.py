"""Dot products of 8-bit integers, in the widest instructions that a device has."""

from dataclasses import dataclass

from delegate.codegen.maths import multiply_add
from delegate.codegen.operations import DOT4, WIDEN, Operation
from delegate.codegen.scalars import INT32
from delegate.codegen.values import Value, apply, unify
from delegate.targets.target import IntegerProducts

NARROWEST = 4  # lanes: these instructions start at 128 bits
WORD = 4  # bytes in a lane


def multiply_add_small(products: IntegerProducts, a: Value, b: Value, total: Value) -> Value:
    """Computes `a * b + total`, for floats, or for integers `a` and `b` that fit 16 bits."""
    if total.type is INT32 and products.is_x86 and total.lanes >= NARROWEST:
        # It is faster than a 32-bit multiply. Clearing b's upper half makes the second product 0.
        return total + apply(Operation.DOT2_S16, a, b & 0xFFFF)
    result: Value = multiply_add(a, b, total)
    return result


@dataclass(frozen=True)
class Dot4:
    """The dot product of four source bytes and four weights, in each lane."""

    products: IntegerProducts
    signed_source: bool
    signed_weights: bool
    weight_zero: int = 0  # subtracted from each weight, which only widening can do
    symmetric: bool = False  # no weight is -128

    @property
    def widens(self) -> bool:
        """Whether it takes two 16-bit instructions, as the device has no 8-bit one."""
        return self.products is IntegerProducts.PMADDWD

    @property
    def splits(self) -> bool:
        """Whether it takes each vector of weights as Operation.SPLIT_DOT4_S8 does."""
        return self.products is IntegerProducts.SMULL

    def add(self, total: Value, source: Value, weights: Value) -> Value:
        total, source, weights = unify([total, source, weights])
        if self.splits:
            signed = Operation.SPLIT_DOT4_S7 if self.symmetric else Operation.SPLIT_DOT4_S8
            operation = signed if self.signed_source else Operation.SPLIT_DOT4_U8
            return apply(operation, total, source, weights)
        if not self.widens:
            return apply(DOT4[self.signed_source, self.signed_weights], total, source, weights)
        for odd in (False, True):
            a = apply(WIDEN[odd, self.signed_source], source, 0)
            b = apply(WIDEN[odd, self.signed_weights], weights, self.weight_zero)
            total += apply(Operation.DOT2_S16, a, b)
        return total
