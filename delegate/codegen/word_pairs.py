"""Computes int64 in pairs of 32-bit words, for a device that has no 64-bit integers.

`in_word_pairs` rewrites a finished kernel's statements, so no renderer needs to know of it.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from delegate.codegen import maths
from delegate.codegen.kernel import (
    Access,
    Assign,
    Compute,
    Load,
    Loop,
    Read,
    Statement,
    Storage,
    Store,
    View,
    When,
)
from delegate.codegen.maths import equal, to_float, to_int, where
from delegate.codegen.operations import Operation
from delegate.codegen.scalars import INT32, INT64, Kind
from delegate.codegen.values import (
    Apply,
    Literal,
    Name,
    Value,
    Variable,
    apply,
    convert,
    literal,
    stack,
)
from delegate.errors import RenderError

SIGN_BIT, HALF_WORD = -(2**31), 1 << 16


def _wrapping(a: Value, b: Value | int, addend: Value | int) -> Value:
    return apply(Operation.WRAPPING_MULTIPLY_ADD, a, b, addend)


def _is_below(a: Value, b: Value) -> Value:
    """Compares two words as unsigned numbers."""
    return (a ^ SIGN_BIT) < (b ^ SIGN_BIT)


def _halves(word: Value) -> tuple[Value, Value]:
    return word & HALF_WORD - 1, word >> 16 & HALF_WORD - 1


class Pair(NamedTuple):
    """The two words of a 64-bit integer. Its arithmetic wraps around."""

    low: Value
    high: Value

    @classmethod
    def of_word(cls, word: Value) -> "Pair":
        return cls(word, word >> 31)

    @classmethod
    def of_float(cls, x: Value) -> "Pair":
        """Rounds towards zero. Taking 16 bits at a time from the top loses none."""
        rest, digits = abs(x), []
        for unit in (2.0**48, 2.0**32, 2.0**16, 1.0):
            digit = maths.floor(rest * (1 / unit))
            rest = rest - digit * unit
            digits.append(to_int(digit))
        high, low = (_wrapping(digits[at], HALF_WORD, digits[at + 1]) for at in (0, 2))
        return cls(low, high).negated_if(x < 0)

    def as_float(self) -> Value:
        lower, upper = map(to_float, _halves(self.low))
        large = to_float(self.high) * 2.0**32 + (upper * float(HALF_WORD) + lower)
        result: Value = where(equal(self.high, self.low >> 31), to_float(self.low), large)
        return result

    def each(self, function: Callable[..., Value], *others: "Pair") -> "Pair":
        return Pair(*map(function, self, *others))

    def plus(self, other: "Pair") -> "Pair":
        low = _wrapping(self.low, 1, other.low)
        carry = to_int(_is_below(low, self.low))
        return Pair(low, _wrapping(carry, 1, _wrapping(self.high, 1, other.high)))

    def minus(self, other: "Pair") -> "Pair":
        borrow = to_int(_is_below(self.low, other.low))
        high = _wrapping(borrow, -1, _wrapping(other.high, -1, self.high))
        return Pair(_wrapping(other.low, -1, self.low), high)

    def times(self, other: "Pair") -> "Pair":
        (a0, a1), (b0, b1) = _halves(self.low), _halves(other.low)
        first = _halves(_wrapping(a1, b0, _halves(_wrapping(a0, b0, 0))[1]))
        second = _halves(_wrapping(a0, b1, first[0]))
        carry = _wrapping(a1, b1, first[1] + second[1])
        high = _wrapping(self.low, other.high, _wrapping(self.high, other.low, carry))
        return Pair(_wrapping(self.low, other.low, 0), high)

    def negated(self) -> "Pair":
        return Pair.of_word(literal(0, INT32, self.low.lanes)).minus(self)

    def negated_if(self, condition: Value) -> "Pair":
        return chosen(condition, self.negated(), self)

    def magnitude(self) -> "Pair":
        return self.negated_if(self.high < 0)

    def is_less(self, other: "Pair", signed: bool = True) -> Value:
        above = self.high < other.high if signed else _is_below(self.high, other.high)
        result: Value = above | equal(self.high, other.high) & _is_below(self.low, other.low)
        return result

    def shifted_right(self, count: "Pair") -> "Pair":
        bits = count.low & 31
        # Half of the factor that lifts the high word's last bits into the low one.
        lift = apply(Operation.SHIFT_RIGHT, 1 << 30, maths.maximum(bits - 1, 0))
        kept = self.low >> bits & _wrapping(lift, 2, -1)
        low = where(equal(bits, 0), self.low, _wrapping(_wrapping(self.high, lift, 0), 2, kept))
        high = self.high >> bits
        return chosen(count.low < 32, Pair(low, high), Pair.of_word(high))


def chosen(condition: Value, if_true: Pair, if_false: Pair) -> Pair:
    return if_true.each(lambda a, b: where(condition, a, b), if_false)


ON_PAIRS: dict[Operation, Callable[..., Pair | Value]] = {
    Operation.ADD: Pair.plus,
    Operation.SUBTRACT: Pair.minus,
    Operation.MULTIPLY: Pair.times,
    Operation.MULTIPLY_ADD: lambda a, b, c: a.times(b).plus(c),
    Operation.NEGATE: Pair.negated,
    Operation.ABS: Pair.magnitude,
    Operation.MAXIMUM: lambda a, b: chosen(a.is_less(b), b, a),
    Operation.MINIMUM: lambda a, b: chosen(b.is_less(a), b, a),
    Operation.LESS: Pair.is_less,
    Operation.LESS_EQUAL: lambda a, b: ~b.is_less(a),
    Operation.EQUAL: lambda a, b: equal((a.low ^ b.low) | (a.high ^ b.high), 0),
    Operation.SELECT: chosen,
    Operation.BIT_AND: lambda a, b: a.each(Value.__and__, b),
    Operation.BIT_OR: lambda a, b: a.each(Value.__or__, b),
    Operation.BIT_XOR: lambda a, b: a.each(Value.__xor__, b),
    Operation.SHIFT_RIGHT: Pair.shifted_right,
    Operation.EXCHANGE: lambda a, bits: a.each(lambda x: apply(Operation.EXCHANGE, x, bits.number)),
}


def in_word_pairs(body: list[Statement]) -> list[Statement]:
    """Statements that do the same as the body's, with no int64 value or storage."""
    return _Rewriter().statements(body)


