"""Local response normalisation: each element is scaled by the squares of those near it."""

import math
from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.maths import Number
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.values import Variable, literal
from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.graph.params import LocalResponseParams
from delegate.kernels.copies import lower_padding
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import Op, register

UNROLLED_TAPS = 11  # the widest window in common use
SUMMED_TAPS = 32  # a wider one is summed in runs, which neighbouring windows share


@register("LOCAL_RESPONSE_NORMALIZATION")
class LocalResponseNormalisation(Op):
    scratch_bindings = 1

    def check(self, node: Node) -> None:
        super().check(node)
        radius = node.params_as(LocalResponseParams).radius
        require(radius >= 0, f"its radius is {radius}, and must not be negative")

    def radius(self, node: Node) -> int:
        """A window that is any wider meets no more channels."""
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
        return [node.input(0).shape]

    def reference(self, node: Node, *values: Any) -> Array:
        (x,), radius = values, self.radius(node)
        squares = np.pad(x * x, [(0, 0)] * 3 + [(radius, radius)])
        windows = np.lib.stride_tricks.sliding_window_view(squares, 2 * radius + 1, axis=3)
        return self.formula(node, x, windows.sum(axis=4))

    def lower(self, node: Node, lowering: Lowering) -> None:
        (*pixels, channels), radius = node.output.shape, self.radius(node)
        width, taps = channels + 2 * radius, 2 * radius + 1
        padded = lowering.scratch((*pixels, width))
        lower_padding(lowering, node.input(0), padded, [(0, 0)] * 3 + [(radius, radius)])
        run = math.isqrt(taps) if taps > SUMMED_TAPS else taps + 1
        (whole, rest), runs = divmod(taps, run), lowering.scratch(padded.shape)
        if whole:
            with lowering.kernel() as k:
                for (at,), lanes in k.sweep((padded.size - run + 1,)):
                    k.write(runs, at, _sum_of_squares(k, padded, at, run, lanes))
        with lowering.kernel() as k:
            for (pixel, channel), lanes in k.sweep((node.output.size // channels, channels)):
                first = pixel * width + channel
                squares = _sum_of_squares(k, padded, first + whole * run, rest, lanes)
                if whole:
                    with k.loop(whole) as number:
                        k.assign(squares, squares + k.load(runs, first + number * run, lanes))
                result = self.formula(node, k.load(padded, first + radius, lanes), squares)
                k.write(node.output, pixel * channels + channel, result)


def _sum_of_squares(k: TensorKernel, x: Tensor, first: Index, count: int, lanes: int) -> Variable:
    total = k.variable(literal(0, FLOAT32, lanes))
    with k.loop(count, unroll=max(count, 1) if count <= UNROLLED_TAPS else 1) as tap:
        value = k.load(x, first + tap, lanes)
        k.assign(total, maths.multiply_add(value, value, total))
    return total
