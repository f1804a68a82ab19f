"""What the ops that sum products of inputs and weights share: types, zero points and scales.

Float inputs sum in float32, also over int8 weights. 8-bit inputs sum exactly. The sums
of int16 inputs can pass 32 bits, so they end as float32 too.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.scalars import FLOAT32, INT32, ScalarType
from delegate.codegen.values import Value, literal
from delegate.errors import require
from delegate.graph import Array, Node, Tensor
from delegate.lowering import numerics
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import Op, check_quantization, check_type
from delegate.ops.traits import REAL, Fusion, Reads, Signature
from delegate.process.forking import cached_property
from delegate.targets.target import Schedule

# By the source's type.
WEIGHT_TYPES: Mapping[str, Sequence[str]] = {
    "float32": ("float32", "int8"),
    "float16": ("float16",),
    "int8": ("int8",),
    "uint8": ("uint8",),
    "int16": ("int8",),
}
BIAS_TYPES = {
    "float32": ("float32",),
    "float16": ("float16", "float32"),
    "int8": ("int32",),
    "uint8": ("int32",),
    "int16": ("int64", "int32"),
}


@dataclass(frozen=True)
class Operands:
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
        """A GPU multiplies floats faster than integers, and small sums of them are just as exact.

        `heaviest` gives the most that the magnitudes of one sum's weights can add up to.
        """
        wanted = self.accumulator is INT32 and not schedule.fast_integer_multiply
        wanted &= type(self) is Operands and self.output.dtype in numerics.EIGHT_BIT
        return replace(self, in_floats=True) if wanted and 255 * heaviest() < 2**24 else self

    @cached_property
    def scales(self) -> Array | None:
        """What turns a sum of stored products into a real number, by output channel."""
        quantizations = [numerics.quantization_of(each) for each in (self.source, self.weights)]
        scales = [np.array(each.scales) for each in quantizations if each]
        return np.asarray(math.prod(scales)) if scales else None

    @cached_property
    def _factors(self) -> Tensor | None:
        """The same, but into steps of the output if that is quantized."""
        if self.scales is None:
            return None
        quantization = numerics.quantization_of(self.output)
        factors = self.scales / (quantization.scales[0] if quantization else 1)
        return Tensor.constant(np.minimum(factors, np.finfo(np.float32).max).astype(np.float32))

    @cached_property
    def _addend(self) -> Tensor | None:
        """The bias. An int64 constant becomes floats, as a device would cut it to 32 bits."""
        if self.bias and self.bias.dtype == "int64" and self.bias.data is not None:
            return Tensor.constant(self.bias.data.astype(np.float32))
        return self.bias

    @property
    def tensors(self) -> list[Tensor]:
        """All that a kernel may use, but for packed weights."""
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
            stored = numerics.requantize(self.output, total, factors, activation)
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


class Weighted(Op):
    signature = Signature(REAL, (2, 3))
    reads = Reads.STORED
    fusion = Fusion.BY_PIXEL
    positions = (0, 1, 2)  # of the source, the weights and the bias among the inputs
    weight_types = WEIGHT_TYPES
    int4_sources: Sequence[str] = ()  # the types that the stock kernel multiplies by int4 weights

    def operands(self, node: Node) -> Operands:
        source, weights, bias = self.positions
        return Operands(node.input(source), node.input(weights), node.optional(bias), node.output)

    def data_inputs(self, node: Node) -> list[Tensor]:
        """A constant bias may be any size, as it never reaches a device as int64."""
        bias = node.optional(self.positions[2])
        return [x for x in super().data_inputs(node) if x is not bias or x.data is None]

    def channel_axis(self, node: Node) -> int:
        """The axis of the weights that runs over output channels."""
        return 0

    def accumulate(self, node: Node, source: Array, weights: Array) -> Array:
        """The reference's sums, from operands less their zero points."""
        raise NotImplementedError

    def check(self, node: Node) -> None:
        operands = self.operands(node)
        source, weights = operands.source, operands.weights
        self.check_types([source, node.output])
        four_bit = ["int4"] * (source.dtype in self.int4_sources)
        check_type(weights, [*self.weight_types[source.dtype], *four_bit])
        if operands.bias:
            check_type(operands.bias, BIAS_TYPES[source.dtype])
        check_quantization(source)
        check_quantization(node.output)
        check_quantization(weights, self.channel_axis(node))
        quantization = numerics.quantization_of(weights)
        if quantization and weights.dtype != "uint8" and node.op != "BATCH_MATMUL":
            # Some stock kernels would subtract it and others ignore it.
            require(
                not any(quantization.zero_points), f"{weights.dtype} weights must have zero point 0"
            )
        if weights.blocks:
            usual = (node.op, source.dtype) == ("FULLY_CONNECTED", "float32")
            require(usual, "only a float dense layer can have its weights quantized in blocks")
        if quantization and quantization.per_channel:
            require(len(set(quantization.zero_points)) == 1, "its weights' zero points differ")

    def work(self, node: Node) -> int:
        channels = node.output.shape[-1]
        return node.output.size * self.operands(node).weights.size // max(channels, 1)

    def check_bias(self, node: Node, channels: int) -> None:
        bias = self.operands(node).bias
        fits = bias is None or (bias.size == channels and bias.shape[-1:] in ((), (channels,)))
        require(
            fits and (bias is None or bias.rank <= 2), f"its bias must have {channels} elements"
        )

    def reference(self, node: Node, *values: Any) -> Array:
        operands = self.operands(node)
        padded: list[Any] = [*values, None]
        source, weights, bias = (padded[position] for position in self.positions)
        if operands.weights.blocks:
            weights = numerics.decode(operands.weights, weights)
        elif operands.weights.dtype == "int4":
            weights = operands.weights.elements
        # float64 holds sums of integer products exactly, and NumPy has no fast integer product.
        dtype = np.float64 if operands.is_quantized else np.float32
        source, weights = (
            np.subtract(data, zero, dtype=dtype) if zero else data.astype(dtype, copy=False)
            for data, zero in (
                (source, numerics.zero_of(operands.source)),
                (weights, numerics.zero_of(operands.weights)),
            )
        )
        total = self.accumulate(node, source, weights).reshape(node.output.shape)
        return operands.result(total, bias)
