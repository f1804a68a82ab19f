"""The array functions with which weights are packed, each of which an exported library can repeat.

A constant that is made with these needs no room in such a library: see provenance.py. One that is
made in any other way is still right, and the library holds a copy of it.
"""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.typing import DTypeLike

from delegate.graph.provenance import (
    TYPES,
    Array,
    Parameter,
    Rearrangement,
    Step,
    memory_order,
    recorder,
)

BY_CHANNEL = {Step.SUBTRACT: np.subtract, Step.MULTIPLY: np.multiply, Step.DIVIDE: np.divide}
CONVERSIONS = {
    *((each, "float32") for each in ("int8", "uint8", "int16", "int32", "int64", "float16")),
    *((each, "int16") for each in ("int8", "uint8")),
    ("float32", "float16"),
    ("int16", "int32"),
}
SUB_BYTE = {"int2": 2, "int4": 4}  # the bits of each type that has several elements in a byte
INT8 = TYPES.index("int8")
TAPS = 3  # along a side of a filter that Winograd's transform takes
FILTERS_IN_CACHE = 1 << 12


def rearranged(data: Array, how: Rearrangement) -> Array:
    """`how(data)`, for a function that only moves, repeats or drops elements."""
    result = how(data)
    return into.rearranged(result, data, how) if (into := recorder()) else result


def contiguous(data: Array) -> Array:
    return rearranged(data, np.ascontiguousarray)


def joined(parts: Sequence[Array]) -> Array:
    """The elements of all the parts, end to end."""
    return _noted(np.concatenate([np.ravel(each) for each in parts]), Step.JOIN, parts)


def inserted(data: Array, axis: int, at: int, count: int, byte: int = 0) -> Array:
    """The data with `count` more places before index `at` of an axis, which are full of a byte."""
    if not count:
        return data
    shape = [extent + count * (number == axis) for number, extent in enumerate(data.shape)]
    order = memory_order(data)
    result, inner = np.empty([shape[each] for each in order], data.dtype), order.index(axis)
    source = data.transpose(order)
    old, new = np.moveaxis(source, inner, 0), np.moveaxis(result, inner, 0)
    new[:at], new[at + count :] = old[:at], old[at:]
    new[at : at + count] = np.full(data.itemsize, byte, np.uint8).view(data.dtype)[0]
    run = math.prod(result.shape[inner + 1 :]) * data.itemsize
    sizes = at * run, count * run, (data.shape[axis] - at) * run
    return _noted(result, Step.INSERT, [source], *sizes, byte).transpose(np.argsort(order))


def padded(data: Array, axis: int, multiple: int, byte: int = 0) -> Array:
    """The data with an axis made up to a multiple, by places that are full of a byte."""
    return inserted(data, axis, data.shape[axis], -data.shape[axis] % multiple, byte)


def scattered(values: Array, positions: Array, size: int) -> Array:
    """A flat array of zeros, but for a value at each position."""
    dense = np.zeros(size, values.dtype)
    dense[positions] = values
    if not (into := recorder()):
        return dense
    present = np.zeros(size, bool)
    present[positions] = True
    # Where the values come in blocks, one bit stands for a block.
    block = math.gcd(size, int(np.gcd.reduce(np.flatnonzero(present[1:] != present[:-1]) + 1))) or 1
    bits = np.packbits(present[::block], bitorder="little").tobytes()
    return into.derived(dense, Step.SCATTER, [values], block * values.itemsize, bits)


def compressed(data: Array, stride: int) -> Array:
    """Lists the floats that are not zero in some segments, which lie as [..., row, element].

    The result is in int32 words. It has the number of turns before each segment, then that of them
    all, and then the turns. A turn has a pair for each of its segment's rows: the place of the
    row's next element times the stride, and that element. A row that has run out has zeros.
    """
    bits = data.view(np.int32).reshape(-1, *data.shape[-2:])
    present = bits & 0x7FFFFFFF != 0
    starts = np.append(0, np.cumsum(present.sum(2).max(1)))
    segment, row, place = np.nonzero(present)
    turn = starts[segment] + np.cumsum(present, 2, np.int32)[present] - 1
    pairs = np.zeros((starts[-1], bits.shape[1], 2), np.int32)
    pairs[turn, row, 0], pairs[turn, row, 1] = place * stride, bits[present]
    result = np.concatenate([starts.astype(np.int32), pairs.ravel()])
    return _noted(result, Step.COMPRESS, [data], *bits.shape[1:], stride)


def converted(data: Array, dtype: DTypeLike, zero: int = 0) -> Array:
    """The data in another type, less a zero point. It is the data itself if nothing changes."""
    result = data.astype(dtype, copy=bool(zero))
    if zero:
        result -= zero
    if not recorder():
        return result
    if (types := (data.dtype.name, result.dtype.name)) == ("bool", "uint8"):
        return _elementwise(result, Step.JOIN, data)
    if types not in CONVERSIONS:
        return result
    return _elementwise(result, Step.CONVERT, data, *map(TYPES.index, types), zero)


