"""The int16 ops whose stock kernels differ from the usual formula by far more than a step."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.maths import Number
from delegate.codegen.values import Value, stack
from delegate.errors import require
from delegate.graph import Array, Node, Tensor
from delegate.graph.params import ResizeParams, SoftmaxParams
from delegate.lowering import fixed_point, numerics
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import Op, Reads, Signature, check_quantization
from delegate.ops.elementwise.base import Elementwise
from delegate.ops.reduction.normalisation import Softmax
from delegate.ops.vision.resize import ResizeBilinear

LIMITS = np.iinfo(np.int16)
SEGMENTS, SEGMENT_BITS = 512, 7
POSITION_UNIT = 1 << 10  # parts of a pixel


def _round(x: Array) -> Array:
    """Ties go away from zero."""
    return np.copysign(np.floor(abs(x.astype(np.float64)) + 0.5), x).astype(np.float32)


def _range_of(tensor: Tensor) -> Array:
    assert tensor.quantization
    return np.array([LIMITS.min, LIMITS.max], np.float32) * tensor.quantization.scales[0]


class Interpolated(Elementwise):
    """A function as straight segments. `function` also gets the range of the output."""

    signature = Signature(("int16",))
    reads = Reads.STORED

    def __init__(self, function: Callable[[Array, Array], Array]) -> None:
        self.function = function

    def check(self, node: Node) -> None:
        super().check(node)
        check_quantization(node.input(0))
        check_quantization(node.output)

    def segments(self, node: Node) -> Array:
        """Words that hold each one's first value in the low half, and its last in the high."""
        (low, high), results = _range_of(node.input(0)), _range_of(node.output)
        step = (high - low) / SEGMENTS
        points = low + np.arange(SEGMENTS + 1, dtype=np.float32) * step
        points[-1] = high
        with np.errstate(all="ignore"):
            factor = 2**16 / (results[1] - results[0])
            exact, middles = (
                self.function(x, results) * factor for x in (points, points + step / 2)
            )
            # Each point moves by half the error in the middle of its segment.
            ends = _round(exact)
            ends[:-1] -= _round((_round((exact[1:] + ends[:-1]) / 2) - _round(middles[:-1])) / 2)
        ends = np.where(np.isfinite(ends), ends, LIMITS.max)  # only an exponential overflows
        ends = ends.clip(LIMITS.min, LIMITS.max).astype(np.int16)
        return np.stack([ends[:-1], ends[1:]], axis=1).view(np.int32).ravel()

    def formula(self, node: Node, *operands: Number) -> Number:
        x = maths.to_int(operands[0])
        return _along(self.segments(node)[_segment_of(x)], x)

    def in_kernel(self, k: TensorKernel, node: Node, stored: Sequence[Value]) -> Value:
        (x,), table = stored, k.memory.table(self.segments(node))
        numbers = map(_segment_of(x).part, range(x.lanes))
        words = [k.load(table, Index.from_data(number, SEGMENTS)) for number in numbers]
        result: Value = _along(stack(words), x)
        return result


def _segment_of(x: Number) -> Number:
    return (x >> SEGMENT_BITS) + SEGMENTS // 2


def _along(segment: Number, x: Number) -> Number:
    first, last = ((segment & 0xFFFF) ^ 0x8000) - 0x8000, segment >> 16
    length = 1 << SEGMENT_BITS
    return first + (((last - first) * (x & length - 1) + length // 2) >> SEGMENT_BITS)


class FixedPointGate(Elementwise):
    """For the few input scales at which the stock kernel sums a series, as an LSTM's does."""

    signature = Signature(("int16",))
    reads = Reads.STORED

    def __init__(self, function: Callable[[Number, int], Number], integer_bits: int) -> None:
        self.function, self.integer_bits = function, integer_bits

    def check(self, node: Node) -> None:
        super().check(node)
        check_quantization(node.output)

    def formula(self, node: Node, *operands: Number) -> Number:
        return self.function(maths.to_int(operands[0]), self.integer_bits)


class FixedPointBilinear(ResizeBilinear):
    """Its ratio of sizes is rounded, so its pixels drift along an axis."""

    signature = Signature(("int16",), (2, 2), static=(1,), same_quantization=True)

    def neighbours(self, node: Node, axis: int) -> tuple[Array, Array, Array]:
        size, outputs = node.input(0).shape[axis], node.output.shape[axis]
        params = node.params_as(ResizeParams)
        corner = int(params.align_corners and outputs > 1)
        ratio = math.floor((size - corner) * POSITION_UNIT / (outputs - corner) + 0.5)
        shift = ratio // 2 - POSITION_UNIT // 2 if params.half_pixel_centers else 0
        centres = np.clip((np.arange(outputs) * ratio + shift) / POSITION_UNIT, 0, size - 1)
        before, after = np.floor(centres).astype(np.int32), np.ceil(centres).astype(np.int32)
        return before, after, (centres - before).astype(np.float32)


class WideningSoftmax(Softmax):
    """From 8 bits to 16, where the stock kernel computes in floats."""

    def check(self, node: Node) -> None:
        check_quantization(node.input(0))
        check_quantization(node.output)
        output = node.output.quantization
        usual = output and abs(output.scales[0] * 2**16 - 1) < 1e-3
        require(
            usual and numerics.zero_of(node.output) == LIMITS.min,
            "from 8 bits to int16, its output must span 0 to 1",
        )

    def term(self, node: Node, x: Number) -> Number:
        return maths.exp(x * node.params_as(SoftmaxParams).beta)


def variant_for(node: Node) -> Op | None:
    """The op that stands in for the registered one, if any does."""
    source = node.optional(0)
    if source and source.dtype == "int16":
        scales = source.quantization.scales if source.quantization else ()
        return _GATES.get((node.op, scales)) or _VARIANTS.get(node.op)
    widens = source and source.dtype in numerics.EIGHT_BIT and node.outputs
    if node.op == "SOFTMAX" and widens and node.output.dtype == "int16":
        return _WIDENING_SOFTMAX
    return None


_GATES: dict[tuple[str, tuple[float, ...]], Op] = {
    ("LOGISTIC", (2**-12,)): FixedPointGate(fixed_point.logistic, 3),
    ("TANH", (2**-12,)): FixedPointGate(fixed_point.tanh, 3),
    ("TANH", (2**-11,)): FixedPointGate(fixed_point.tanh, 4),
}
_WIDENING_SOFTMAX = WideningSoftmax()
_VARIANTS: dict[str, Op] = {
    "EXP": Interpolated(lambda x, results: np.exp(x)),
    "LOG": Interpolated(lambda x, results: np.where(x > 0, np.log(x), results[0])),
    "RSQRT": Interpolated(lambda x, results: np.where(x > 0, 1 / np.sqrt(x), results[1])),
    "RESIZE_BILINEAR": FixedPointBilinear(),
}
