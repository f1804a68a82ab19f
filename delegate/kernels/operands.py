"""The tensors of a sum of products, with their zero points and scales.

Float inputs sum in float32, also over int8 weights. 8-bit inputs sum exactly. The sums of int16
inputs can pass 32 bits, so they end as float32 too.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.scalars import FLOAT32, INT32, ScalarType
from delegate.codegen.values import Value, literal
from delegate.graph import Array, Tensor, derive
from delegate.lowering import numerics
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.process.forking import cached_property
from delegate.symbolic import surely_less
from delegate.targets.target import IntegerProducts, Schedule

ARM_PRODUCTS = (IntegerProducts.SMULL, IntegerProducts.SDOT, IntegerProducts.I8MM)


@dataclass(frozen=True)
class Operands:
    """A layer's input, weights, bias and output, and how its sums start and are stored."""

    source: Tensor
    weights: Tensor
    bias: Tensor | None
    output: Tensor
    in_floats: bool = field(default=False, kw_only=True)  # though its source has 8 bits

    @property
    def is_quantized(self) -> bool:
        return self.source.dtype in numerics.QUANTIZED

    @property
    def accumulator(self) -> ScalarType:
        return INT32 if self.source.dtype in numerics.EIGHT_BIT and not self.in_floats else FLOAT32

    def suiting(self, schedule: Schedule, heaviest: Callable[[], int]) -> "Operands":
        """Switches 8-bit sums to floats, where those are faster and still exact.

        A GPU multiplies floats faster than integers. `heaviest` gives the most that the magnitudes
        of one sum's weights can add up to.
        """
        wanted = self.accumulator is INT32 and not schedule.fast_integer_multiply
        wanted &= type(self) is Operands and self.output.dtype in numerics.EIGHT_BIT
        exact = wanted and surely_less(255 * heaviest(), 2**24)
        return replace(self, in_floats=True) if exact else self

    @cached_property
    def scales(self) -> Array | None:
        """What turns a sum of stored products into a real number, by output channel."""
        quantizations = [numerics.quantization_of(each) for each in (self.source, self.weights)]
        scales = [np.array(each.scales) for each in quantizations if each]
        return np.asarray(math.prod(scales)) if scales else None

    @cached_property
    def _factors(self) -> Tensor | None:
        """What turns a sum into a real number, or into steps of the output if that is quantized."""
        if self.scales is None:
            return None
        quantization = numerics.quantization_of(self.output)
        factors = self.scales / (quantization.scales[0] if quantization else 1)
        return Tensor.constant(np.minimum(factors, np.finfo(np.float32).max).astype(np.float32))

    @cached_property
    def _addend(self) -> Tensor | None:
        """The bias, as a kernel loads it. An int64 constant becomes floats, as its sums are."""
        if self.bias and self.bias.dtype == "int64" and self.bias.data is not None:
            return Tensor.constant(derive.converted(self.bias.data, np.float32))
        return self.bias

    @property
    def tensors(self) -> list[Tensor]:
        """All the tensors that a kernel may use, but for packed weights."""
        every = self.source, self.weights, self.bias, self.output, self._factors, self._addend
        return list(filter(None, every))

    def centred(self, tensor: Tensor, stored: Value) -> Value:
        """Stored elements less their zero point, in the type that is summed."""
        zero = numerics.zero_of(tensor)
        value: Value = stored - zero if zero else stored
        return maths.to_float(value) if self.accumulator is FLOAT32 else value

    def initial(self, k: TensorKernel, position: Index, lanes: int) -> Value:
        """What a sum starts from: the bias, unless the sum must be scaled first."""
        if self.bias is None or (self.accumulator is FLOAT32 and self._factors):
            return literal(0, self.accumulator, lanes)
        return k.load_broadcast(self.bias, position, lanes, self.output.shape)

    def write(self, k: TensorKernel, position: Index, total: Value) -> None:
        def per_channel(tensor: Tensor) -> Value:
            return k.load_broadcast(tensor, position, total.lanes, self.output.shape)

        if self._factors and self.is_quantized:
            if self._addend and self.accumulator is FLOAT32:
                total += maths.to_float(per_channel(self._addend))
            factors, activation = per_channel(self._factors), k.node.activation
            is_arm = k.limits.narrow_lanes and k.limits.integer_products in ARM_PRODUCTS
            saturates = is_arm and not k.node.epilogue  # which would only widen it again
            stored = numerics.requantize(self.output, total, factors, activation, saturates)
            k.write_finished(self.output, position, stored)
            return
        if self._factors:
            bias = per_channel(self.bias) if self.bias else 0.0
            total = maths.multiply_add(total, per_channel(self._factors), bias)
        k.write(self.output, position, total)

    def result(self, total: Array, bias: Array | None) -> Array:
        """The reference's counterpart of `initial` and `write`."""
        scales = np.float32(1 if self.scales is None else self.scales)
        added = np.float32(0) if bias is None else bias
        if self.is_quantized:
            return (total + added).astype(np.float32) * scales
        return total * scales + added
