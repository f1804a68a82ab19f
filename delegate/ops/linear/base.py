"""The base of the ops that sum products of inputs and weights, with their types and checks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from delegate.errors import require
from delegate.graph import Array, Node
from delegate.kernels.operands import Operands
from delegate.lowering import numerics
from delegate.ops.base import (
    Fusion,
    Op,
    Reads,
    check_quantization,
    check_type,
)
from delegate.symbolic import same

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


class Weighted(Op):
    reads = Reads.STORED
    fusion = Fusion.BY_PIXEL
    positions = (0, 1, 2)  # of the source, the weights and the bias among the inputs
    weight_types = WEIGHT_TYPES
    # The types that the stock kernel multiplies by int4 weights, and by int2 ones.
    int4_sources: Sequence[str] = ()
    int2_sources: Sequence[str] = ()

    def operands(self, node: Node) -> Operands:
        source, weights, bias = self.positions
        return Operands(node.input(source), node.input(weights), node.optional(bias), node.output)

    def channel_axis(self, node: Node) -> int:
        """The axis of the weights that runs over output channels."""
        return 0

    def accumulate(self, node: Node, source: Array, weights: Array) -> Array:
        """Computes the reference's sums, from operands less their zero points."""
        raise NotImplementedError

    def check(self, node: Node) -> None:
        operands = self.operands(node)
        source, weights = operands.source, operands.weights
        self.check_types([source, node.output])
        sources = {"int4": self.int4_sources, "int2": self.int2_sources}
        sub_byte = [dtype for dtype, each in sources.items() if source.dtype in each]
        check_type(weights, [*self.weight_types[source.dtype], *sub_byte])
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
        fits = bias is None or (
            same(bias.size, channels) and all(same(x, 1) for x in bias.shape[:-1])
        )
        require(
            fits and (bias is None or bias.rank <= 2), f"its bias must have {channels} elements"
        )

    def reference(self, node: Node, *values: Any) -> Array:
        operands = self.operands(node)
        padded: list[Any] = [*values, None]
        source, weights, bias = (padded[position] for position in self.positions)
        if operands.weights.blocks:
            weights = numerics.decode(operands.weights, weights)
        elif operands.weights.is_sub_byte:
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
