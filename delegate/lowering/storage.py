"""How each element type lies in device memory, and how a kernel unpacks int4 from words."""

from collections.abc import Callable

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.kernel import Storage
from delegate.codegen.values import Value, lane_numbers
from delegate.graph import Array, Tensor, derive
from delegate.sizes import ceil_div

# Devices have no 64-bit integers; we take int64 values only if they are proved to fit 32.
STORAGE = {storage.value: storage for storage in Storage} | {
    "bool": Storage.UINT8,
    "int64": Storage.INT32,
    "int4": Storage.INT32,  # eight to a word
    "complex64": Storage.FLOAT32,  # kernels address its floats: each real part, then its imaginary
}

PER_WORD, BITS = 8, 4  # of int4 elements


def stored_size(tensor: Tensor) -> int:
    """A tensor's size in units of its storage type."""
    if tensor.dtype == "int4":
        return -(-tensor.size // 8)
    return tensor.size * (2 if tensor.dtype == "complex64" else 1)


def stored_bytes(tensor: Tensor, storage: Storage | None = None) -> int:
    return stored_size(tensor) * (storage or STORAGE[tensor.dtype]).itemsize


def to_storage(data: Array) -> Array:
    """Converts an array to its storage type.

    It saturates int64, so that an index that is out of range stays out of range.
    """
    if data.dtype == np.complex64:
        return derive.contiguous(data).view(np.float32).reshape(*data.shape, 2)
    return derive.converted(np.asarray(data), STORAGE[data.dtype.name].value)


def load_nibbles(
    load_word: Callable[[Index], Value], size: int, position: Index, lanes: int
) -> Value:
    """Loads neighbouring elements of an int4 tensor that has `size` of them."""
    first, skipped = divmod(position, PER_WORD)
    places = lane_numbers(lanes) + skipped.value
    aligned = PER_WORD % lanes == 0 and position.is_multiple_of(lanes)
    words = load_word(first).splat(lanes)
    for step in range(1, 1 if aligned else ceil_div(skipped.high + lanes, PER_WORD)):
        following = load_word((first + step).clamped(ceil_div(size, PER_WORD)))
        words = maths.where(places >= step * PER_WORD, following, words)
    signed: Value = ((words >> (places & PER_WORD - 1) * BITS) & 15 ^ 8) - 8
    return signed
