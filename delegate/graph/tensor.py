"""Tensors and their quantization, as plain data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from delegate.graph.derive import SUB_BYTE, unpacked

Shape = tuple[int, ...]
Array = NDArray[Any]
Record = TypeVar("Record")


def changed(record: Record, **fields: Any) -> Record:
    """A copy of a dataclass with some fields replaced.

    dataclasses.replace would be half the cost of specialising a graph.
    """
    copy = object.__new__(type(record))
    vars(copy).update(vars(record), **fields)
    return copy


@dataclass(frozen=True, eq=False)
class Blocks:
    """Blockwise scales: each row of a matrix has one for every `size` elements."""

    size: int
    scales: Array  # as [row, block]


@dataclass(frozen=True)
class Quantization:
    """The scales and zero points for which real = scale * (stored - zero_point).

    There is one pair, or one for each index along `axis`.
    """

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int = 0
    blocks: Blocks | None = None  # further scales, of int4 weights
    weight_only: bool = False  # the file dequantizes them, so their products are to be in float

    @property
    def per_channel(self) -> bool:
        return len(self.scales) > 1

    def as_bytes(self) -> bytes:
        """Every field as bytes, for a digest."""
        pairs = np.fromiter(self.scales + self.zero_points, np.float64)
        size, blocks = (self.blocks.size, self.blocks.scales.tobytes()) if self.blocks else (0, b"")
        head = repr((self.axis, pairs.size, size, self.weight_only))
        return head.encode() + pairs.tobytes() + blocks


@dataclass(frozen=True)
class Resource:
    """A resource variable, whose value a tensor carries into or out of a partition."""

    name: str
    first_value: bytes = b""  # repeated until the variable is full; empty if nothing sets one


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor's type, shape and quantization, and its data if it is a constant.

    Tensors are compared by identity. `index` is the interpreter's, or -1 for a tensor of our own.
    """

    dtype: str
    shape: Shape
    index: int = -1
    quantization: Quantization | None = None
    data: Array | None = None  # for a sub-byte type, its flat bytes: see `elements`
    is_variable: bool = False
    has_unknown_size: bool = False  # the file marks an axis as one that users resize
    unknown_axes: tuple[int, ...] = ()  # which those are, in a tensor that was read from a file
    fault: str | None = None  # why the tensor could not be read, if it could not
    resource: Resource | None = None

    @classmethod
    def constant(cls, data: Array) -> Tensor:
        return cls(data.dtype.name, data.shape, data=data)

    def with_shape(self, shape: Shape) -> Tensor:
        return changed(self, shape=shape)

    @property
    def is_sub_byte(self) -> bool:
        return self.dtype in SUB_BYTE

    @property
    def elements(self) -> Array:
        """A constant's data, in its shape. A sub-byte type is unpacked afresh, to int8."""
        assert self.data is not None
        if not self.is_sub_byte:
            return self.data
        return unpacked(self.data, self.dtype)[: self.size].reshape(self.shape)

    @property
    def blocks(self) -> Blocks | None:
        return self.quantization.blocks if self.quantization else None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)
