"""Stockham's fast Fourier transform, for lengths that are powers of two.

Each pass is a launch. It views its source as [outer, radix, count, stride] and its result as
[outer, count, radix, stride], so the spectrum comes out in order, and vectors run along the stride.
"""

import cmath
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index, flatten
from delegate.codegen.maths import Number
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.values import Value, literal
from delegate.graph import Array, Tensor
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div

RADIX_BITS = 3  # eight complex vectors are as many as a thread's registers hold


class Complex(NamedTuple):
    real: Number
    imag: Number

    def times(self, other: "Complex") -> "Complex":
        return Complex(
            maths.multiply_add(self.real, other.real, self.imag * -other.imag),
            maths.multiply_add(self.real, other.imag, self.imag * other.real),
        )


# One input, by its row and column, or None where that is sure to be padding.
Sample = Callable[[TensorKernel, Index, Index], Value | None]
Write = Callable[[TensorKernel, Index, Complex], None]


class Planes:
    """Complex numbers, with all the real parts ahead of the imaginary ones."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self._size = tensor, tensor.shape[1:], tensor.size // 2

    @classmethod
    def scratch(cls, lowering: Lowering, *shape: int) -> "Planes":
        return cls(lowering.scratch((2, *shape)))

    @classmethod
    def constant(cls, numbers: Array) -> "Planes":
        return cls(Tensor.constant(np.stack([numbers.real, numbers.imag]).astype(np.float32)))

    def load(self, k: TensorKernel, at: Index, lanes: int = 1) -> Complex:
        return Complex(k.load(self.tensor, at, lanes), k.load(self.tensor, at + self._size, lanes))

    def read(self, k: TensorKernel, coordinates: Sequence[Index], lanes: int) -> Complex:
        """Loads from an [outer, along, inner] array that zeros follow along its middle axis."""
        exists, at = coordinates[1] < self.shape[1], flatten(coordinates, self.shape)
        return Complex(
            *(k.load_or(self.tensor, at + x, lanes, exists, 0.0) for x in (0, self._size))
        )

    def write(self, k: TensorKernel, at: Index, z: Complex) -> None:
        k.write(self.tensor, at, z.real)
        k.write(self.tensor, at + self._size, z.imag)


def transform_real_rows(
    lowering: Lowering, rows: int, length: int, sample: Sample, write: Write
) -> None:
    """Transforms rows of real samples, and writes their spectra as [rows, length / 2 + 1]."""
    width = min(lowering.schedule.lanes, length // 2)
    source = _first_pass(lowering, rows, length, width, sample)
    *earlier, radix = _radices(length // width)
    source = _passes(lowering, source, length // width, earlier)
    stride, bins = length // radix, length // 2 + 1
    with lowering.kernel() as k:
        for (row, at), lanes in k.sweep((rows, stride)):
            first = row * length + at
            spectrum = _dft([source.load(k, first + x * stride, lanes) for x in range(radix)])
            # The other half mirrors this one.
            for number, z in enumerate(spectrum[: radix // 2]):
                write(k, row * bins + number * stride + at, z)
            with k.when(at < 1):
                middle = spectrum[radix // 2].real.part(0)
                write(k, row * bins + bins - 1, Complex(middle, literal(0, FLOAT32)))


def transform_columns(lowering: Lowering, source: Planes, length: int, write: Write) -> None:
    """Transforms the middle axis of [outer, along, inner], which is padded to the length."""
    *earlier, radix = _radices(length)
    _pass(lowering, _passes(lowering, source, length, earlier), radix, radix, write)


def _radices(length: int) -> list[int]:
    """Factors a length into the passes' radices, as few as can be and as even."""
    bits = length.bit_length() - 1
    count = ceil_div(bits, RADIX_BITS)
    return [1 << (bits + number) // count for number in range(count)]


def _roots(rows: int, columns: int, length: int) -> Planes:
    return Planes.constant(np.exp(np.outer(range(rows), range(columns)) * (-2j * np.pi / length)))


def _first_pass(lowering: Lowering, rows: int, length: int, radix: int, sample: Sample) -> Planes:
    """Adds the pass that reads the real samples.

    With a stride of one, vectors run along the radix instead, as in a matrix product.
    """
    count = length // radix
    result = Planes.scratch(lowering, rows, count, radix)
    roots, twiddles = _roots(radix, radix, radix), _roots(count, radix, length)
    with lowering.kernel() as k, k.grid(rows, count) as (row, start):
        real = imag = literal(0, FLOAT32, radix)
        for number in range(radix):
            if (x := sample(k, row, start + number * count)) is not None:
                root = roots.load(k, Index(number * radix), radix)
                real = maths.multiply_add(x, root.real, real)
                imag = maths.multiply_add(x, root.imag, imag)
        z = Complex(real, imag).times(twiddles.load(k, start * radix, radix))
        result.write(k, (row * count + start) * radix, z)
    return result


def _passes(lowering: Lowering, source: Planes, length: int, radices: Sequence[int]) -> Planes:
    for radix in radices:
        outer, _, stride = source.shape
        result = Planes.scratch(lowering, outer, length // radix, stride * radix)
        _pass(lowering, source, length, radix, result.write)
        source, length = result, length // radix
    return source


def _pass(lowering: Lowering, source: Planes, length: int, radix: int, write: Write) -> None:
    outer, _, stride = source.shape
    count = length // radix
    twiddles = _roots(count, radix, length)
    with lowering.kernel() as k:
        for (row, start, at), lanes in k.sweep((outer, count, stride)):
            places = [start + number * count for number in range(radix)]
            spectrum = _dft([source.read(k, [row, x, at], lanes) for x in places])
            for number, z in enumerate(spectrum):
                turned = number and count > 1
                z = z.times(twiddles.load(k, start * radix + number)) if turned else z
                write(k, flatten([row, start, number, at], (outer, count, radix, stride)), z)


def _dft(points: Sequence[Complex]) -> list[Complex]:
    """The transform of a few points, in registers."""
    count = len(points)
    if count == 1:
        return list(points)
    sums, differences = [], []
    for number, (a, b) in enumerate(zip(_dft(points[::2]), _dft(points[1::2]), strict=True)):
        if number * 4 == count:
            b = Complex(b.imag, -b.real)
        elif number:
            root = cmath.exp(-2j * math.pi * number / count)
            b = b.times(Complex(root.real, root.imag))
        sums.append(Complex(a.real + b.real, a.imag + b.imag))
        differences.append(Complex(a.real - b.real, a.imag - b.imag))
    return sums + differences
