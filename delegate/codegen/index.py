"""Index arithmetic that knows its own range and alignment.

That knowledge removes bounds checks and divisions while building, and tells a renderer when
a vector access is aligned.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from delegate.codegen.maths import clamp, maximum, minimum, where
from delegate.codegen.operations import Operation
from delegate.codegen.scalars import INT32
from delegate.codegen.values import Condition, Value, apply, literal
from delegate.process.forking import cached_property


@dataclass(frozen=True, eq=False)
class _Unknown:
    value: Value
    low: int
    high: int


class Index:
    """An integer of the form `offset` plus a sum of bounded unknowns, each times a constant."""

    def __init__(self, offset: int = 0, terms: dict[_Unknown, int] | None = None) -> None:
        self.offset = self.low = self.high = offset
        self._terms = terms or {}
        for unknown, factor in self._terms.items():
            ends = unknown.low * factor, unknown.high * factor
            self.low += min(ends)
            self.high += max(ends)

    @classmethod
    def bounded(cls, value: Value, low: int, high: int) -> Index:
        """An index for a scalar that the caller knows to lie from `low` to `high`, inclusive."""
        return cls(low) if low >= high else cls(0, {_Unknown(value, low, high): 1})

    @classmethod
    def from_data(cls, value: Value, extent: int) -> Index:
        """An index for an integer loaded from memory, clamped to `range(extent)`.

        Memory may hold anything, as it does in a warm-up.
        """
        return cls.bounded(clamp(value, 0, max(extent - 1, 0)), 0, extent - 1)

    @cached_property
    def value(self) -> Value:
        parts = [u.value if factor == 1 else u.value * factor for u, factor in self._terms.items()]
        if self.offset or not parts:
            parts.append(literal(self.offset, INT32))
        return sum(parts[1:], parts[0])

    @property
    def terms(self) -> list[tuple[Value, int]]:
        """The index's unknowns, each with its factor."""
        return [(unknown.value, factor) for unknown, factor in self._terms.items()]

    def lowest(self, is_known: Callable[[Value], bool]) -> tuple[Index, int]:
        """The least that the index can be given only some unknowns, and how much more it may be."""
        known = {unknown: x for unknown, x in self._terms.items() if is_known(unknown.value)}
        rest = Index(0, {unknown: x for unknown, x in self._terms.items() if unknown not in known})
        return Index(self.offset + rest.low, known), rest.high - rest.low

    def is_multiple_of(self, step: int) -> bool:
        return math.gcd(self.offset, *self._terms.values()) % step == 0

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.offset + other, self._terms)
        terms = dict(self._terms)
        for unknown, factor in other._terms.items():
            terms[unknown] = terms.get(unknown, 0) + factor
        return Index(self.offset + other.offset, {u: f for u, f in terms.items() if f})

    def __mul__(self, factor: int) -> Index:
        terms = {unknown: own * factor for unknown, own in self._terms.items() if factor}
        return Index(self.offset * factor, terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        whole = {u: f // divisor for u, f in self._terms.items() if f % divisor == 0}
        rest = Index(self.offset, {u: f for u, f in self._terms.items() if f % divisor})
        # Shaders leave division of negative numbers undefined, so the rest starts from zero.
        shift = rest.low // divisor
        quotient, rest = Index(shift, whole), rest - shift * divisor
        if rest.high < divisor:
            return quotient, rest
        carry, remainder = _divided(rest.value, rest.high, divisor)
        return (
            quotient + Index.bounded(carry, 0, rest.high // divisor),
            Index.bounded(remainder, 0, divisor - 1),
        )

    def __floordiv__(self, divisor: int) -> Index:
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return divmod(self, divisor)[1]

    def __lt__(self, limit: int) -> Condition:
        return self.value < limit if self.low < limit <= self.high else self.high < limit

    def __ge__(self, limit: int) -> Condition:
        return self.value >= limit if self.low < limit <= self.high else self.low >= limit

    def within(self, extent: int) -> Condition:
        return (self >= 0) & (self < extent)

    def clamped(self, extent: int) -> Index:
        """The nearest index that lies in `range(extent)`."""
        if self.low >= 0 and self.high < extent:
            return self
        value = maximum(self.value, 0) if self.low < 0 else self.value
        value = minimum(value, extent - 1) if self.high >= extent else value
        low, high = (min(max(end, 0), extent - 1) for end in (self.low, self.high))
        return Index.bounded(value, low, high)

    def or_zero(self, valid: Condition) -> Index:
        """This index where it is valid, and elsewhere zero, which is always safe to read."""
        if isinstance(valid, bool):
            return self if valid else Index()
        step = math.gcd(self.offset, *self._terms.values(), 16)  # keeps the alignment known
        return Index.bounded(where(valid, (self // step).value, 0), 0, self.high // step) * step

    def known_within(self, extent: int) -> Index:
        """This index, inside a branch that has tested it to lie in `range(extent)`."""
        if self.low >= 0 and self.high < extent:
            return self
        return Index.bounded(self.value, max(self.low, 0), min(self.high, extent - 1))


def _divided(value: Value, high: int, divisor: int) -> tuple[Value, Value]:
    """The quotient and remainder of a value from 0 to `high`.

    Where the range allows, it takes one 32-bit product. A compiler would need a 64-bit one.
    """
    shift = (high * divisor).bit_length()
    factor = -(-(1 << shift) // divisor)
    if divisor.bit_count() == 1 or high * factor >= 2**31:
        return apply(Operation.QUOTIENT, value, divisor), apply(Operation.REMAINDER, value, divisor)
    quotient = value * factor >> shift
    return quotient, value - quotient * divisor


def block_start(block: Index, width: int, extent: int) -> Index:
    """Where a block of an axis starts. The last one moves back to end with the axis.

    Computing a few results twice is cheaper than having other code for a shorter block.
    """
    step = math.gcd(width, extent)  # keeps the alignment known
    start = block * (width // step)
    return start.clamped((extent - width) // step + 1) * step


def flatten(coordinates: Sequence[Index | int], shape: Sequence[int]) -> Index:
    """The row-major position of an element."""
    position = Index()
    for coordinate, extent in zip(coordinates, shape, strict=True):
        position = position * extent + coordinate
    return position


def unflatten(position: Any, shape: Sequence[int]) -> list[Any]:
    """The coordinates of a row-major position, given as an Index or a NumPy array."""
    coordinates = []
    for extent in reversed(shape[1:]):
        position, coordinate = divmod(position, extent)
        coordinates.append(coordinate)
    return [position, *reversed(coordinates)] if shape else []


def broadcast_position(position: Index, shape: Sequence[int], source: Sequence[int]) -> Index:
    """Where the element at `position` of `shape` comes from, when `source` is broadcast to it."""
    runs: list[tuple[int, bool]] = []  # neighbouring axes that behave alike need one division
    for extent, own in zip(shape, [1] * (len(shape) - len(source)) + list(source), strict=True):
        if runs and (extent == 1 or runs[-1][1] == (own == extent)):
            runs[-1] = runs[-1][0] * extent, runs[-1][1]
        elif extent > 1:
            runs.append((extent, own == extent))
    coordinates = unflatten(position, [extent for extent, _ in runs])
    result = Index()
    for coordinate, (extent, kept) in zip(coordinates, runs, strict=True):
        result = result * extent + coordinate if kept else result
    return result
