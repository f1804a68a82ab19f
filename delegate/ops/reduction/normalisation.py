"""Ops that rescale each row of the last axis by a statistic of that row."""

import math
import operator
from functools import partial, reduce
from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.kernel import Space, Storage
from delegate.codegen.maths import Number
from delegate.codegen.permutations import interleave
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.values import Value
from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.graph.params import SoftmaxParams
from delegate.kernels.reduce import rows
from delegate.kernels.reduce.axis import MAXIMUM, SUM, read_from, reduce_axis, reduce_row, write_to
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import (
    REAL,
    SIXTEEN_BIT,
    Op,
    Signature,
    check_no_activation,
    check_quantization,
    register,
)

SHORT_ROW, LONGEST_ROW = 12, 1 << 14


class RowNormalisation(Op):
    signature = Signature(REAL)
    scratch_bindings = 2
    subtracts_maximum = True  # which keeps an exponential from overflowing
    reuses_term = False  # in its result
    output_scale: float  # the only one that the stock 8-bit kernels produce

    def term(self, node: Node, x: Number) -> Number:
        """What an element adds to its row's total."""
        raise NotImplementedError

    def result(self, x: Number, term: Number, total: Number) -> Number:
        raise NotImplementedError

    def check(self, node: Node) -> None:
        super().check(node)
        if quantization := numerics.quantization_of(node.output):
            scale = self.output_scale / (128 if node.output.dtype == "int16" else 1)
            usual = abs(quantization.scales[0] / scale - 1) < 1e-3
            require(usual, f"its output's scale must be {scale}")

    def shapes(self, node: Node) -> list[Shape]:
        require(node.input(0).rank, "its input must not be a scalar")
        return [node.input(0).shape]

    def reference(self, node: Node, *values: Any) -> Array:
        (x,) = values
        x = x - x.max(axis=-1, keepdims=True) if self.subtracts_maximum else x
        terms = self.term(node, x)
        return np.asarray(self.result(x, terms, terms.sum(axis=-1, keepdims=True)))

    def lower(self, node: Node, lowering: Lowering) -> None:
        source, schedule = node.input(0), lowering.schedule
        length = source.shape[-1]
        count = source.size // length
        # A team takes whole rows, unless that would leave the other threads with too little.
        fills_device = count >= schedule.workers and length <= LONGEST_ROW
        if rows.are_short(lowering.target, count, length, SHORT_ROW):
            with lowering.kernel() as k:
                self._across_rows(k, node, count, length)
        elif (
            fills_device
            or length <= schedule.reduction_chunk * schedule.lanes // 4 * schedule.split_k
        ):
            with lowering.kernel() as k, rows.in_teams(k, count, length) as (row,):
                self._one_row(k, node, row * length, length)
        else:
            self._in_passes(lowering, node, count, length)

    def _across_rows(self, k: TensorKernel, node: Node, count: int, length: int) -> None:
        read = partial(k.load_real, node.input(0))
        for row, columns in rows.across_rows(k, count, length, read):
            if self.subtracts_maximum:
                maximum = reduce(maths.maximum, columns, -math.inf)
                columns = [x - maximum for x in columns]
            terms = [self.term(node, x) for x in columns]
            total = reduce(operator.add, terms)
            results = [self.result(x, term, total) for x, term in zip(columns, terms, strict=True)]
            for number, vector in enumerate(interleave(k.limits, results)):
                k.write(node.output, row * length + number * vector.lanes, vector)

    def _one_row(self, k: TensorKernel, node: Node, first: Index, length: int) -> None:
        def read(at: Index, lanes: int) -> Value:
            return k.load_real(node.input(0), first + at, lanes)

        maximum = reduce_row(k, MAXIMUM, FLOAT32, length, read) if self.subtracts_maximum else None
        keeps = (
            self.reuses_term and k.limits.private_bytes >= LONGEST_ROW * Storage.FLOAT32.itemsize
        )
        kept = k.array(Space.PRIVATE, Storage.FLOAT32, length) if keeps else None

        def shifted(at: Index, lanes: int) -> Value:
            return read(at, lanes) if maximum is None else read(at, lanes) - maximum

        def term(at: Index, lanes: int) -> Value:
            value: Value = self.term(node, shifted(at, lanes))
            if kept:
                value = k.variable(value)
                k.store(kept, at, value)
            return value

        total = reduce_row(k, SUM, FLOAT32, length, term)
        for at, lanes, _, _ in rows.along_row(k, length):
            own = kept.load(at, lanes) if kept else term(at, lanes)
            k.write(node.output, first + at, self.result(shifted(at, lanes), own, total))

    def _in_passes(self, lowering: Lowering, node: Node, count: int, length: int) -> None:
        source, shape = node.input(0), (count, length, 1)
        maxima: Tensor | None = None
        if self.subtracts_maximum:
            maxima = lowering.scratch((count,))
            reduce_axis(lowering, MAXIMUM, FLOAT32, shape, read_from(source), write_to(maxima))

        def shifted(k: TensorKernel, at: Index, lanes: int) -> Value:
            x = k.load_real(source, at, lanes)
            return x - k.load(maxima, at // length) if maxima else x

        def term(k: TensorKernel, at: Index, lanes: int) -> Any:
            return self.term(node, shifted(k, at, lanes))

        totals = lowering.scratch((count,))
        reduce_axis(lowering, SUM, FLOAT32, shape, term, write_to(totals))
        with lowering.kernel() as k:
            for (row, column), lanes in k.sweep((count, length)):
                at = row * length + column
                x = shifted(k, at, lanes)
                k.write(node.output, at, self.result(x, self.term(node, x), k.load(totals, row)))


@register("SOFTMAX")
class Softmax(RowNormalisation):
    signature = Signature((*REAL, *SIXTEEN_BIT))
    reuses_term = True
    output_scale = 1 / 256

    def variant_for(self, node: Node) -> Op:
        source = node.optional(0)
        from_bytes = source and source.dtype in numerics.EIGHT_BIT and node.outputs
        return WideningSoftmax() if from_bytes and node.output.dtype == "int16" else self

    def term(self, node: Node, x: Number) -> Number:
        x = x * node.params_as(SoftmaxParams).beta
        if node.output.dtype == "int16":  # the stock kernel's table is in Q15, and stops at 2
            return maths.maximum(maths.round_even(32768 * maths.exp(x)), 2.0)
        return maths.exp(x)

    def result(self, x: Number, term: Number, total: Number) -> Number:
        return term * (1.0 / total)


@register("LOG_SOFTMAX")
class LogSoftmax(RowNormalisation):
    output_scale = 1 / 16

    def term(self, node: Node, x: Number) -> Number:
        return maths.exp(x)

    def result(self, x: Number, term: Number, total: Number) -> Number:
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

    def result(self, x: Number, term: Number, total: Number) -> Number:
        return x / maths.maximum(maths.sqrt(total), 1e-6)


class WideningSoftmax(Softmax):
    """A softmax from 8 bits to int16, for which the stock kernel computes in floats."""

    signature = Signature(numerics.EIGHT_BIT)

    def check(self, node: Node) -> None:
        check_quantization(node.input(0))
        check_quantization(node.output)
        output = node.output.quantization
        usual = output and abs(output.scales[0] * 2**16 - 1) < 1e-3
        require(
            usual and numerics.zero_of(node.output) == np.iinfo(np.int16).min,
            "from 8 bits to int16, its output must span 0 to 1",
        )

    def term(self, node: Node, x: Number) -> Number:
        return maths.exp(x * node.params_as(SoftmaxParams).beta)
