"""Quantizes a layer's float inputs as they arrive, so that they meet its weights in integers.

With real = scale * (stored - zero) for a row or an image, and weights w,
sum(real * w) = scale * (sum(stored * w) - zero * sum(w)).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index, block_start, flatten
from delegate.codegen.permutations import across_lanes
from delegate.codegen.scalars import FLOAT32, INT32
from delegate.codegen.values import Value, literal
from delegate.graph import Array, Quantization, Shape, Tensor, derive
from delegate.kernels.operands import Operands
from delegate.kernels.reduce import rows
from delegate.kernels.reduce.axis import MAXIMUM, MINIMUM, SUM
from delegate.kernels.window import WindowAxis, locate
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div
from delegate.symbolic import lesser
from delegate.targets.target import Target

NARROWEST = 32  # in columns and in depth: for fewer, quantizing costs what integers would save
DEEPEST = 1 << 16  # a longer sum could overflow
OTHER_BINDINGS = 6  # the three of Quantized, the constants, the output and the status
STEPS = 255
SMALLEST_SCALE = 1e-36  # whose reciprocal is finite
PART = 8192  # elements of an image whose range one thread finds


class Quantized(NamedTuple):
    stored: Tensor
    scales: Tensor  # NaN for a row that is not finite
    zeros: Tensor


def may_quantize(target: Target, source: Tensor, weights: Tensor, depth: int, columns: int) -> bool:
    """Whether a layer's input is worth quantizing.

    The answer is the same whatever the rows, so that every length and signature shares the packed
    weights.
    """
    quantization = numerics.quantization_of(weights)
    if not quantization or source.dtype != "float32" or source.data is not None:
        return False
    return (
        not quantization.weight_only
        and target.limits.quantizes_dynamically
        and weights.data is not None
        and source.size != 0
        and NARROWEST <= min(columns, depth) <= depth <= DEEPEST
    )


def should_quantize(lowering: Lowering, operands: Operands, depth: int, columns: int) -> bool:
    """Whether that is also allowed, and its kernels have the bindings for it."""
    reads = sum(each.data is None for each in lowering.node.outside_inputs)
    return (
        may_quantize(lowering.target, operands.source, operands.weights, depth, columns)
        and lowering.precision.dynamic_quantization
        and reads + OTHER_BINDINGS <= lowering.target.limits.bindings
    )


def by_row(lowering: Lowering, given: Operands, depth: int, column_sums: Array) -> Operands:
    key, source = (Quantized, given.source, depth), given.source
    if key not in lowering.derived:  # a transformer's queries, keys and values share it
        quantized = _scratch(lowering, (source.size // depth, depth))
        lowering.launch(partial(_quantize_rows, source, quantized), *quantized, detail=Quantized)
        lowering.derived[key] = quantized
    return _Rescaled.of(given, lowering.derived[key], column_sums)


def by_image(lowering: Lowering, given: Operands, axes: Sequence[WindowAxis]) -> Operands:
    """Quantizes a convolution's input, with a scale for each image.

    The result has its padding, as the zero point differs between images.
    """
    source = given.source
    (count, *_, channels), size = source.shape, math.prod(source.shape[1:])
    shape = count, *(axis.size + sum(axis.margins) for axis in axes), channels
    quantized = _scratch(lowering, shape)
    ranges = lowering.scratch((count, ceil_div(size, PART), 3))

    def find_ranges(k: TensorKernel) -> None:
        length = lesser(PART, size)
        with k.grid(*ranges.shape[:2]) as (image, part):
            found = _range(k, source, image * size + block_start(part, length, size), length)
            for at, value in enumerate(found):
                k.write(ranges, flatten([image, part, at], ranges.shape), value)

    def choose_scales(k: TensorKernel) -> None:
        with k.grid(count) as (image,):
            _choose_scale(k, quantized, ranges, image)

    def quantize(k: TensorKernel) -> None:
        for (image, *place, channel), lanes in k.sweep(shape):
            unit = [WindowAxis(x.size, 1, 1, 1, x.before, 0) for x in axes]
            pixel, inside = locate(unit, image, place, [0] * len(axes))
            value = k.load_or(source, pixel * channels + channel, lanes, inside, 0.0)
            factor, zero = 1.0 / k.load(quantized.scales, image), k.load(quantized.zeros, image)
            at = flatten([image, *place, channel], shape)
            k.write(quantized.stored, at, maths.multiply_add(value, factor, zero))

    for build in find_ranges, choose_scales, quantize:
        lowering.launch(build, *quantized, ranges, detail=Quantized)
    return _Rescaled.of(given, quantized, derive.summed(given.weights.elements, (1, 2, 3)))


def _scratch(lowering: Lowering, shape: Shape) -> Quantized:
    signed = not lowering.target.limits.integer_products.is_x86
    stored = Tensor("int8" if signed else "uint8", shape, quantization=Quantization((1.0,), (0,)))
    return Quantized(stored, lowering.scratch(shape[:1]), lowering.scratch(shape[:1]))


def _range(k: TensorKernel, source: Tensor, start: Index, length: int) -> list[Value]:
    """Finds the least and the most of some elements, counting zero.

    A third result is zero, or NaN unless all are finite.
    """
    lanes, chains = rows.row_vectors(k, length)
    lows, highs, faults = (
        [k.variable(literal(0, FLOAT32, lanes)) for _ in range(chains)] for _ in range(3)
    )
    for column, _, chain, _ in rows.along_row(k, length):
        value = k.load(source, start + column, lanes)
        k.assign(lows[chain], maths.minimum(lows[chain], value))
        k.assign(highs[chain], maths.maximum(highs[chain], value))
        k.assign(faults[chain], maths.multiply_add(value, 0.0, faults[chain]))
    return [
        k.variable(across_lanes(how.combine, reduce(how.combine, parts)))
        for how, parts in ((MINIMUM, lows), (MAXIMUM, highs), (SUM, faults))
    ]


def _choose_scale(
    k: TensorKernel, quantized: Quantized, source: Tensor, row: Index
) -> tuple[Value, Value]:
    """Stores a row's scale and zero point. Returns the scale's reciprocal, and the zero point."""
    length = source.size // quantized.scales.size
    low, high, fault = _range(k, source, row * length, length)
    scale = k.variable(maths.maximum(high / STEPS - low / STEPS, SMALLEST_SCALE))
    factor = k.variable(1.0 / scale)
    zero = k.variable(maths.round_even(np.iinfo(quantized.stored.dtype).min - low * factor))
    k.write(quantized.scales, row, scale + fault)
    k.write(quantized.zeros, row, zero)
    return factor, zero


def _quantize_rows(source: Tensor, quantized: Quantized, k: TensorKernel) -> None:
    count, depth = quantized.stored.shape
    with k.grid(count) as (row,):
        factor, zero = _choose_scale(k, quantized, source, row)
        for column, lanes, _, _ in rows.along_row(k, depth):
            value = k.load(source, row * depth + column, lanes)
            k.write(quantized.stored, row * depth + column, maths.multiply_add(value, factor, zero))


@dataclass(frozen=True)
class _Rescaled(Operands):
    quantized: Quantized
    column_sums: Tensor

    @classmethod
    def of(cls, given: Operands, quantized: Quantized, column_sums: Array) -> "_Rescaled":
        sums = Tensor.constant(derive.converted(column_sums, np.float32).ravel())
        return cls(quantized.stored, given.weights, given.bias, given.output, quantized, sums)

    @property
    def tensors(self) -> list[Tensor]:
        return [*super().tensors, *self.quantized, self.column_sums]

    def initial(self, k: TensorKernel, position: Index, lanes: int) -> Value:
        return literal(0, INT32, lanes)

    def write(self, k: TensorKernel, position: Index, total: Value) -> None:
        def per_column(tensor: Tensor) -> Value:
            return k.load_broadcast(tensor, position, total.lanes, self.output.shape)

        assert self._factors
        _, scales, zeros = self.quantized
        row = position // (self.output.size // scales.size)
        zero, scale = k.load(zeros, row), k.load(scales, row)
        total = maths.multiply_add(per_column(self.column_sums), -zero, maths.to_float(total))
        bias = per_column(self.bias) if self.bias else 0.0
        real = maths.multiply_add(total * per_column(self._factors), scale, bias)
        k.write(self.output, position, real)
