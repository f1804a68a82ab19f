"""Ops that change an element's type."""

from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.maths import Number
from delegate.codegen.scalars import Kind
from delegate.errors import require
from delegate.graph import Array, Node, Tensor, derive
from delegate.graph.params import FakeQuantParams
from delegate.lowering import numerics
from delegate.lowering.fixed_point import rescale
from delegate.ops.base import (
    MOVED,
    Reads,
    Signature,
    check_quantization,
    check_type,
    register,
)
from delegate.ops.elementwise.base import Elementwise

LARGEST_FACTOR = 2.0**13  # from int16 to int32
QUANTIZES_TO = {
    "float32": numerics.QUANTIZED,
    "float16": numerics.EIGHT_BIT,
    "int8": numerics.QUANTIZED,
    "uint8": numerics.EIGHT_BIT,
    "int16": ("int8", "int16", "int32"),
    "int32": ("int8", "int16"),
}


@register("DEQUANTIZE")
class Dequantize(Elementwise):
    signature = Signature(("float16", *numerics.QUANTIZED, *derive.SUB_BYTE), asymmetric_int16=True)

    def check(self, node: Node) -> None:
        source = node.input(0)
        check_type(source, self.signature.types)
        check_quantization(source, source.quantization.axis if source.quantization else None)
        check_type(node.output, ("float32",))
        require(not source.blocks, "its input is quantized in blocks")

    def formula(self, node: Node, *operands: Number) -> Number:
        return maths.to_float(operands[0])


@register("QUANTIZE")
class Quantize(Elementwise):
    signature = Signature(tuple(QUANTIZES_TO), asymmetric_int16=True)
    reads = Reads.STORED

    def check(self, node: Node) -> None:
        source, output = node.input(0), node.output
        check_type(source, self.signature.types)
        check_type(output, QUANTIZES_TO[source.dtype])
        for tensor in (source, output):
            check_quantization(tensor, types=(*numerics.QUANTIZED, "int32"))
        if source.dtype == output.dtype == "int16":
            centred = not _pair(source)[1] and not _pair(output)[1]
            require(centred, "both of its zero points must be 0")
        if output.dtype == "int32":
            fits = _pair(source)[0] / _pair(output)[0] < LARGEST_FACTOR
            require(fits and abs(_pair(output)[1]) < 2**30, "its results might not fit 32 bits")

    def formula(self, node: Node, *operands: Number) -> Number:
        (x,), source = operands, node.input(0)
        if node.output.dtype == "int32":  # which has more digits than a float
            (scale, zero), (new_scale, new_zero) = _pair(source), _pair(node.output)
            return rescale(maths.to_int(x) - zero, scale / new_scale) + new_zero
        if source.dtype == "int32":
            scale, zero = _pair(source)
            return maths.to_float(x - zero) * scale
        return numerics.decode(source, x)


def _pair(tensor: Tensor) -> tuple[float, int]:
    """Gives a tensor's one scale and zero point."""
    assert tensor.quantization
    return tensor.quantization.scales[0], tensor.quantization.zero_points[0]


@register("FAKE_QUANT")
class FakeQuant(Elementwise):
    """An op that rounds floats to the levels of a range, moved so that zero is one of them."""

    def check(self, node: Node) -> None:
        super().check(node)
        own = node.params_as(FakeQuantParams)
        require(not own.narrow_range, "the stock kernel rejects a narrow range")
        require(1 <= own.num_bits <= 16 and own.min < own.max, "it has no levels to round to")

    def formula(self, node: Node, *operands: Number) -> Number:
        own = node.params_as(FakeQuantParams)
        low, high, last = map(np.float32, (own.min, own.max, 2**own.num_bits - 1))
        scale = (high - low) / last
        zero = _round_half_up(np.clip(-low / scale, 0, last))
        least, most = float(-zero * scale), float((last - zero) * scale)
        inside = maths.minimum(maths.where(operands[0] > least, operands[0], least), most)
        return _round_half_up((inside - least) * float(1 / scale)) * float(scale) + least


def _round_half_up(x: Number) -> Number:
    whole = maths.floor(x)
    return maths.where(x - whole < 0.5, whole, whole + 1)


@register("DENSIFY")
class Densify(Elementwise):
    """An op that expands a sparse constant.

    The reader has done so already, so it only ever folds.
    """

    signature = Signature(("float32", "float16", "int8"))
    reads = Reads.STORED

    def check(self, node: Node) -> None:
        super().check(node)
        require(node.input(0).data is not None, "its input must be a constant")

    def formula(self, node: Node, *operands: Number) -> Number:
        return operands[0]


@register("CAST")
class Cast(Elementwise):
    signature = Signature(MOVED)
    reads = Reads.STORED

    def check(self, node: Node) -> None:
        check_type(node.input(0), self.signature.types)
        check_type(node.output, self.signature.types)

    def reference(self, node: Node, *values: Any) -> Array:
        (x,) = values
        if node.output.dtype == "float32" and x.dtype.kind in "fiu":
            return derive.converted(np.asarray(x), np.float32)
        via = self.formula(node, x.astype(np.float32)) if x.dtype.kind == "f" else x
        result: Array = np.asarray(via).astype(node.output.dtype)
        return result

    def formula(self, node: Node, *operands: Number) -> Number:
        (x,), target = operands, node.output.dtype
        if target.startswith("float"):
            return maths.to_float(x)
        if target == "bool":
            return ~maths.equal(x, 0)
        limits = np.iinfo(target)
        as_integer = maths.to_int64 if target == "int64" else maths.to_int
        if maths.kind_of(x) is Kind.FLOAT:  # as in LiteRT, it saturates, and NaN gives the most
            below = float(np.nextafter(np.float32(limits.max + 1), np.float32(0)))
            inside = as_integer(maths.minimum(maths.where(x > limits.min, x, limits.min), below))
            return maths.where(x < float(limits.max), inside, limits.max)
        return numerics.wrapped(as_integer(x), target)


@register("BITCAST")
class Bitcast(Elementwise):
    signature = Signature(("float32", "int32"))

    def check(self, node: Node) -> None:
        check_type(node.input(0), self.signature.types)
        check_type(node.output, self.signature.types)

    def formula(self, node: Node, *operands: Number) -> Number:
        (x,) = operands
        if node.input(0).dtype == node.output.dtype:
            return x
        return maths.float_bits(x) if maths.kind_of(x) is Kind.FLOAT else maths.bits_as_float(x)
