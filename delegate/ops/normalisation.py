"""Ops that rescale each row of the last axis by a statistic of that row."""

from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.maths import Number
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.values import Value
from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.graph.params import SoftmaxParams
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops import reduce_kernels
from delegate.ops.base import Op, check_no_activation, register
from delegate.ops.reduce_kernels import read_from, reduce_axis, write_to
from delegate.ops.traits import REAL, Signature


class RowNormalisation(Op):
    signature = Signature(REAL)
    scratch_bindings = 2
    subtracts_maximum = True  # which keeps an exponential from overflowing
    output_scale: float  # the only one that the stock 8-bit kernels produce

    def term(self, node: Node, x: Number) -> Number:
        """What an element adds to its row's total."""
        raise NotImplementedError

    def result(self, node: Node, x: Number, total: Number) -> Number:
        raise NotImplementedError

    def check(self, node: Node) -> None:
        super().check(node)
        if quantization := numerics.quantization_of(node.output):
            usual = abs(quantization.scales[0] / self.output_scale - 1) < 1e-3
            require(usual, f"its output's scale must be {self.output_scale}")

    def shapes(self, node: Node) -> list[Shape]:
        require(node.input(0).rank, "its input must not be a scalar")
        return [node.input(0).shape]

    def reference(self, node: Node, *values: Any) -> Array:
        (x,) = values
        x = x - x.max(axis=-1, keepdims=True) if self.subtracts_maximum else x
        return np.asarray(self.result(node, x, self.term(node, x).sum(axis=-1, keepdims=True)))

    def lower(self, node: Node, lowering: Lowering) -> None:
        source = node.input(0)
        length = source.shape[-1]
        rows = source.size // length
        maxima: Tensor | None = None
        if self.subtracts_maximum:
            maxima = lowering.scratch((rows,))
            read, write = read_from(source), write_to(maxima)
            reduce_axis(lowering, reduce_kernels.MAXIMUM, FLOAT32, (rows, length, 1), read, write)

        def shifted(k: TensorKernel, at: Index, lanes: int) -> Value:
            x = k.load_real(source, at, lanes)
            return x - k.load(maxima, at // length) if maxima else x

        def term(k: TensorKernel, at: Index, lanes: int) -> Any:
            return self.term(node, shifted(k, at, lanes))

        totals = lowering.scratch((rows,))
        reduce_axis(
            lowering, reduce_kernels.SUM, FLOAT32, (rows, length, 1), term, write_to(totals)
        )
        with lowering.kernel() as k:
            for (row, column), lanes in k.sweep((rows, length)):
                at = row * length + column
                k.write(
                    node.output, at, self.result(node, shifted(k, at, lanes), k.load(totals, row))
                )


@register("SOFTMAX")
class Softmax(RowNormalisation):
    output_scale = 1 / 256

    def term(self, node: Node, x: Number) -> Number:
        return maths.exp(x * node.params_as(SoftmaxParams).beta)

    def result(self, node: Node, x: Number, total: Number) -> Number:
        return self.term(node, x) * (1.0 / total)


@register("LOG_SOFTMAX")
class LogSoftmax(RowNormalisation):
    output_scale = 1 / 16

    def term(self, node: Node, x: Number) -> Number:
        return maths.exp(x)

    def result(self, node: Node, x: Number, total: Number) -> Number:
        return x - maths.log(total)


@register("L2_NORMALIZATION")
class L2Normalisation(RowNormalisation):
    subtracts_maximum = False
    output_scale = 1 / 128

    def check(self, node: Node) -> None:
        super().check(node)
        check_no_activation(node)

    def term(self, node: Node, x: Number) -> Number:
        return x * x

    def result(self, node: Node, x: Number, total: Number) -> Number:
        return x / maths.maximum(maths.sqrt(total), 1e-6)