def unpacked(data: Array, dtype: str) -> Array:
    """Elements of a sub-byte type as flat int8. A byte's first is in its lowest bits."""
    data, rest = data.view(np.int8), 8 - SUB_BYTE[dtype]
    parts = [data << lift >> rest for lift in range(rest, -1, -SUB_BYTE[dtype])]
    return _noted(np.stack(parts, -1).ravel(), Step.CONVERT, [data], TYPES.index(dtype), INT8, 0)


def packed(elements: Array, dtype: str) -> Array:
    """Undoes `unpacked`, along the last axis."""
    bits = SUB_BYTE[dtype]
    together, mask = np.ascontiguousarray(elements).view(f"u{8 // bits}"), (1 << bits) - 1
    parts = (together >> (8 - bits) * at & mask << bits * at for at in range(8 // bits))
    result = reduce(np.bitwise_or, parts).astype(np.uint8)
    return _noted(result, Step.CONVERT, [elements], INT8, TYPES.index(dtype), 0)


def riffled(words: Array) -> Array:
    """Moves each word's first four int4 elements to the high halves of its bytes.

    The other four go to the low halves.
    """

    def spread(four: Array) -> Array:
        apart = (four | four << 8) & 0x00FF00FF
        return (apart | apart << 4) & 0x0F0F0F0F

    bits = words.view(np.uint32)
    result = spread(bits & 0xFFFF) << 4 | spread(bits >> 16)
    return _elementwise(result.view(words.dtype), Step.RIFFLE, words)


def flipped(words: Array, mask: int) -> Array:
    """32-bit words with some bits of each inverted."""
    if not mask:
        return words
    result = (words.view(np.uint32) ^ np.uint32(mask)).view(words.dtype)
    return _elementwise(result, Step.FLIP, words, mask)


def by_channel(operator: np.ufunc, data: Array, operands: Array) -> Array:
    """Subtracts, multiplies by or divides by an array that broadcasts to the data's shape."""
    result: Array = operator(data, operands)
    if not recorder() or result.dtype != np.float32 or not result.size:
        return result
    every = np.broadcast_to(operands, data.shape).transpose(memory_order(result))
    varying = [axis for axis in range(every.ndim) if every.strides[axis] and every.shape[axis] > 1]
    first, end = (varying[0], varying[-1] + 1) if varying else (0, 0)
    table = every[tuple(slice(None if first <= axis < end else 1) for axis in range(every.ndim))]
    step = next(step for step, each in BY_CHANNEL.items() if each is operator)
    return _elementwise(result, step, data, math.prod(every.shape[end:]), table.tobytes())


def summed(data: Array, axes: tuple[int, ...], zero: int = 0, factor: int = 1) -> Array:
    """Sums 8-bit elements less their zero point, and multiplies by a factor, all modulo 2³²."""
    run = math.prod(data.shape[axis] for axis in axes)
    sums = data.sum(axes, np.int32).astype(np.int64)
    result = ((sums - zero * run) * factor).astype(np.int32)
    if not recorder() or data.dtype.name not in ("int8", "uint8"):
        return result
    inner = [axis for axis in memory_order(data) if axis in axes]
    rows = data.transpose(*(axis for axis in range(data.ndim) if axis not in axes), *inner)
    return _noted(result, Step.SUM, [rows], TYPES.index(data.dtype.name), run, zero, factor)


def winograd_filters(weights: Array, factors: Array) -> Array:
    """Winograd's transform of 3x3 filters, from [column, y, x, depth] to [y, x, column, depth].

    The first factor is for the point zero. Each pair of points then has one for each tap. A matrix
    product would round as each machine's BLAS likes, and this gives the same bits everywhere.
    """
    columns, depth = weights.shape[0], weights.shape[-1]
    points = 2 + 2 * (len(factors) // TAPS)
    result = np.empty((points, points, columns, depth), np.float32)
    batch = max(FILTERS_IN_CACHE // max(depth, 1), 1)
    with np.errstate(all="ignore"):
        for first in range(0, columns, batch):
            taps = np.ascontiguousarray(weights[first : first + batch].transpose(2, 1, 0, 3))
            lines = np.empty((points, *taps.shape[1:]), np.float32)
            _at_points(taps, factors, lines)
            _at_points(lines.swapaxes(0, 1), factors, result[:, :, first : first + batch])
    return _noted(result, Step.WINOGRAD, [weights], depth, factors.tobytes())


def _at_points(taps: Array, factors: Array, values: Array) -> None:
    np.multiply(taps[0], factors[0], out=values[0])
    for pair, (first, second, third) in enumerate(factors[1:].reshape(-1, TAPS)):
        even, odd = taps[0] * first, taps[1] * second
        even += taps[2] * third
        np.add(even, odd, out=values[2 * pair + 1])
        np.subtract(even, odd, out=values[2 * pair + 2])
    values[-1] = taps[2]


def _noted(result: Array, step: Step, inputs: Sequence[Array], *parameters: Parameter) -> Array:
    return into.derived(result, step, inputs, *parameters) if (into := recorder()) else result


def _elementwise(result: Array, step: Step, data: Array, *parameters: Parameter) -> Array:
    """Notes a step in the order in which its result lies, so that it needs no transposition."""
    if not recorder():
        return result
    order = memory_order(result)
    noted = _noted(result.transpose(order), step, [data.transpose(order)], *parameters)
    return noted.transpose(np.argsort(order))
