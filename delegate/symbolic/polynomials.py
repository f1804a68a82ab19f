"""Polynomials with integer coefficients, in a form in which equal ones are identical."""

import hashlib
import math
from collections.abc import Iterable, Iterator

from delegate.executable.formulas import ARITHMETIC, Operator


class Atom(str):
    """A variable of a polynomial: a symbol, or an operation that no polynomial can express.

    Its text is its identity, so atoms compare and sort as quickly as strings do.
    """

    operator: Operator
    source: tuple[int, int]  # of a symbol, as its formula has it
    operands: tuple["Polynomial", ...] = ()
    height: int = 0  # of its tree of operations
    symbols: frozenset["Atom"]
    example: int  # its value for the shapes at hand
    typical: int  # its value for the shapes that are tuned for

    @classmethod
    def symbol(
        cls, operator: Operator, source: tuple[int, int], example: int, typical: int
    ) -> "Atom":
        atom = cls(f"{operator.name.lower()}{source[0]}_{source[1]}")
        atom.operator, atom.source, atom.example, atom.typical = operator, source, example, typical
        atom.symbols = frozenset([atom])
        return atom

    @classmethod
    def applying(cls, operator: Operator, a: "Polynomial", b: "Polynomial") -> "Atom":
        # Spelling out its operands could double the text with each layer of a model.
        digest = hashlib.blake2b(repr((a, b)).encode(), digest_size=10).hexdigest()
        atom, compute = cls(f"{operator.name.lower()}_{digest}"), ARITHMETIC[operator]
        atom.operator, atom.operands = operator, (a, b)
        atom.height, atom.symbols = 1 + max(height(a), height(b)), symbols(a) | symbols(b)
        atom.example = compute(example(a), example(b))
        atom.typical = compute(typical(a), typical(b))
        return atom


Monomial = tuple[Atom, ...]  # sorted
Term = tuple[Monomial, int]
Polynomial = tuple[Term, ...]  # sorted, so any constant term is first. No coefficient is zero.


def constant(number: int) -> Polynomial:
    return (((), number),) if number else ()


def variable(atom: Atom) -> Polynomial:
    return (((atom,), 1),)


def collected(terms: Iterable[Term]) -> Polynomial:
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    return tuple(sorted(term for term in totals.items() if term[1]))


def add(a: Polynomial, b: Polynomial) -> Polynomial:
    return collected((*a, *b)) if a and b else a or b


def scale(a: Polynomial, factor: int) -> Polynomial:
    return tuple((monomial, own * factor) for monomial, own in a) if factor else ()


def subtract(a: Polynomial, b: Polynomial) -> Polynomial:
    return add(a, scale(b, -1))


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    return collected((tuple(sorted(m + n)), x * y) for m, x in a for n, y in b)


def split_constant(a: Polynomial) -> tuple[int, Polynomial]:
    return (a[0][1], a[1:]) if a and not a[0][0] else (0, a)


def content(a: Polynomial) -> int:
    """The greatest number that divides every coefficient."""
    return math.gcd(*(coefficient for _, coefficient in a))


def reduced(a: Polynomial, divisor: int) -> Polynomial:
    """Divides each coefficient by a number, rounding down."""
    return tuple((monomial, x // divisor) for monomial, x in a if x // divisor)


def divide(dividend: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
    """Long division. The remainder has the terms that the divisor's leading one does not divide."""
    leading, factor = max(divisor, key=_degree)
    quotient, remainder = list[Term](), list[Term]()
    while dividend:
        monomial, coefficient = term = max(dividend, key=_degree)
        left = _without(monomial, leading)
        if left is None or coefficient % factor:
            remainder.append(term)
            dividend = subtract(dividend, (term,))
        else:
            quotient.append((left, coefficient // factor))
            dividend = subtract(dividend, multiply((quotient[-1],), divisor))
    return collected(quotient), collected(remainder)


def _degree(term: Term) -> tuple[int, Monomial]:
    return len(term[0]), term[0]


def _without(monomial: Monomial, part: Monomial) -> Monomial | None:
    left = list(monomial)
    for atom in part:
        if atom not in left:
            return None
        left.remove(atom)
    return tuple(left)


def atoms(a: Polynomial) -> Iterator[Atom]:
    return (atom for monomial, _ in a for atom in monomial)


def symbols(a: Polynomial) -> frozenset[Atom]:
    return frozenset[Atom]().union(*(atom.symbols for atom in atoms(a)))


def height(a: Polynomial) -> int:
    return max((atom.height for atom in atoms(a)), default=0)


def example(a: Polynomial) -> int:
    return sum(x * math.prod(atom.example for atom in monomial) for monomial, x in a)


def typical(a: Polynomial) -> int:
    return sum(x * math.prod(atom.typical for atom in monomial) for monomial, x in a)
