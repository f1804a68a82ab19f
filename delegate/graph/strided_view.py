"""A view of a tensor as a shape and strides, like NumPy's but with sizes that may be symbolic."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from delegate.errors import require
from delegate.graph.tensor import Array, Shape
from delegate.graph.walk import strides_of
from delegate.symbolic import same


class StridedView(NamedTuple):
    shape: Shape
    strides: Shape  # in elements
    offset: int = 0

    @classmethod
    def dense(cls, shape: Sequence[int]) -> "StridedView":
        return cls(tuple(shape), tuple(strides_of(shape)))

    @property
    def rank(self) -> int:
        return len(self.shape)

    def reshaped(self, shape: Sequence[int]) -> "StridedView":
        """The same elements in another shape. The view must be dense."""
        fits = same(math.prod(self.shape), math.prod(shape))
        require(fits, f"it cannot reshape {list(self.shape)} to {list(shape)}")
        return self.dense(shape)

    def picked(self, axes: Sequence[int]) -> "StridedView":
        """These axes in this order. Any other is fixed at its first element."""
        shape, strides = (tuple(each[axis] for axis in axes) for each in self[:2])
        return StridedView(shape, strides, self.offset)

    def cut(self, axis: int, first: int, count: int, step: int = 1) -> "StridedView":
        """Some elements along an axis, which must all exist."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return StridedView(tuple(shape), tuple(strides), self.offset + first * self.strides[axis])

    def at(self, axis: int, position: int) -> "StridedView":
        """The view of one position on an axis, without that axis."""
        return self.cut(axis, position, 1).picked([x for x in range(self.rank) if x != axis])

    def repeated(self, axis: int, count: int) -> "StridedView":
        """The view with a new axis, along which it repeats."""
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(axis, count)
        strides.insert(axis, 0)
        return StridedView(tuple(shape), tuple(strides), self.offset)

    def broadcast(self, shape: Sequence[int]) -> "StridedView":
        problem = f"it cannot broadcast {list(self.shape)} to {list(shape)}"
        require(self.rank <= len(shape), problem)
        strides = [0] * (len(shape) - self.rank)
        for own, stride, extent in zip(*self[:2], shape[len(strides) :], strict=True):
            kept = own != 1 and same(own, extent)
            require(kept or same(own, 1), problem)
            strides.append(stride if kept else 0)
        return StridedView(tuple(shape), tuple(strides), self.offset)

    def of(self, array: Array) -> Array:
        """The elements of an array that this view has."""
        if array.dtype == object:
            return np.array(array.reshape(-1)[self.of(np.arange(array.size))], object)
        flat = np.ascontiguousarray(array).reshape(-1)[self.offset if all(self.shape) else 0 :]
        strides = [stride * flat.itemsize for stride in self.strides]
        return as_strided(flat, self.shape, strides, writeable=False)
