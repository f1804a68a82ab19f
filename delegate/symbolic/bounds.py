"""Proves lower bounds of polynomials, which is how bounds checks and divisions are removed."""

from collections.abc import Mapping

from delegate.executable.formulas import LARGEST_INTEGER, Operator
from delegate.symbolic import polynomials as poly
from delegate.symbolic.polynomials import Atom, Polynomial

DEPTH = 4  # of the operations that one proof looks into
REMEMBERED = 1 << 16


class Prover:
    """Finds the least that a polynomial can be, given some facts. It may find less than that."""

    def __init__(self, facts: Mapping[Polynomial, int] | None = None) -> None:
        self.facts = dict(facts or {})  # the least of each, which has no constant or common factor
        self._found: dict[tuple[Polynomial, int], int] = {}
        self._ranges: dict[Atom, tuple[int, int]] = {}

    def learn(self, nonnegative: Polynomial) -> None:
        core, bound = as_fact(nonnegative)
        if not core or self.least(core) >= bound:
            return
        self.facts[core] = bound
        self._found, self._ranges = {}, {}
        if len(core) > 1 or core[0][1] < 0 or bound < 1:
            return
        factors = core[0][0]
        if len(factors) > 1 and all(self._range(atom)[0] >= 0 for atom in factors):
            for atom in factors:
                self.learn(poly.add(poly.variable(atom), poly.constant(-1)))
        elif len(factors) == 1 and factors[0].operator is Operator.DIVIDE:
            dividend, divisor = factors[0].operands
            self.learn(poly.subtract(dividend, poly.scale(divisor, bound)))

    def least(self, a: Polynomial, depth: int = DEPTH) -> int:
        offset, rest = poly.split_constant(a)
        if not rest:
            return offset
        factor = poly.content(rest)
        key = (rest if factor == 1 else poly.reduced(rest, factor)), depth
        if (found := self._found.get(key)) is None:
            if len(self._found) > REMEMBERED:
                self._found, self._ranges = {}, {}
            found = self._found[key] = self._search(*key)
        return offset + factor * found

    def most(self, a: Polynomial, depth: int = DEPTH) -> int:
        return -self.least(poly.scale(a, -1), depth)

    def _search(self, a: Polynomial, depth: int) -> int:
        best = self._by_ranges(a)
        best = max(best, self.facts.get(a, best))
        if depth and len(a) > 1:
            atom = max(poly.atoms(a), key=lambda each: each.height)
            if atom.operands and (found := self._through(a, atom, depth - 1)) is not None:
                return max(best, found)
        return best

    def _by_ranges(self, a: Polynomial) -> int:
        """Counts each atom from its lowest value, so that what cancels there is seen to."""
        shifted: list[poly.Term] = []
        for monomial, coefficient in a:
            product = poly.constant(coefficient)
            for atom in monomial:
                from_lowest = poly.constant(self._range(atom)[0]) + poly.variable(atom)
                product = poly.multiply(product, from_lowest)
            shifted += product
        total, rest = poly.split_constant(poly.collected(shifted))
        for monomial, coefficient in (term for term in rest if term[1] < 0):
            for low, high in map(self._range, monomial):
                coefficient *= high - low
            total += coefficient
        return total

    def _through(self, a: Polynomial, atom: Atom, depth: int) -> int | None:
        """Replaces an operation by what bounds it."""
        factor, rest = poly.divide(a, poly.variable(atom))
        rises = self.least(factor, 0) >= 0
        if atom in poly.atoms(factor) or not (rises or self.most(factor, 0) <= 0):
            return None
        x, y = atom.operands
        if atom.operator in (Operator.MINIMUM, Operator.MAXIMUM):
            ways = [self.least(poly.add(poly.multiply(factor, z), rest), depth) for z in (x, y)]
            return max(ways) if rises == (atom.operator is Operator.MAXIMUM) else min(ways)
        if atom.operator is not Operator.DIVIDE or self.least(y, 0) < 1:
            return None
        # The quotient times the divisor lies from x - y + 1 to x.
        end = poly.add(poly.subtract(x, y), poly.constant(1)) if rises else x
        number, varying = poly.split_constant(y)
        if not varying:
            scaled = poly.add(poly.multiply(factor, end), poly.scale(rest, number))
            return -(-self.least(scaled, depth) // number)
        times, left = poly.divide(factor, y)
        return None if left else self.least(poly.add(poly.multiply(times, end), rest), depth)

    def _range(self, atom: Atom) -> tuple[int, int]:
        if atom not in self._ranges:
            (low, high), own = self._own_range(atom), poly.variable(atom)
            low = max(low, self.facts.get(own, low))
            high = min(high, -self.facts.get(poly.scale(own, -1), -high))
            self._ranges[atom] = low, max(low, high)
        return self._ranges[atom]

    def _own_range(self, atom: Atom) -> tuple[int, int]:
        if not atom.operands:
            return 0, LARGEST_INTEGER
        if atom.operator > Operator.MAXIMUM:  # it has to do with floats
            return -LARGEST_INTEGER - 1, LARGEST_INTEGER
        (a, b), (c, d) = ((self.least(each), self.most(each)) for each in atom.operands)
        if atom.operator is not Operator.DIVIDE:
            pick = min if atom.operator is Operator.MINIMUM else max
            return pick(a, c), pick(b, d)
        ends = [x // max(y, 1) for x in (a, b) for y in (c, d)] + [0] * (c < 1)
        return min(ends), max(ends)


def as_fact(nonnegative: Polynomial) -> tuple[Polynomial, int]:
    """Restates that a polynomial is not negative, as the least that its varying part can be."""
    offset, rest = poly.split_constant(nonnegative)
    factor = poly.content(rest) or 1
    return poly.reduced(rest, factor), -(offset // factor)
