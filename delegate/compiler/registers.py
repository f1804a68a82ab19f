"""Turns symbolic sizes into the formulas and the registers of a resizable executable."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from delegate.executable import Executable, Place, TensorInfo
from delegate.executable.formulas import Formula, Operator
from delegate.symbolic.integers import terms_of
from delegate.symbolic.polynomials import Atom, Polynomial


def with_registers(executable: Executable, needs: Sequence[int]) -> Executable:
    """Puts a register in place of each size. `needs` has the bytes that each room is for."""
    x, table = executable, _Table(needs)
    # The first pass finds the formulas. The second numbers them, with those of a loop last.
    _renumbered(x, table)
    formulas = table.sort()
    return replace(_renumbered(x, table), formulas=formulas)


def _renumbered(x: Executable, table: "_Table") -> Executable:
    register = table.register

    def places(given: Sequence[Place]) -> list[Place]:
        return [Place(buffer, register(at), register(nbytes)) for buffer, at, nbytes in given]

    def tensors(given: Sequence[TensorInfo]) -> list[TensorInfo]:
        return [each._replace(shape=tuple(map(register, each.shape))) for each in given]

    steps = [
        y._replace(
            threads=register(y.threads),
            effort=register(y.effort),
            places=places(y.places),
            arguments=[*map(register, y.arguments)],
        )
        for y in x.steps
    ]
    return replace(
        x,
        steps=steps,
        buffer_sizes=[*map(register, x.buffer_sizes)],
        inputs=places(x.inputs),
        outputs=places(x.outputs),
        input_tensors=tensors(x.input_tensors),
        output_tensors=tensors(x.output_tensors),
        layers=[
            y._replace(operations=register(y.operations), nbytes=register(y.nbytes))
            for y in x.layers
        ],
        guards=[(block, register(size)) for block, size in x.guards],
        assignments=[(block, register(a), register(b)) for block, a, b in x.assignments],
        repeats=[y._replace(turns=register(y.turns)) for y in x.repeats],
    )


class _Table:
    """The formulas so far, each of which is there once."""

    def __init__(self, needs: Sequence[int]) -> None:
        self._needs = needs
        self._formulas: dict[Formula, int] = {}
        self._known: dict[Polynomial | Atom, int] = {}
        self._numbers: dict[int, int] = {}  # once they are sorted

    def register(self, size: int) -> int:
        found = self._of_polynomial(terms_of(size))
        return self._numbers.get(found, found)

    def sort(self) -> list[Formula]:
        """Moves the formulas that depend on a loop to the end, and returns them all."""
        formulas, late = list(self._formulas), set[int]()
        for at, (how, a, b) in enumerate(formulas):
            if how is Operator.STATE or not late.isdisjoint((a, b)[: _operands(how)]):
                late.add(at)
        order = sorted(range(len(formulas)), key=late.__contains__)
        self._numbers = numbers = {old: new for new, old in enumerate(order)}
        return [
            Formula(how, *(numbers[x] if at < _operands(how) else x for at, x in enumerate(rest)))
            for how, *rest in map(formulas.__getitem__, order)
        ]

    def _add(self, how: Operator, a: int = 0, b: int = 0) -> int:
        return self._formulas.setdefault(Formula(how, a, b), len(self._formulas))

    def _of_polynomial(self, polynomial: Polynomial) -> int:
        if polynomial not in self._known:
            terms = []
            for monomial, coefficient in reversed(polynomial or (((), 0),)):
                factors = [*map(self._of_atom, monomial)]
                if coefficient != 1 or not monomial:
                    factors.append(self._add(Operator.CONSTANT, _saturated(coefficient)))
                terms.append(reduce(partial(self._add, Operator.MULTIPLY), factors))
            self._known[polynomial] = reduce(partial(self._add, Operator.ADD), terms)
        return self._known[polynomial]

    def _of_atom(self, atom: Atom) -> int:
        waiting = [atom]  # each tensor's offset follows from another's, too deeply for recursion
        while waiting:
            top = waiting[-1]
            operands = top.operands
            if top.operator is Operator.ROOM:
                operands = (terms_of(self._needs[top.source[0]]),)
            inner = (x for operand in operands for monomial, _ in operand for x in monomial)
            if unknown := [x for x in inner if x not in self._known]:
                waiting += unknown
                continue
            arguments = map(self._of_polynomial, operands) if operands else top.source
            self._known[waiting.pop()] = self._add(top.operator, *arguments)
        return self._known[atom]


def _operands(how: Operator) -> int:
    """How many of a formula's operands are registers."""
    return 2 if how >= Operator.ADD else int(how is Operator.ROOM)


def _saturated(number: int) -> int:
    return min(max(number, -(2**63)), 2**63 - 1)
