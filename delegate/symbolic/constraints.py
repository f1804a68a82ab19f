"""What one compilation has taken for granted about its free extents."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import IntEnum

from delegate.executable.formulas import Operator
from delegate.symbolic import polynomials as poly
from delegate.symbolic.bounds import Prover, as_fact
from delegate.symbolic.polynomials import Polynomial

LARGE = 1 << 20  # a guard that only keeps a size under more than this helps no proof


class Phase(IntEnum):
    """A part of a call, as seen from a loop whose tensors grow."""

    TEST = 0
    TURN = 1
    AFTER = 2


Stage = tuple[int, Phase] | None  # of a loop, by its number; None stands for the whole call


@dataclass
class Case:
    """A stretch of lowering whose launches run only if its assumptions hold."""

    prover: Prover
    is_hopeful: bool  # whether it may make any
    assumptions: list[int] = field(default_factory=list)  # none is negative


class Constraints:
    """The guards that a shape must pass, and the equalities that were found on the way."""

    def __init__(self) -> None:
        self.equalities: dict[Polynomial, Polynomial] = {}  # what may stand for each extent
        self.phases: list[Phase] = []  # of each loop whose tensors grow
        self.case = Case(Prover(), is_hopeful=False)
        self._guards: dict[tuple[Stage, Polynomial], int] = {}  # the least that each may be

    def __repr__(self) -> str:
        return repr(self._guards)

    def copy(self) -> "Constraints":
        """A copy to lower with, as the guards of one target do not bind another."""
        other = Constraints()
        other.phases, other._guards = list(self.phases), dict(self._guards)
        other.case.prover.facts.update(self.case.prover.facts)
        return other

    @property
    def guards(self) -> Iterator[tuple[Stage, Polynomial]]:
        """Yields what must not be negative, and when."""
        for (stage, core), bound in self._guards.items():
            yield stage, poly.add(core, poly.constant(-bound))

    def guard(self, nonnegative: Polynomial) -> None:
        core, bound = as_fact(nonnegative)
        loops = [x.source[0] for x in poly.symbols(core) if x.operator is Operator.STATE]
        stage = (max(loops), self.phases[max(loops)]) if loops else None
        self._guards[stage, core] = max(bound, self._guards.get((stage, core), bound))
        if not stage and bound > -LARGE:
            self.case.prover.learn(nonnegative)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Makes these the constraints that symbolic integers read and add to."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextmanager
    def in_case(self, is_hopeful: bool) -> Iterator[Case]:
        outer, self.case = self.case, Case(Prover(self.case.prover.facts), is_hopeful)
        try:
            yield self.case
        finally:
            self.case = outer


_current = ContextVar[Constraints | None]("constraints", default=None)
_WITHOUT_FACTS = Prover()


def current() -> Constraints:
    """The constraints in force. Where there are none, as for an estimate, guards are dropped."""
    return _current.get() or _Unrecorded()


def prover() -> Prover:
    return constraints.case.prover if (constraints := _current.get()) else _WITHOUT_FACTS


def unguarded() -> AbstractContextManager[None]:
    """Drops the guards that are made inside, where an answer serves only for an estimate."""
    return _Unrecorded().in_force()


class _Unrecorded(Constraints):
    def guard(self, nonnegative: Polynomial) -> None:
        """Does nothing."""
