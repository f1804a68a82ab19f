"""How each element type lies in device memory, and how a kernel unpacks sub-byte ones."""

from collections.abc import Callable

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.kernel import Storage
from delegate.codegen.values import Value, lane_numbers
from delegate.graph import Array, Tensor, derive
from delegate.sizes import ceil_div

STORAGE = {storage.value: storage for storage in Storage} | {
    "bool": Storage.UINT8,
    **dict.fromkeys(derive.SUB_BYTE, Storage.INT32),  # several to a word
    "complex64": Storage.FLOAT32,  # kernels address its floats: each real part, then its imaginary
}


def bits_of(tensor: Tensor) -> int:
    """The width of an element of a sub-byte tensor, or of an 8-bit one."""
    return derive.SUB_BYTE.get(tensor.dtype, 8)


def per_word(tensor: Tensor) -> int:
    return 32 // bits_of(tensor)


def stored_size(tensor: Tensor) -> int:
    """A tensor's size in units of its storage type."""
    if tensor.is_sub_byte:
        return ceil_div(tensor.size, per_word(tensor))
    return tensor.size * (2 if tensor.dtype == "complex64" else 1)


def stored_bytes(tensor: Tensor, storage: Storage | None = None) -> int:
    return stored_size(tensor) * (storage or STORAGE[tensor.dtype]).itemsize


def to_storage(data: Array) -> Array:
    """Converts an array to its storage type."""
    if data.dtype == np.complex64:
        return derive.contiguous(data).view(np.float32).reshape(*data.shape, 2)
    return derive.converted(np.asarray(data), STORAGE[data.dtype.name].value)


def load_sub_byte(
    load_word: Callable[[Index], Value], tensor: Tensor, position: Index, lanes: int
) -> Value:
    """Loads neighbouring elements of a sub-byte tensor."""
    bits, count = bits_of(tensor), per_word(tensor)
    first, skipped = divmod(position, count)
    places, sign = lane_numbers(lanes) + skipped.value, 1 << bits - 1
    aligned = count % lanes == 0 and position.is_multiple_of(lanes)
    words = load_word(first).splat(lanes)
    for step in range(1, 1 if aligned else ceil_div(skipped.high + lanes, count)):
        following = load_word((first + step).clamped(stored_size(tensor)))
        words = maths.where(places >= step * count, following, words)
    signed: Value = ((words >> (places & count - 1) * bits) & 2 * sign - 1 ^ sign) - sign
    return signed
