"""Typed expressions: what a kernel computes with."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from delegate.codegen.operations import NUMBERS, Operation
from delegate.codegen.scalars import FLOAT32, INT8, INT32, Kind, ScalarType
from delegate.symbolic import SymInt
from delegate.symbolic.polynomials import Atom


class Value:
    """A scalar, or a vector of `lanes` elements. Each subclass is one way to get one.

    A value has no side effects, and is computed where a statement first needs it. One that
    is `mutable` reads a variable, so each statement computes it afresh.
    """

    __slots__ = ("args", "lanes", "mutable", "type")
    __array_ufunc__ = None  # makes a NumPy scalar on the left defer to our operators

    def __init__(self, type_: ScalarType, lanes: int = 1, args: Sequence[Value] = ()) -> None:
        self.type, self.lanes, self.args = type_, lanes, args
        self.mutable = False
        for arg in args:
            self.mutable |= arg.mutable

    @property
    def kind(self) -> Kind:
        return self.type.kind

    def __bool__(self) -> bool:
        raise TypeError("a kernel value is unknown while building: use where() or when()")

    def __add__(self, other: Any) -> Value:
        return apply(Operation.ADD, self, other)

    def __radd__(self, other: Any) -> Value:
        return apply(Operation.ADD, other, self)

    def __sub__(self, other: Any) -> Value:
        return apply(Operation.SUBTRACT, self, other)

    def __rsub__(self, other: Any) -> Value:
        return apply(Operation.SUBTRACT, other, self)

    def __mul__(self, other: Any) -> Value:
        return apply(Operation.MULTIPLY, self, other)

    def __rmul__(self, other: Any) -> Value:
        return apply(Operation.MULTIPLY, other, self)

    def __truediv__(self, other: Any) -> Value:
        return apply(Operation.DIVIDE, self, other)

    def __rtruediv__(self, other: Any) -> Value:
        return apply(Operation.DIVIDE, other, self)

    def __neg__(self) -> Value:
        return apply(Operation.NEGATE, self)

    def __abs__(self) -> Value:
        return apply(Operation.ABS, self)

    def __lt__(self, other: Any) -> Value:
        return apply(Operation.LESS, self, other)

    def __le__(self, other: Any) -> Value:
        return apply(Operation.LESS_EQUAL, self, other)

    def __gt__(self, other: Any) -> Value:
        return apply(Operation.LESS, other, self)

    def __ge__(self, other: Any) -> Value:
        return apply(Operation.LESS_EQUAL, other, self)

    def __and__(self, other: Any) -> Any:
        if isinstance(other, bool):
            return self if other else False
        return apply(Operation.AND if self.kind is Kind.BOOL else Operation.BIT_AND, self, other)

    def __or__(self, other: Any) -> Any:
        if isinstance(other, bool):
            return True if other else self
        return apply(Operation.OR if self.kind is Kind.BOOL else Operation.BIT_OR, self, other)

    __rand__ = __and__
    __ror__ = __or__

    def __invert__(self) -> Value:
        return apply(Operation.NOT, self)

    def __xor__(self, other: Any) -> Value:
        return apply(Operation.BIT_XOR, self, other)

    def __rshift__(self, other: Any) -> Value:
        return apply(Operation.SHIFT_RIGHT, self, other)

    def part(self, start: int, lanes: int = 1) -> Value:
        """A narrower vector of some neighbouring lanes."""
        if not 0 <= start <= self.lanes - lanes:
            raise TypeError(f"{self.lanes} lanes do not have {lanes} from {start}")
        return self if lanes == self.lanes else Part(self, start, lanes)

    def splat(self, lanes: int) -> Value:
        """A scalar repeated in every lane."""
        if lanes == self.lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"cannot widen {self.lanes} lanes to {lanes}")
        return Splat(self.type, lanes, (self,))


class Literal(Value):
    __slots__ = ("number",)

    def __init__(self, number: float, type_: ScalarType) -> None:
        super().__init__(type_)
        self.number = number


class Name(Value):
    """A value that a kernel knows by name.

    It is a thread's number, a launch's argument, a loop's counter, or what a Read found.
    """

    __slots__ = ("name",)

    def __init__(self, name: str, type_: ScalarType = INT32, lanes: int = 1) -> None:
        super().__init__(type_, lanes)
        self.name = name


class Size(Name):
    """One atom of the symbolic sizes, which each launch passes as an argument."""

    __slots__ = ("atom",)

    def __init__(self, atom: Atom) -> None:
        super().__init__(str(atom))
        self.atom = atom


class Variable(Value):
    __slots__ = ("name",)

    def __init__(self, name: str, type_: ScalarType, lanes: int) -> None:
        super().__init__(type_, lanes)
        self.name, self.mutable = name, True


class Apply(Value):
    """An operation's result. `apply` and `convert` make one, and check its operands."""

    __slots__ = ("operation",)

    def __init__(
        self, operation: Operation, type_: ScalarType, lanes: int, args: Sequence[Value]
    ) -> None:
        super().__init__(type_, lanes, args)
        self.operation = operation

    @property
    def constant(self) -> int:
        """The integer literal that ends the operands, for an operation that takes one."""
        last = self.args[-1]
        assert isinstance(last, Literal)
        return int(last.number)


