"""Quantizes, dequantizes and requantizes, for kernels and references alike."""

import math

import numpy as np

from delegate.codegen import maths
from delegate.codegen.maths import Number
from delegate.codegen.operations import Operation
from delegate.codegen.scalars import INT32, Kind
from delegate.codegen.values import Value, apply, convert
from delegate.graph import Array, Node, Quantization, Tensor, derive
from delegate.graph.params import Activation
from delegate.lowering.halves import round_to_float16

EIGHT_BIT = ("int8", "uint8")
QUANTIZED = (*EIGHT_BIT, "int16")
ACTIVATION_RANGES = {
    Activation.NONE: (None, None),
    Activation.RELU: (0, None),
    Activation.RELU_N1_TO_1: (-1, 1),
    Activation.RELU6: (0, 6),
}


def quantization_of(tensor: Tensor) -> Quantization | None:
    """A tensor's quantization, if its type is one that is quantized.

    Converters also leave scales on biases and on float tensors, where kernels ignore them.
    """
    return tensor.quantization if tensor.dtype in QUANTIZED or tensor.is_sub_byte else None


def zero_of(tensor: Tensor) -> int:
    """The stored element that stands for zero."""
    quantization = quantization_of(tensor)
    return quantization.zero_points[0] if quantization else 0


def is_symmetric(weights: Tensor) -> bool:
    """Whether weights are a constant of int8 with no -128, as converters make them."""
    return (
        weights.dtype == "int8" and weights.data is not None and weights.data.min(initial=0) > -128
    )


def stored_limits(tensor: Tensor) -> tuple[float, float]:
    if tensor.dtype.startswith("float") or tensor.dtype == "bool":
        return (0, 1) if tensor.dtype == "bool" else (-math.inf, math.inf)
    limits = np.iinfo(tensor.dtype)
    return limits.min, limits.max


def decode(tensor: Tensor, stored: Number) -> Number:
    """Turns a tensor's stored elements into the numbers that they stand for."""
    if tensor.dtype == "bool" and maths.kind_of(stored) is Kind.INT:
        return ~maths.equal(stored, 0)
    quantization = quantization_of(tensor)
    if quantization is None:
        return stored
    if tensor.is_sub_byte:  # only ever a constant
        stored = tensor.elements
    if blocks := quantization.blocks:
        return stored * np.repeat(blocks.scales.astype(np.float32), blocks.size, axis=1)
    if quantization.per_channel:  # only constants, which are arrays
        axes = [-1 if axis == quantization.axis else 1 for axis in range(tensor.rank)]
        real = derive.converted(np.asarray(stored), np.float32)
        if any(quantization.zero_points):
            zero_points = np.array(quantization.zero_points, np.float32).reshape(axes)
            real = derive.by_channel(np.subtract, real, zero_points)
        return dequantized(real, np.reshape(quantization.scales, axes))
    if isinstance(stored, np.ndarray) and stored.ndim and stored.dtype.itemsize <= 2:
        return dequantized(stored, quantization.scales[0], zero_of(tensor))
    return maths.to_float(maths.to_int(stored) - zero_of(tensor)) * quantization.scales[0]


def dequantized(stored: Array, scales: Array | float, zero: int = 0) -> Array:
    """The float32 numbers that an array of narrow integers stands for."""
    real = derive.converted(stored, np.float32, zero)
    return derive.by_channel(np.multiply, real, np.asarray(scales, np.float32))


def encode(tensor: Tensor, value: Number) -> Number:
    """Turns numbers into a tensor's stored elements.

    A float is quantized if the tensor is. An integer is taken to be a stored element already.
    """
    kind, quantization = maths.kind_of(value), quantization_of(tensor)
    if tensor.dtype == "int64":
        return maths.to_int64(value)
    if kind is Kind.BOOL:
        return maths.to_int(value)
    if tensor.dtype == "float16":
        return round_to_float16(value)
    if quantization is None or kind is Kind.INT:
        return value
    return quantize(tensor, value, 1 / quantization.scales[0])


def wrapped(value: Number, dtype: str) -> Number:
    """Wraps an integer around as a narrow type would. Any but zero is a true boolean."""
    if dtype == "bool":
        return maths.to_int(~maths.equal(value, 0))
    if dtype not in QUANTIZED:
        return value
    limits = np.iinfo(dtype)
    return ((maths.to_int(value) ^ limits.min) & 2**limits.bits - 1) + limits.min


def quantize(
    tensor: Tensor, value: Number, factor: Number, activation: Activation = Activation.NONE
) -> Number:
    """The stored element `value * factor` steps from zero, within the activation's range."""
    base, least, most, offset = _rounding(tensor, activation)
    shifted = maths.multiply_add(value, factor, base)
    # Saturating as a float handles infinities; this order also turns NaN into a limit.
    shifted = maths.minimum(maths.where(shifted > least, shifted, least), most)
    return maths.float_bits(shifted) - offset


def requantize(
    tensor: Tensor, total: Value, factor: Value, activation: Activation, saturates: bool
) -> Number:
    """Turns a sum into a quantized element, by scaling it in float32 and rounding once.

    `saturates` says to narrow it to bytes at once, by instructions that also clamp.
    """
    base, least, most, offset = _rounding(tensor, activation)
    bits = maths.float_bits(maths.multiply_add(maths.to_float(total), factor, base))
    low, high = (int(maths.float_bits(each)) for each in (least, most))
    if not (saturates and tensor.dtype == "int8" and total.lanes in (4, 8, 16)):
        # It is never NaN, and integers take fewer instructions to clamp.
        return maths.clamp(bits, low, high) - offset
    narrow = apply(Operation.SATURATE_TO_INT8, bits, offset)
    narrow = maths.maximum(narrow, low - offset) if low - offset > -128 else narrow
    return convert(maths.minimum(narrow, high - offset) if high - offset < 127 else narrow, INT32)


def _rounding(tensor: Tensor, activation: Activation) -> tuple[float, float, float, int]:
    """The constants with which one multiply-add scales, rounds and adds the zero point.

    They are its addend, the limits of its result, and that result's bits less the element. See
    maths.ROUNDER.
    """
    assert tensor.quantization
    limits, zero, scale = np.iinfo(tensor.dtype), zero_of(tensor), tensor.quantization.scales[0]
    low, high = ACTIVATION_RANGES[activation]
    least = max(limits.min - zero, -math.inf if low is None else np.rint(low / scale))
    most = min(limits.max - zero, math.inf if high is None else np.rint(high / scale))
    base = maths.ROUNDER + zero // 2 * 2  # adding an odd number would move the ties
    return base, float(base + least), float(base + most), maths.ROUNDER_BITS - zero % 2


def finish(node: Node, value: Number, position: int = 0) -> Number:
    """What a node stores for a result: its fused activation applied, then encoded."""
    output, activation = node.outputs[position], node.activation
    if (quantization := quantization_of(output)) and maths.kind_of(value) is Kind.FLOAT:
        return quantize(output, value, 1 / quantization.scales[0], activation)
    low, high = ACTIVATION_RANGES[activation]
    if low is not None:
        value = maths.maximum(value, low)
    if high is not None:
        value = maths.minimum(value, high)
    return encode(output, value)
