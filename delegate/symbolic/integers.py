"""The symbolic integer, and the questions that can be asked of any integer."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from delegate.executable.formulas import ARITHMETIC, Operator
from delegate.sizes import power_of_two_within
from delegate.symbolic import polynomials as poly
from delegate.symbolic.constraints import current, prover
from delegate.symbolic.polynomials import Atom, Polynomial

# It goes wherever an int does. If it were really one, C code would read it with no guard.
if TYPE_CHECKING:
    _Base = int
else:
    _Base = object


class SymInt(_Base):
    """An integer that depends on the shapes of a call. Arithmetic that cancels gives an int."""

    terms: Polynomial
    __slots__ = ("terms",)

    @staticmethod
    def of(terms: Polynomial) -> int:
        number, varying = poly.split_constant(terms)
        if not varying:
            return number
        result: SymInt = object.__new__(SymInt)
        result.terms = terms
        return result

    def __repr__(self) -> str:
        return " + ".join("*".join([str(x), *monomial]) for monomial, x in self.terms)

    def __format__(self, specification: str) -> str:
        return format(poly.example(self.terms), specification)

    def __hash__(self) -> int:
        return hash(self.terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SymInt) and self.terms == other.terms

    def __bool__(self) -> bool:
        """True, as it need not be zero. Lowering leaves out the nodes that turn out empty."""
        return True

    def __index__(self) -> int:
        same(self, number := poly.example(self.terms))
        return number

    __int__ = __index__

    def __add__(self, other: Any) -> Any:
        return SymInt.of(poly.add(self.terms, terms_of(other))) if _fits(other) else NotImplemented

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, SymInt):
            return SymInt.of(poly.multiply(self.terms, other.terms))
        return SymInt.of(poly.scale(self.terms, int(other))) if _fits(other) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> int:
        return SymInt.of(poly.scale(self.terms, -1))

    def __abs__(self) -> int:
        return greater(self, -self)

    def __sub__(self, other: Any) -> Any:
        return self + -other if _fits(other) else NotImplemented

    def __rsub__(self, other: Any) -> Any:
        return -self + other if _fits(other) else NotImplemented

    def __floordiv__(self, other: Any) -> Any:
        return _quotient(self, other) if _fits(other) else NotImplemented

    def __rfloordiv__(self, other: Any) -> Any:
        return _quotient(other, self) if _fits(other) else NotImplemented

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other if _fits(other) else NotImplemented

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self if _fits(other) else NotImplemented

    def __divmod__(self, other: Any) -> Any:
        return (self // other, self % other) if _fits(other) else NotImplemented

    def __rdivmod__(self, other: Any) -> Any:
        return (other // self, other % self) if _fits(other) else NotImplemented

    def __ge__(self, other: Any) -> Any:
        return _is_nonnegative(self - other) if _fits(other) else NotImplemented

    def __le__(self, other: Any) -> Any:
        return _is_nonnegative(other - self) if _fits(other) else NotImplemented

    def __gt__(self, other: Any) -> Any:
        return not self <= other if _fits(other) else NotImplemented

    def __lt__(self, other: Any) -> Any:
        return not self >= other if _fits(other) else NotImplemented


def _fits(other: object) -> bool:
    return isinstance(other, int | SymInt | np.integer)


def symbol(kind: Operator, source: tuple[int, int], example: int, typical: int) -> int:
    """An integer that a call gives. It must not be negative."""
    return SymInt.of(poly.variable(Atom.symbol(kind, source, example, typical)))


def loops_of(number: int) -> set[int]:
    """The numbers of the loops with whose turns an integer changes."""
    return {x.source[0] for x in poly.symbols(terms_of(number)) if x.operator is Operator.STATE}


def terms_of(number: int) -> Polynomial:
    return number.terms if isinstance(number, SymInt) else poly.constant(operator.index(number))


def applied(how: Operator, a: int, b: int = 0) -> int:
    """The result of a formula's operator, with no attempt to simplify it."""
    if is_fixed(a, b):
        return ARITHMETIC[how](a, b)
    return SymInt.of(poly.variable(Atom.applying(how, terms_of(a), terms_of(b))))


def _quotient(a: int, b: int) -> int:
    if isinstance(b, SymInt):
        if (exact := exact_quotient(a, b)) is not None:
            return exact
        if least(b) < 0 and b < 0:
            return _quotient(-a, -b)
        return 0 if least(a) >= 0 and surely_less(a, b) else applied(Operator.DIVIDE, a, b)
    if (b := int(b)) <= 0:
        return _quotient(-a, -b) if b else 1 // b
    whole = SymInt.of(poly.reduced(terms_of(a), b))
    offset, varying = poly.split_constant(terms_of(a - whole * b))
    common = math.gcd(poly.content(varying), b)
    rest, b = SymInt.of(poly.reduced(varying, common)) + offset // common, b // common
    if least(rest) >= 0 and surely_less(rest, b):
        return whole
    match poly.split_constant(terms_of(rest)):
        case offset, [((inner,), 1)] if inner.operator is Operator.DIVIDE:
            dividend, divisor = map(SymInt.of, inner.operands)
            if is_fixed(divisor):  # dividing twice is dividing by the product
                return whole + (dividend + offset * divisor) // (divisor * b)
    return whole + applied(Operator.DIVIDE, rest, b)


