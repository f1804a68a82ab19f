"""Softmax and the norms, which rescale each element by a statistic of its row or its neighbours."""

from functools import partial
from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.maths import Number
from delegate.errors import require
from delegate.graph import Array, Node, Shape
from delegate.graph.params import LocalResponseParams, SoftmaxParams
from delegate.kernels.reduce.normalise import RowNormaliser
from delegate.kernels.reduce.sliding import sum_neighbouring_squares
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.ops.base import (
    REAL,
    SIXTEEN_BIT,
    Op,
    Signature,
    check_no_activation,
    check_quantization,
    register,
)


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
        RowNormaliser(
            node.input(0),
            node.output,
            partial(self.term, node),
            self.result,
            self.subtracts_maximum,
            self.reuses_term,
        ).lower(lowering)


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


@register("LOCAL_RESPONSE_NORMALIZATION")
class LocalResponseNormalisation(Op):
    """Scales each element by the squares of the channels near it."""

    scratch_bindings = 1

    def check(self, node: Node) -> None:
        super().check(node)
        radius = node.params_as(LocalResponseParams).radius
        require(radius >= 0, f"its radius is {radius}, and must not be negative")

    def radius(self, node: Node) -> int:
        """The window's radius, cut to where a wider one would meet no more channels."""
        return min(node.params_as(LocalResponseParams).radius, node.output.shape[-1] - 1)

    def formula(self, node: Node, x: Number, squares: Number) -> Number:
        params = node.params_as(LocalResponseParams)
        base = maths.multiply_add(squares, params.alpha, params.bias)
        if params.beta not in (0.5, 0.75, 1):
            return x * maths.power(base, -params.beta)
        if params.beta == 1:
            return x / base
        root = maths.rsqrt(base)
        return x * (root if params.beta == 0.5 else root * maths.sqrt(root))

    def work(self, node: Node) -> int:
        return 8 * node.output.size

    def shapes(self, node: Node) -> list[Shape]:
        require(node.input(0).rank == 4, "its input must have rank 4")
        return [(*node.input(0).shape[:3], int(node.input(0).shape[3]))]

    def reference(self, node: Node, *values: Any) -> Array:
        (x,), radius = values, self.radius(node)
        squares = np.pad(x * x, [(0, 0)] * 3 + [(radius, radius)])
        windows = np.lib.stride_tricks.sliding_window_view(squares, 2 * radius + 1, axis=3)
        return self.formula(node, x, windows.sum(axis=4))

    def lower(self, node: Node, lowering: Lowering) -> None:
        formula = partial(self.formula, node)
        sum_neighbouring_squares(lowering, node.input(0), node.output, self.radius(node), formula)
