"""Index arithmetic that knows its own range and alignment.

That knowledge removes bounds checks and divisions while building, and tells a renderer when
a vector access is aligned. Factors and ranges may be symbolic, where an extent is free.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from delegate.codegen.maths import clamp, maximum, minimum, to_int, where
from delegate.codegen.operations import Operation
from delegate.codegen.scalars import INT32
from delegate.codegen.values import Condition, Value, apply, literal
from delegate.process.forking import cached_property
from delegate.symbolic import (
    SymInt,
    exact_quotient,
    gcd,
    greater,
    is_fixed,
    least,
    lesser,
    surely_less,
)
from delegate.symbolic import polynomials as poly
from delegate.symbolic.integers import terms_of


@dataclass(frozen=True, eq=False)
class _Unknown:
    value: Value
    low: int
    high: int


_ONE = _Unknown(literal(1, INT32), 1, 1)  # its factor is the symbolic part of an offset
NEAR_ZERO = 1 << 16


class Index:
    """An integer of the form `offset` plus a sum of bounded unknowns, each times a size."""

    def __init__(self, offset: int = 0, terms: dict[_Unknown, int] | None = None) -> None:
        terms = terms or {}
        if type(offset) is SymInt or _ONE in terms:
            offset, varying = poly.split_constant(terms_of(offset + terms.get(_ONE, 0)))
            terms = {u: f for u, f in (terms | {_ONE: SymInt.of(varying)}).items() if f}
        self.offset = self.low = self.high = offset
        self._terms = terms
        for unknown, factor in terms.items():
            low, high = unknown.low * factor, unknown.high * factor
            if (least(factor) if type(factor) is SymInt else factor) < 0 and unknown is not _ONE:
                falls = surely_less(factor, 1)
                low, high = (high, low) if falls else (lesser(low, high), greater(low, high))
            self.low += low
            self.high += high

    @classmethod
    def bounded(cls, value: Value, low: int, high: int) -> Index:
        """An index for a scalar that the caller knows to lie from `low` to `high`, inclusive."""
        is_known = is_fixed(low) and least(low - high) >= 0
        return cls(low) if is_known else cls(0, {_Unknown(value, low, high): 1})

    @classmethod
    def from_data(cls, value: Value, extent: int) -> Index:
        """An index for an integer loaded from memory, clamped to `range(extent)`.

        Memory may hold anything, as it does in a warm-up.
        """
        return cls.bounded(to_int(clamp(value, 0, greater(extent - 1, 0))), 0, extent - 1)

    @cached_property
    def value(self) -> Value:
        parts = [value if factor == 1 else value * factor for value, factor in self.terms]
        if self.offset or not parts:
            parts.append(literal(self.offset, INT32))
        return sum(parts[1:], parts[0])

    @property
    def terms(self) -> list[tuple[Value, int]]:
        """The index's unknowns, each with its factor."""
        pairs = self._terms.items()
        return [_as_term(factor) if u is _ONE else (u.value, factor) for u, factor in pairs]

    def rewritten(self, rewrite: Callable[[Value], Value]) -> Index:
        """This index with an equal value in place of each unknown's, or itself if none changes."""
        values = {unknown: rewrite(unknown.value) for unknown in self._terms}
        changes = {u: _Unknown(x, u.low, u.high) for u, x in values.items() if x is not u.value}
        terms = {changes.get(unknown, unknown): factor for unknown, factor in self._terms.items()}
        return Index(self.offset, terms) if changes else self

    def is_multiple_of(self, step: int) -> bool:
        return gcd(self.offset, *self._terms.values()) % step == 0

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
        whole, left, shift = {}, {}, 0
        for unknown, factor in self._terms.items():
            if (times := exact_quotient(factor, divisor)) is not None:
                whole[unknown] = times
            else:
                left[unknown] = factor
        rest = Index(self.offset, left)
        if _ONE in left or not is_fixed(divisor):
            offset = terms_of(self.offset + left.get(_ONE, 0))
            shift = SymInt.of(poly.divide(offset, terms_of(divisor))[0])
            if not surely_less(-1, rest.low - shift * divisor):
                shift = 0
            rest -= shift * divisor
        quotient, lowest = Index(shift, whole), least(rest.low)
        if lowest < -NEAR_ZERO and not is_fixed(rest.low) and _is_power_of_two(divisor):
            carry = rest.value >> divisor.bit_length() - 1
            return (
                quotient + Index.bounded(carry, rest.low // divisor, rest.high // divisor),
                Index.bounded(rest.value & divisor - 1, 0, divisor - 1),
            )
        # Shaders leave division of negative numbers undefined, so the rest starts from zero.
        if is_fixed(divisor) or lowest < 0:
            shift = (rest.low if lowest < -NEAR_ZERO else lowest) // divisor
            quotient, rest = quotient + shift, rest - shift * divisor
        if surely_less(rest.high, divisor):
            return quotient, rest
        carry, remainder = _divided(rest.value, rest.high, divisor)
        # Of a range that is a whole number of divisors, this finds the last with no new atom.
        count = exact_quotient(rest.high + 1, divisor)
        return (
            quotient + Index.bounded(carry, 0, count - 1 if count else rest.high // divisor),
            Index.bounded(remainder, 0, divisor - 1),
        )

    def __floordiv__(self, divisor: int) -> Index:
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return divmod(self, divisor)[1]

    def __lt__(self, limit: int) -> Condition:
        below = surely_less(self.high, limit)
        return below if below or surely_less(limit - 1, self.low) else self.value < limit

    def __ge__(self, limit: int) -> Condition:
        above = surely_less(limit - 1, self.low)
        return above if above or surely_less(self.high, limit) else self.value >= limit

    def within(self, extent: int) -> Condition:
        return (self >= 0) & (self < extent)

    def clamped(self, extent: int) -> Index:
        """The nearest index that lies in `range(extent)`."""
        raised, lowered = least(self.low) < 0, not surely_less(self.high, extent)
        if not (raised or lowered):
            return self
        value = maximum(self.value, 0) if raised else self.value
        value = minimum(value, extent - 1) if lowered else value
        if is_fixed(self.low, self.high, extent):
            low, high = (min(max(end, 0), extent - 1) for end in (self.low, self.high))
            return Index.bounded(value, low, high)
        low = max(min(least(self.low), least(extent - 1)), 0)
        high = extent - 1 if lowered or least(self.high) < 0 else self.high
        return Index.bounded(value, low, high)

    def or_zero(self, valid: Condition) -> Index:
        """This index where it is valid, and elsewhere zero, which is always safe to read."""
        if isinstance(valid, bool):
            return self if valid else Index()
        step = gcd(self.offset, *self._terms.values(), 16)  # keeps the alignment known
        reduced = self // step
        return Index.bounded(where(valid, reduced.value, 0), 0, _at_least_zero(reduced.high)) * step

    def known_within(self, extent: int) -> Index:
        """This index, inside a branch that has tested it to lie in `range(extent)`."""
        lowest, below = least(self.low), surely_less(self.high, extent)
        if lowest >= 0 and below:
            return self
        return Index.bounded(self.value, max(lowest, 0), self.high if below else extent - 1)


def _as_term(size: int) -> tuple[Value, int]:
    return literal(size // gcd(size), INT32), gcd(size)


def _at_least_zero(high: int) -> int:
    return high if is_fixed(high) else greater(high, 0)


def _is_power_of_two(number: int) -> bool:
    return is_fixed(number) and number.bit_count() == 1


def _divided(value: Value, high: int, divisor: int) -> tuple[Value, Value]:
    """The quotient and remainder of a value from 0 to `high`.

    Where the range allows, it takes one 32-bit product. A compiler would need a 64-bit one.
    """
    if not is_fixed(divisor):  # it may be zero in a branch that is not taken
        quotient = apply(Operation.DIVIDE_UNSIGNED, value, maximum(literal(divisor, INT32), 1))
        return quotient, value - quotient * divisor
    high = -least(-high)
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
    step = gcd(width, extent)  # keeps the alignment known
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
        if runs and (extent == 1 or runs[-1][1] == (own != 1)):
            runs[-1] = runs[-1][0] * extent, runs[-1][1]
        elif extent not in (0, 1):
            runs.append((extent, own != 1))
    coordinates = unflatten(position, [extent for extent, _ in runs])
    result = Index()
    for coordinate, (extent, kept) in zip(coordinates, runs, strict=True):
        result = result * extent + coordinate if kept else result
    return result