def _is_nonnegative(number: int) -> bool:
    """Answers for the shapes at hand, and leaves a guard unless the answer is the same for all."""
    if least(number) >= 0 or surely_less(number, 0):
        return least(number) >= 0
    answer = poly.example(terms_of(number)) >= 0
    current().guard(terms_of(number if answer else -1 - number))
    return answer


def is_fixed(*numbers: object) -> bool:
    return SymInt not in map(type, numbers)


def typical(number: int) -> int:
    """The value to tune for. A size that is not fixed counts as at least one."""
    return max(poly.typical(number.terms), 1) if isinstance(number, SymInt) else number


def example(number: int) -> int:
    """The value for the shapes at hand, with no guard."""
    return poly.example(number.terms) if isinstance(number, SymInt) else number


def example_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(example, shape))


def least(number: int) -> int:
    """A number that an integer is sure to reach."""
    return prover().least(number.terms) if isinstance(number, SymInt) else number


def surely_less(a: int, b: int) -> bool:
    return least(b - a) > 0


def lesser(a: int, b: int) -> int:
    """The minimum of two integers, which unlike Python's `min` leaves no guard."""
    if least(b - a) >= 0:
        return a
    return b if least(a - b) >= 0 else applied(Operator.MINIMUM, *sorted((a, b), key=terms_of))


def greater(a: int, b: int) -> int:
    """The maximum of two integers, which unlike Python's `max` leaves no guard."""
    if least(a - b) >= 0:
        return a
    return b if least(b - a) >= 0 else applied(Operator.MAXIMUM, *sorted((a, b), key=terms_of))


def gcd(*numbers: int) -> int:
    """The greatest fixed number that is known to divide them all."""
    return math.gcd(*(poly.content(x.terms) if isinstance(x, SymInt) else x for x in numbers))


def exact_quotient(a: int, b: int) -> int | None:
    """The quotient, if it is known to leave no remainder. The divisor must not be a fixed zero."""
    if is_fixed(a, b):
        return None if a % b else a // b
    quotient, remainder = poly.divide(terms_of(a), terms_of(b))
    return None if remainder else SymInt.of(quotient)


def same(a: int, b: int) -> bool:
    """Whether two integers are equal for the shapes at hand. A guard keeps the answer true."""
    if is_fixed(difference := a - b):
        return not difference
    if example(difference):
        return not abs(difference) > 0
    if not (difference >= 0 and difference <= 0):
        return False
    equalities, solved = current().equalities, _solved(terms_of(difference))
    if solved:
        equalities.setdefault(*solved)
    if not solved or is_fixed(a) or is_fixed(b):
        old, new = sorted(map(terms_of, (a, b)), key=_simplicity)
        equalities.setdefault(old, new)
    return True


def _simplicity(a: Polynomial) -> tuple[int, int]:
    return -poly.height(a), -sum(1 for _ in poly.atoms(a))


def _solved(zero: Polynomial) -> tuple[Polynomial, Polynomial] | None:
    """Solves an equation for one of the inputs' extents, if it can."""
    zero, ways = poly.reduced(zero, poly.content(zero)), []
    for monomial, sign in reversed(zero):
        rest = poly.scale(poly.subtract(zero, ((monomial, sign),)), -sign)
        is_input = len(monomial) == 1 and monomial[0].operator < Operator.STATE
        before = all(each.operator < Operator.STATE for each in poly.symbols(rest))
        if is_input and before and abs(sign) == 1 and monomial[0] not in poly.symbols(rest):
            ways.append((poly.variable(monomial[0]), rest))
    # A solution with no subtraction in it is known not to be negative.
    return max(ways, key=lambda way: all(x > 0 for _, x in way[1]), default=None)


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    """As `same`, for whole shapes. If they differ, just one extent that does is guarded."""
    pairs = sorted(zip(a, b, strict=False), key=lambda pair: not example(pair[0] - pair[1]))
    return len(a) == len(b) and all(same(x, y) for x, y in pairs)


def truth(nonnegative: int) -> int:
    """One where an integer is not negative, and zero elsewhere."""
    return lesser(greater(nonnegative + 1, 0), 1)


def assume_at_least(number: int, bound: int) -> bool:
    """Whether the present version of a node's kernels may count on an integer reaching a bound."""
    if least(number) >= bound or not isinstance(number, SymInt):
        return least(number) >= bound
    if holds := (case := current().case).is_hopeful and poly.typical(number.terms) >= bound:
        case.assumptions.append(number - bound)
        case.prover.learn(terms_of(number - bound))
    return holds


def fitting(extent: int, lanes: int) -> int:
    """The widest vector, of up to `lanes`, that is no longer than an axis that is not empty."""
    if is_fixed(extent):
        return min(lanes, power_of_two_within(extent))
    wanted = min(lanes, power_of_two_within(typical(extent)))
    if assume_at_least(extent, wanted):
        return wanted
    return min(lanes, power_of_two_within(max(least(extent), 1)))


@contextmanager
def nonempty(extents: Iterable[int]) -> Iterator[None]:
    """Reasons as if none of the extents were zero."""
    if not (free := [each for each in extents if isinstance(each, SymInt)]):
        yield
        return
    with (constraints := current()).in_force(), constraints.in_case(is_hopeful=False) as case:
        for extent in free:
            case.prover.learn(terms_of(extent - 1))
        yield
