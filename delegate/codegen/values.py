"""Typed expressions: what a kernel computes with."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import Any

import numpy as np


class Kind(Enum):
    """An arithmetic type. Floats and integers have 32 bits, whatever they are stored as."""

    FLOAT = "float"
    INT = "int"
    BOOL = "bool"


class Value:
    """A scalar, or a vector of `lanes` elements.

    A value has no side effects, and is computed where a statement first needs it. One that
    is `mutable` reads a variable, so each statement computes it afresh.
    """

    __slots__ = ("args", "detail", "kind", "lanes", "mutable", "op")
    __array_ufunc__ = None  # makes a NumPy scalar on the left defer to our operators

    def __init__(
        self, op: str, kind: Kind, lanes: int = 1, args: Sequence[Value] = (), detail: Any = None
    ) -> None:
        self.op, self.kind, self.lanes, self.args, self.detail = op, kind, lanes, args, detail
        self.mutable: bool = op == "variable" or any(arg.mutable for arg in args)

    def __bool__(self) -> bool:
        raise TypeError("a kernel value is unknown while building: use where() or when()")

    def __add__(self, other: Any) -> Value:
        return apply("add", self, other)

    def __radd__(self, other: Any) -> Value:
        return apply("add", other, self)

    def __sub__(self, other: Any) -> Value:
        return apply("sub", self, other)

    def __rsub__(self, other: Any) -> Value:
        return apply("sub", other, self)

    def __mul__(self, other: Any) -> Value:
        return apply("mul", self, other)

    def __rmul__(self, other: Any) -> Value:
        return apply("mul", other, self)

    def __truediv__(self, other: Any) -> Value:
        return apply("div", self, other)

    def __rtruediv__(self, other: Any) -> Value:
        return apply("div", other, self)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __lt__(self, other: Any) -> Value:
        return apply("less", self, other, kind=Kind.BOOL)

    def __le__(self, other: Any) -> Value:
        return apply("less_equal", self, other, kind=Kind.BOOL)

    def __gt__(self, other: Any) -> Value:
        return apply("less", other, self, kind=Kind.BOOL)

    def __ge__(self, other: Any) -> Value:
        return apply("less_equal", other, self, kind=Kind.BOOL)

    def __and__(self, other: Any) -> Any:
        if isinstance(other, bool):
            return self if other else False
        return apply("and" if self.kind is Kind.BOOL else "bit_and", self, other)

    def __or__(self, other: Any) -> Any:
        if isinstance(other, bool):
            return True if other else self
        return apply("or", self, other)

    __rand__ = __and__
    __ror__ = __or__

    def __invert__(self) -> Value:
        return apply("not", self)

    def __xor__(self, other: Any) -> Value:
        return apply("bit_xor", self, other)

    def __rshift__(self, other: Any) -> Value:
        return apply("shift_right", self, other)

    def part(self, start: int, lanes: int = 1) -> Value:
        """Some neighbouring lanes."""
        if lanes == self.lanes:
            return self
        return Value("part", self.kind, lanes, (self,), start)

    def splat(self, lanes: int) -> Value:
        """A scalar repeated in every lane."""
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, f"cannot widen {self.lanes} lanes to {lanes}"
        return Value("splat", self.kind, lanes, (self,))


Condition = Value | bool  # a Python bool where the answer is known while building


def literal(number: Any, kind: Kind, lanes: int = 1) -> Value:
    if kind is Kind.FLOAT:
        with np.errstate(over="ignore"):
            return Value("literal", kind, detail=float(np.float32(number))).splat(lanes)
    exact = int(number) if kind is Kind.INT else bool(number)
    assert exact == number, f"{number} is not of kind {kind.value}"
    return Value("literal", kind, detail=exact).splat(lanes)


def unify(operands: Sequence[Any], lanes: int = 1) -> list[Value]:
    """Gives numbers the kind of the values beside them, and widens scalars to match vectors."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    if values:
        kind = values[0].kind
        assert all(value.kind is kind for value in values), "operands differ in kind"
    else:
        kind = Kind.FLOAT if any(isinstance(each, float) for each in operands) else Kind.INT
    lanes = max([lanes, *(value.lanes for value in values)])
    return [
        operand.splat(lanes) if isinstance(operand, Value) else literal(operand, kind, lanes)
        for operand in operands
    ]


def apply(op: str, *operands: Any, kind: Kind | None = None) -> Value:
    args = unify(operands)
    return Value(op, kind or args[0].kind, args[0].lanes, args)


def stack(scalars: Sequence[Value]) -> Value:
    """A vector made of scalars."""
    if len(scalars) == 1:
        return scalars[0]
    return Value("stack", scalars[0].kind, len(scalars), scalars)