class Part(Value):
    __slots__ = ("start",)

    def __init__(self, vector: Value, start: int, lanes: int) -> None:
        super().__init__(vector.type, lanes, (vector,))
        self.start = start


class Splat(Value):
    __slots__ = ()


class Stack(Value):
    __slots__ = ()


class Shuffle(Value):
    """A vector of lanes picked from two others, numbered through both. It needs native vectors."""

    __slots__ = ("picks",)

    def __init__(self, first: Value, second: Value, picks: Sequence[int]) -> None:
        super().__init__(first.type, len(picks), unify([first, second]))
        self.picks = tuple(picks)


class Words(Value):
    """A vector that has each four lanes of int8 as one int32. It needs native vectors."""

    __slots__ = ()

    def __init__(self, vector: Value) -> None:
        super().__init__(INT32, vector.lanes // 4, (convert(vector, INT8),))


class LookUp(Value):
    """The bytes of a table at a vector's bytes. `reach` is the device's Limits.byte_table."""

    __slots__ = ("reach", "table")

    def __init__(self, table: bytes, index: Value, reach: int) -> None:
        super().__init__(INT8, index.lanes, (convert(index, INT8),))
        self.table, self.reach = table, reach


Condition = Value | bool  # a Python bool where the answer is known while building


@lru_cache(maxsize=1024)
def _rounded(number: float, type_: ScalarType) -> float:
    """Rounds a number to a float type.

    It is not for zero, whose two signs the cache would not tell apart.
    """
    with np.errstate(over="ignore"):
        return float(np.dtype(type_.dtype).type(number))


def literal(number: Any, type_: ScalarType, lanes: int = 1) -> Value:
    """A constant of a type. A float is rounded to its type. Anything else must be exact."""
    if isinstance(number, SymInt):
        return convert(_computed(number), type_).splat(lanes)
    if type_.kind is Kind.FLOAT:
        return Literal(_rounded(float(number), type_) if number else float(number), type_).splat(
            lanes
        )
    exact = int(number) if type_.kind is Kind.INT else bool(number)
    if exact != number:
        raise TypeError(f"{number} is not of type {type_.dtype}")
    return Literal(exact, type_).splat(lanes)


def _computed(number: SymInt) -> Value:
    terms = []
    for monomial, coefficient in reversed(number.terms):
        factors: list[Value] = [*map(Size, monomial)]
        factors += [Literal(coefficient, INT32)] * (coefficient != 1 or not monomial)
        terms.append(reduce(Value.__mul__, factors))
    return reduce(Value.__add__, terms)


def unify(operands: Sequence[Any], lanes: int = 1) -> list[Value]:
    """Gives numbers the type of the values beside them, and widens scalars to match vectors."""
    type_ = None
    for operand in operands:
        if isinstance(operand, Value):
            if type_ is not None and operand.type is not type_:
                raise TypeError(f"operands are {type_.dtype} and {operand.type.dtype}")
            type_, lanes = operand.type, max(lanes, operand.lanes)
    if type_ is None:
        type_ = FLOAT32 if any(isinstance(each, float) for each in operands) else INT32
    return [
        operand.splat(lanes) if isinstance(operand, Value) else literal(operand, type_, lanes)
        for operand in operands
    ]


def apply(operation: Operation, *operands: Any) -> Value:
    """Applies an operation to values or Python numbers.

    Raises TypeError unless they suit the operation.
    """
    typing = operation.typing
    if len(operands) != (count := typing.condition + typing.arity + typing.constant):
        raise TypeError(f"{operation.name} takes {count} operands, not {len(operands)}")
    if typing.condition:
        condition, *rest = operands
        args = [condition, *unify(rest, condition.lanes)]
        if condition.kind is not Kind.BOOL:
            raise TypeError(f"a condition is {condition.type.dtype}")
    elif typing.constant:
        args = [*unify(operands[:-1]), literal(operands[-1], INT32)]
    else:
        args = unify(operands)
    typical = args[typing.condition]
    if typical.type not in typing.operands:
        raise TypeError(f"{operation.name} does not take {typical.type.dtype}")
    return Apply(operation, typing.result or typical.type, typical.lanes, args)


def convert(value: Value, type_: ScalarType) -> Value:
    if value.type is type_:
        return value
    if value.type not in NUMBERS or type_ not in NUMBERS:
        raise TypeError(f"cannot convert {value.type.dtype} to {type_.dtype}")
    return Apply(Operation.CONVERT, type_, value.lanes, (value,))


def stack(scalars: Sequence[Value]) -> Value:
    """A vector made of scalars."""
    first = scalars[0]
    if len(scalars) == 1:
        return first
    if any(each.lanes != 1 or each.type is not first.type for each in scalars):
        raise TypeError("a vector is made of scalars of one type")
    return Stack(first.type, len(scalars), scalars)


def lane_numbers(lanes: int) -> Value:
    return stack([literal(lane, INT32) for lane in range(lanes)])
