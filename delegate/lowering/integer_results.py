"""Finishes quantized results without going through floats."""

import math
from collections.abc import Sequence

import numpy as np

from delegate.codegen import maths
from delegate.codegen.maths import Number
from delegate.codegen.values import Value
from delegate.graph import Node
from delegate.lowering import numerics

FACTOR_BITS = 21  # which leaves room for two bytes' products, and for rounding
FACTORS = 2.0**-10, 2.0**8  # the range of the larger one


def stored_range(node: Node) -> tuple[int, int]:
    """The least and greatest element that a quantized output's type and activation allow."""
    low, high = numerics.finish(node, np.array([-np.inf, np.inf], np.float32))
    return int(low), int(high)


def weighted_sum(node: Node, stored: Sequence[Value], signs: Sequence[int]) -> Value | None:
    """The stored sum of two 8-bit inputs in fixed point, or None if their scales do not suit."""
    tensors = (*node.present_inputs, node.output)
    if any(each.dtype not in numerics.EIGHT_BIT for each in tensors):
        return None
    *scales, unit = (each.quantization.scales[0] for each in tensors if each.quantization)
    if not FACTORS[0] <= max(scales) / unit < FACTORS[1]:
        return None
    shift = FACTOR_BITS - math.frexp(max(scales) / unit)[1]
    factors = [
        sign * round(scale / unit * 2**shift) for sign, scale in zip(signs, scales, strict=True)
    ]
    zeros = map(numerics.zero_of, node.present_inputs)
    total: Number = rounding(shift) - sum(f * zero for f, zero in zip(factors, zeros, strict=True))
    for x, factor in zip(stored, factors, strict=True):
        total = maths.multiply_add(x, factor, total)
    result: Value = maths.clamp(
        (total >> shift) + numerics.zero_of(node.output), *stored_range(node)
    )
    return result


def rounding(shift: int) -> int:
    """The number to add before a right shift, so that it rounds. Ties go up, as in XNNPACK."""
    return 1 << shift - 1
