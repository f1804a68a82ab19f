"""Dense layers and batched matrix products."""

import math

from delegate.codegen.index import Index, broadcast_position
from delegate.errors import require
from delegate.graph import Array, Node, Shape
from delegate.graph.params import FullyConnectedParams, MatmulParams
from delegate.kernels.gemm import Gemm, Source, lower_gemm
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.ops.base import REAL, SIXTEEN_BIT, Signature, broadcast_shapes, register
from delegate.ops.linear.base import WEIGHT_TYPES, Weighted
from delegate.symbolic import same
from delegate.symbolic.integers import example

MATMUL_WEIGHT_TYPES = {**WEIGHT_TYPES, "int16": ("int8", "int16")}


@register("FULLY_CONNECTED")
class FullyConnected(Weighted):
    """A dense layer. Its weights are [output channel, input channel]."""

    signature = Signature((*REAL, *SIXTEEN_BIT), (2, 3))
    int4_sources = int2_sources = ("float32", "int8", "int16")

    def check(self, node: Node) -> None:
        super().check(node)
        require(
            node.params_as(FullyConnectedParams).weights_format == 0,
            "its weights are in a shuffled format",
        )

    def shapes(self, node: Node) -> list[Shape]:
        source, weights = node.input(0), node.input(1)
        require(weights.rank == 2 and weights.shape[1], "its weights must be a matrix")
        channels, depth = weights.shape
        self.check_bias(node, channels)
        # A row is nearly always the last axis. Were that free, the rows would be a quotient.
        if source.rank > 1 and example(source.shape[-1] - depth) == 0:
            same(source.shape[-1], depth)
        if node.params_as(FullyConnectedParams).keep_num_dims:
            require(
                source.rank and same(source.shape[-1], depth),
                f"its input's last axis must be {depth}",
            )
            return [(*source.shape[:-1], channels)]
        require(same(source.size % depth, 0), f"its input does not divide into rows of {depth}")
        return [(source.size // depth, channels)]

    def accumulate(self, node: Node, source: Array, weights: Array) -> Array:
        return source.reshape(-1, weights.shape[1]) @ weights.T

    def lower(self, node: Node, lowering: Lowering) -> None:
        lower_gemm(lowering, Gemm.of_matrix(self.operands(node), is_plain_matrix=True))


@register("BATCH_MATMUL")
class BatchMatmul(Weighted):
    signature = Signature(("float32", "int8", *SIXTEEN_BIT), (2, 2))
    weight_types = MATMUL_WEIGHT_TYPES

    def check(self, node: Node) -> None:
        super().check(node)
        centred = node.output.dtype != "int16" or not numerics.zero_of(node.input(1))
        require(centred, "with int16, both of its inputs must have zero point 0")
        quantization = numerics.quantization_of(node.input(1))
        require(
            node.output.dtype == "float32" or not (quantization and quantization.per_channel),
            "the stock kernel takes a scale for each channel to be 0, and gives only zeros",
        )

    def channel_axis(self, node: Node) -> int:
        return node.input(1).rank - (2 if node.params_as(MatmulParams).adj_y else 1)

    def work(self, node: Node) -> int:
        return node.output.size * self.sizes(node)[1]

    def sizes(self, node: Node) -> tuple[int, int, int]:
        """The rows, depth and columns of each product."""
        left, right = node.input(0).shape, node.input(1).shape
        require(len(left) >= 2 and len(right) >= 2, "its inputs must have rank 2 or more")
        rows, depth = left[-2:][:: -1 if node.params_as(MatmulParams).adj_x else 1]
        inner, columns = right[-2:][:: -1 if node.params_as(MatmulParams).adj_y else 1]
        require(same(depth, inner), f"its inner sizes differ: {depth} and {inner}")
        return rows, depth, columns

    def shapes(self, node: Node) -> list[Shape]:
        rows, _, columns = self.sizes(node)
        batch = broadcast_shapes(node.input(0).shape[:-2], node.input(1).shape[:-2])
        return [(*batch, rows, columns)]

    def accumulate(self, node: Node, source: Array, weights: Array) -> Array:
        left = source.swapaxes(-1, -2) if node.params_as(MatmulParams).adj_x else source
        return left @ (weights.swapaxes(-1, -2) if node.params_as(MatmulParams).adj_y else weights)

    def lower(self, node: Node, lowering: Lowering) -> None:
        rows, depth, columns = self.sizes(node)
        batch, left, right = (each.shape[:-2] for each in (node.output, *node.present_inputs))
        row_stride, depth_stride = (1, rows) if node.params_as(MatmulParams).adj_x else (depth, 1)

        def source_at(group: Index, row: list[Index], taps: list[Index]) -> Source:
            matrix = broadcast_position(group, batch, left)
            return Source(matrix * (rows * depth) + row[0] * row_stride)

        gemm = Gemm(
            self.operands(node),
            groups=math.prod(batch),
            rows=(rows,),
            taps=(),
            depth=depth,
            columns=columns,
            source_at=source_at,
            source_stride=depth_stride,
            output_at=lambda group, row: ((group * rows + row[0]) * columns, True),
            weight_sets=math.prod(right),
            weight_set_of=lambda group: broadcast_position(group, batch, right),
            weights_at=lambda weight_set, tap: (weight_set * (depth * columns), True),
            weight_strides=(1, depth) if node.params_as(MatmulParams).adj_y else (columns, 1),
            is_plain_matrix=math.prod(right) == 1 and not node.params_as(MatmulParams).adj_x,
        )
        lower_gemm(lowering, gemm)