class _Rewriter:
    def __init__(self) -> None:
        self._known: dict[Value, Pair | Value] = {}
        self._in_statement: dict[Value, Pair | Value] = {}  # those that read variables
        self._output: list[Statement] = []
        self._quotients = 0

    def statements(self, body: list[Statement]) -> list[Statement]:
        outer, self._output = self._output, []
        for statement in body:
            self._in_statement = {}
            rewritten = list(self._statement(statement))
            self._output += rewritten
        result, self._output = self._output, outer
        return result

    def _statement(self, statement: Statement) -> Iterator[Statement]:
        match statement:
            case Compute(value):
                yield from map(Compute, self._words(value))
            case Assign(variable, value, declares) if variable.type is INT64:
                pair = self._words(variable), self._words(value)
                yield from _assignments(*pair, declares)
            case Assign(variable, value, declares):
                yield Assign(variable, self._word(value), declares)
            case Store(access, value) if value.type is INT64:
                low, high = self._words(value)
                for lane, own in enumerate(self._by_lane(access)):
                    yield Store(own, stack([low.part(lane), high.part(lane)]))
            case Store(access, value):
                yield Store(self._access(access), self._word(value))
            case Read(name, load) if name.type is INT64:
                accesses = self._by_lane(load.access)
                names = [Name(f"{name.name}_{at}", INT32, 2) for at in range(name.lanes)]
                yield from map(Read, names, (Load(each, INT32, 2) for each in accesses))
                self._known[name] = _of_lanes([*names])
            case Read(name, load):
                yield Read(name, type(load)(self._access(load.access), load.type, load.lanes))
            case When(condition, body):
                yield When(self._word(condition), self.statements(body))
            case Loop():
                end = None if statement.end is None else self._word(statement.end)
                yield replace(statement, end=end, body=self.statements(statement.body))
            case _:
                yield statement

    def _words(self, value: Value) -> tuple[Value, ...]:
        result = self._rewritten(value)
        return result if isinstance(result, Pair) else (result,)

    def _word(self, value: Value) -> Value:
        (word,) = self._words(value)
        return word

    def _rewritten(self, value: Value) -> Pair | Value:
        for memory in (self._known, self._in_statement):
            if value in memory:
                return memory[value]
        result = self._rewrite(value)
        is_mutable = any(x.mutable for x in (result if isinstance(result, Pair) else [result]))
        (self._in_statement if is_mutable else self._known)[value] = result
        return result

    def _rewrite(self, value: Value) -> Pair | Value:
        is_wide = value.type is INT64
        if isinstance(value, Load) and is_wide:
            return _of_lanes([Load(each, INT32, 2) for each in self._by_lane(value.access)])
        if isinstance(value, Load):
            access = self._access(value.access)
            return value if access is value.access else type(value)(access, value.type, value.lanes)
        if isinstance(value, Literal) and is_wide:
            words = int(value.number), int(value.number) >> 32
            return Pair(*(literal((x - SIGN_BIT) % 2**32 + SIGN_BIT, INT32) for x in words))
        if isinstance(value, Variable) and is_wide:
            return _variables(value.name, value.lanes)
        args = list(map(self._rewritten, value.args))
        pairs = [each for each in args if isinstance(each, Pair)]
        if isinstance(value, Apply) and (is_wide or pairs):
            return self._applied(value, args)
        if is_wide:  # it only moves lanes
            return Pair(*(_with_args(value, words) for words in zip(*pairs, strict=True)))
        is_same = all(new is old for new, old in zip(args, value.args, strict=True))
        return value if is_same else _with_args(value, tuple(map(self._word, value.args)))

    def _applied(self, value: Apply, args: list[Pair | Value]) -> Pair | Value:
        first = args[0]
        if value.operation is Operation.CONVERT and isinstance(first, Pair):
            return convert(first.as_float() if value.kind is Kind.FLOAT else first.low, value.type)
        if value.operation is Operation.CONVERT and isinstance(first, Value):
            is_float = first.kind is Kind.FLOAT
            return Pair.of_float(to_float(first)) if is_float else Pair.of_word(to_int(first))
        if value.operation is Operation.DIVIDE_INTEGERS:
            return self._quotient(*(each for each in args if isinstance(each, Pair)))
        if value.operation not in ON_PAIRS:
            raise RenderError("32-bit words", value.operation.name)
        return ON_PAIRS[value.operation](*args)

    def _quotient(self, dividend: Pair, divisor: Pair) -> Pair:
        """Adds a loop of long division, in which the dividend's bits give way to the quotient's."""
        self._quotients += 1
        name, lanes = f"quotient{self._quotients}", dividend.low.lanes
        bits, rest, size = (_variables(f"{name}_{x}", lanes) for x in ("bits", "rest", "size"))
        raised, fits = _variables(f"{name}_raised", lanes), Variable(f"{name}_fits", INT32, lanes)
        zero = Pair.of_word(literal(0, INT32, lanes))
        for variables, start in ((bits, dividend), (size, divisor), (rest, zero)):
            self._output += _assignments(variables, start.magnitude(), declares=True)
        carried = Pair(to_int(bits.high < 0), zero.high)
        turn = [
            *_assignments(raised, rest.plus(rest).plus(carried), declares=True),
            Assign(fits, to_int(~raised.is_less(size, signed=False)), declares=True),
            *_assignments(rest, chosen(fits > 0, raised.minus(size), raised), declares=False),
            *_assignments(bits, bits.plus(bits).plus(Pair(fits, zero.high)), declares=False),
        ]
        self._output.append(Loop(Name(f"{name}_turn"), INT64.bits, turn, rolled=True))
        return bits.negated_if((dividend.high ^ divisor.high) < 0)

    def _access(self, access: Access) -> Access:
        index = access.index.rewritten(self._word)
        return access if index is access.index else replace(access, index=index)

    def _by_lane(self, access: Access) -> list[Access]:
        """An access to the two words of each lane, in place of one to int64 elements."""
        binding, index = access.view.binding, access.index.rewritten(self._word)
        binding.accesses[:] = [each for each in binding.accesses if each is not access]
        words = View(binding, Storage.INT32)
        return [words.access((index + lane) * 2, 2) for lane in range(access.lanes)]


def _of_lanes(lanes: list[Value]) -> Pair:
    return Pair(*(stack([each.part(word) for each in lanes]) for word in range(2)))


def _variables(name: str, lanes: int) -> Pair:
    return Pair(*(Variable(f"{name}_{word}", INT32, lanes) for word in Pair._fields))


def _assignments(
    variables: tuple[Value, ...], words: tuple[Value, ...], declares: bool
) -> list[Statement]:
    """Assigns both words at once, as either may be computed from both variables."""
    low, high = variables
    assert isinstance(low, Variable) and isinstance(high, Variable)
    saved = Variable(f"{low.name}_next", INT32, low.lanes)
    if declares:
        starts = zip((low, high, saved), (*words, low), strict=True)
        return [Assign(variable, word, declares=True) for variable, word in starts]
    return [Assign(saved, words[0]), Assign(high, words[1]), Assign(low, saved)]


def _with_args(value: Value, args: tuple[Value, ...]) -> Value:
    twin = copy.copy(value)
    Value.__init__(twin, INT32 if value.type is INT64 else value.type, value.lanes, args)
    return twin
