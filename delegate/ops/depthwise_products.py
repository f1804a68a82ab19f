"""The types in which a depthwise convolution multiplies and sums."""

import math

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.integer_products import multiply_add_small
from delegate.codegen.scalars import FLOAT16, INT16, INT32
from delegate.codegen.values import Value, convert, literal
from delegate.graph import Tensor
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.half_sums import Scaled, scales_for, sums_in_halves
from delegate.ops.weighted import Operands

MOST_HALF_TAPS = 32


class Products:
    """In the type of the sum."""

    def __init__(self, lowering: Lowering, operands: Operands) -> None:
        self.operands, self.weights = operands, operands.weights
        self.lanes, self._integers = (
            lowering.schedule.lanes,
            lowering.target.limits.integer_products,
        )

    def initial(self, k: TensorKernel, position: Index, lanes: int) -> Value:
        return self.operands.initial(k, position, lanes)

    def input(self, stored: Value) -> Value:
        return self.operands.centred(self.operands.source, stored)

    def weight(self, stored: Value) -> Value:
        return self.operands.centred(self.operands.weights, stored)

    def add(self, total: Value, value: Value, weight: Value) -> Value:
        return multiply_add_small(self._integers, value, weight, total)

    def write(self, k: TensorKernel, position: Index, total: Value) -> None:
        self.operands.write(k, position, total)


class _InHalves(Products):
    """A window is one run: see half_sums.py."""

    def __init__(self, lowering: Lowering, operands: Operands) -> None:
        data = operands.weights.elements
        scales = scales_for(abs(data).sum((0, 1, 2)))
        super().__init__(lowering, Scaled.of(operands, scales))
        self.weights = Tensor.constant((data / scales).astype(np.float16))
        self.lanes *= 1 + lowering.target.limits.wide_vectors

    def initial(self, k: TensorKernel, position: Index, lanes: int) -> Value:
        return literal(0, FLOAT16, lanes)

    def input(self, stored: Value) -> Value:
        return convert(stored, FLOAT16)

    weight = input

    def write(self, k: TensorKernel, position: Index, total: Value) -> None:
        super().write(k, position, maths.to_float(total))


class _Widening(Products):
    """Arm multiplies 16-bit integers into 32-bit sums faster than it multiplies 32-bit ones."""

    def __init__(self, lowering: Lowering, operands: Operands) -> None:
        super().__init__(lowering, operands)
        centred = operands.weights.elements.astype(np.int16) - numerics.zero_of(operands.weights)
        self.weights, self.lanes = Tensor.constant(centred), 2 * self.lanes

    def input(self, stored: Value) -> Value:
        return convert(stored, INT16) - numerics.zero_of(self.operands.source)

    def weight(self, stored: Value) -> Value:
        return convert(stored, INT16)

    def add(self, total: Value, value: Value, weight: Value) -> Value:
        return total + convert(value, INT32) * convert(weight, INT32)


def products_for(lowering: Lowering, operands: Operands) -> Products:
    weights, limits = operands.weights, lowering.target.limits
    taps, channels = math.prod(weights.shape[:3]), weights.shape[3]
    if taps <= MOST_HALF_TAPS and channels > 1 and sums_in_halves(lowering, operands):
        return _InHalves(lowering, operands)
    widens = limits.narrow_lanes and not limits.integer_products.is_x86
    if widens and operands.accumulator is INT32 and weights.data is not None:
        return _Widening(lowering, operands)
    products = Products(lowering, operands.suiting(lowering.schedule, lambda: 255 * taps))
    if weights.data is not None and weights.dtype == "float32":
        products.weights = lowering.weights(weights, weights.data, (3,))
    return products
