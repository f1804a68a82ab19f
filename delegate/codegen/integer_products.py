"""Sums of 8-bit products, in the widest instructions that a device has."""

from dataclasses import dataclass

from delegate.codegen.maths import multiply_add
from delegate.codegen.target import IntegerProducts
from delegate.codegen.values import Kind, Value, apply, unify

NARROWEST = 4  # lanes: these instructions start at 128 bits
WORD = 4  # bytes in a lane


def multiply_add_small(products: IntegerProducts, a: Value, b: Value, total: Value) -> Value:
    """`a * b + total`, for floats, or for integers `a` and `b` that fit 16 bits."""
    has_pairs = products in (IntegerProducts.PAIRS, IntegerProducts.MIXED_QUADS)
    if total.kind is Kind.INT and has_pairs and total.lanes >= NARROWEST:
        return total + apply("pair_products", a, b & 0xFFFF)  # the upper halves give zero
    result: Value = multiply_add(a, b, total)
    return result


@dataclass(frozen=True)
class Quads:
    """Multiplies words of four source bytes by words of four weights."""

    products: IntegerProducts
    signed_source: bool
    signed_weights: bool
    weight_zero: int = 0  # subtracted from each weight; only PAIRS can do that

    def add(self, total: Value, source: Value, weights: Value) -> Value:
        total, source, weights = unify([total, source, weights])
        if self.products is not IntegerProducts.PAIRS:
            signs = self.signed_source, self.signed_weights
            return Value("quad_products", Kind.INT, total.lanes, (total, source, weights), signs)
        for half in (0, 1):
            a = _widened(source, half, self.signed_source, 0)
            b = _widened(weights, half, self.signed_weights, self.weight_zero)
            total += apply("pair_products", a, b)
        return total


def _widened(words: Value, half: int, signed: bool, zero: int) -> Value:
    """The even or the odd bytes as 16-bit integers, less `zero`."""
    return Value("widen_bytes", Kind.INT, words.lanes, (words,), (half, signed, zero))
