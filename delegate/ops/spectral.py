"""The real Fourier transform, and the ops that make real numbers of its complex ones."""

import math
from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index, flatten
from delegate.codegen.maths import Number
from delegate.codegen.permutations import deinterleave, interleave
from delegate.codegen.values import Value
from delegate.errors import require
from delegate.graph import Array, Node, Shape
from delegate.kernels import fft
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import FLOAT, Fusion, Op, Signature, check_type, register
from delegate.symbolic import lesser

COMPLEX = ("complex64",)
SAFE_SQUARES = 2.0**60  # a number between this and its reciprocal can be squared


@register("RFFT2D")
class RealFft(Op):
    """The Fourier transform of real images.

    The last two axes are cropped, or padded with zeros, to the lengths in input 1.
    """

    signature = Signature(FLOAT, (2, 2), static=(1,), static_types=("int32",))
    fusion = Fusion.NONE

    def check(self, node: Node) -> None:
        check_type(node.input(0), FLOAT)
        check_type(node.output, COMPLEX)
        if node.input(1).data is not None:
            self.lengths(node)

    def lengths(self, node: Node) -> list[int]:
        require(node.input(1).shape == (2,), "it must have two lengths")
        height, width = lengths = list(map(int, node.integers(1)))
        powers = all(each > 0 and each.bit_count() == 1 for each in lengths)
        require(powers, f"its lengths are {height} and {width}, and must be powers of two")
        require(width > 1, "its last length is 1, which the stock kernel gets wrong")
        return lengths

    def work(self, node: Node) -> int:
        return 8 * node.output.size * math.prod(node.output.shape[-2:]).bit_length()

    def shapes(self, node: Node) -> list[Shape]:
        require(node.input(0).rank >= 2, "its input must have rank 2 or more")
        height, width = self.lengths(node)
        return [(*node.input(0).shape[:-2], height, width // 2 + 1)]

    def reference(self, node: Node, *values: Any) -> Array:
        if not values[0].size:
            return np.zeros(node.output.shape)
        return np.fft.rfft2(values[0].astype(np.float64), self.lengths(node))

    def lower(self, node: Node, lowering: Lowering) -> None:
        source, (height, width) = node.input(0), self.lengths(node)
        images, (given_height, given_width) = math.prod(source.shape[:-2]), source.shape[-2:]
        rows = lesser(height, given_height) or 1

        def sample(k: TensorKernel, row: Index, column: Index) -> Value | None:
            exists = column < given_width
            if exists is False:
                return None
            at = flatten([*divmod(row, rows), column], (images, given_height, given_width))
            return k.load_or(source, at, 1, exists, 0.0)

        def write(k: TensorKernel, at: Index, z: fft.Complex) -> None:
            for half, pairs in enumerate(interleave(k.limits, z)):
                k.write(node.output, at * 2 + half * pairs.lanes, pairs)

        if height == 1:
            fft.transform_real_rows(lowering, images, width, sample, write)
            return
        by_row = fft.Planes.scratch(lowering, images, rows, width // 2 + 1)
        fft.transform_real_rows(lowering, images * rows, width, sample, by_row.write)
        fft.transform_columns(lowering, by_row, height, write)


@register("COMPLEX_ABS", "IMAG", "REAL")
class ComplexPart(Op):
    signature = Signature(COMPLEX)

    def check(self, node: Node) -> None:
        check_type(node.input(0), COMPLEX)
        check_type(node.output, FLOAT)

    def formula(self, node: Node, real: Number, imag: Number) -> Number:
        if node.op != "COMPLEX_ABS":
            return real if node.op == "REAL" else imag
        size = maths.maximum(abs(real), abs(imag))
        large, small = size > SAFE_SQUARES, size < 1 / SAFE_SQUARES
        scale, back = (
            maths.where(large, 1 / x, maths.where(small, x, 1.0)) for x in (2.0**90, 2.0**-90)
        )
        real, imag = real * scale, imag * scale
        return maths.sqrt(maths.multiply_add(real, real, imag * imag)) * back

    def shapes(self, node: Node) -> list[Shape]:
        return [node.input(0).shape]

    def reference(self, node: Node, *values: Any) -> Array:
        return self.formula(node, values[0].real, values[0].imag)

    def lower(self, node: Node, lowering: Lowering) -> None:
        with lowering.kernel() as k:
            for (at,), lanes in k.sweep((node.output.size,)):
                halves = [k.load(node.input(0), at * 2 + start, lanes) for start in (0, lanes)]
                k.write(node.output, at, self.formula(node, *deinterleave(k.limits, halves)))
