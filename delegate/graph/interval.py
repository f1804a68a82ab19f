"""The range of values that an integer tensor can hold."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import numpy as np

from delegate.graph import Tensor
from delegate.graph.limits import MAX_TENSOR_BYTES
from delegate.symbolic import greater, lesser


@dataclass(frozen=True)
class Interval:
    """The integers from `low` to `high`, inclusive."""

    low: int
    high: int

    @classmethod
    def of(cls, tensor: Tensor) -> Interval:
        """The range of a constant's values, or else of the tensor's type.

        It must not hold floats.
        """
        if tensor.data is not None and tensor.data.dtype == object:
            return cls(*(reduce(pick, tensor.data.flat, 0) for pick in (lesser, greater)))
        if tensor.data is not None:
            return cls(int(tensor.data.min(initial=0)), int(tensor.data.max(initial=0)))
        if tensor.dtype == "bool":
            return cls(0, 1)
        limits = np.iinfo(tensor.dtype)
        return cls(limits.min, limits.max)

    @classmethod
    def around(cls, *intervals: Interval) -> Interval:
        """The least interval that holds the given ones and zero, with which many ops fill."""
        ends = [0, *(end for each in intervals for end in (each.low, each.high))]
        return cls(min(ends), max(ends))

    def __contains__(self, other: Interval) -> bool:
        return self.low <= other.low and other.high <= self.high

    def __neg__(self) -> Interval:
        return Interval(-self.high, -self.low)

    def __add__(self, other: Interval) -> Interval:
        return Interval(self.low + other.low, self.high + other.high)

    def __sub__(self, other: Interval) -> Interval:
        return self + -other

    def __mul__(self, other: Interval) -> Interval:
        corners = [a * b for a in (self.low, self.high) for b in (other.low, other.high)]
        return Interval(min(corners), max(corners))

    def __abs__(self) -> Interval:
        return Interval(0, max(-self.low, self.high))

    def summed(self, tensor: Tensor) -> Interval:
        """The range of any sum of the tensor's elements, whatever its shape turns out to be."""
        return self * Interval(0, MAX_TENSOR_BYTES // np.dtype(tensor.dtype).itemsize)

    def __str__(self) -> str:
        return f"{self.low:,} to {self.high:,}"


INT32 = Interval(-(2**31), 2**31 - 1)
EXTENT = Interval(0, INT32.high)  # of an axis
