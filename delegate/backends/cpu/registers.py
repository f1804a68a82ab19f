"""A resizable executable's formulas, as registers in memory and instructions for native code."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from delegate.codegen.native.abi import WORD_BYTES
from delegate.codegen.native.resizing.abi import Operation
from delegate.executable.formulas import Formula, Operator

UNARY = {
    *(Operator.TO_FLOAT, Operator.TO_INTEGER),
    *(Operator.FLOAT_SQRT, Operator.FLOAT_FLOOR, Operator.FLOAT_ROUND),
}

Instruction = tuple[int, int, int, int]  # an operation, its result and its two operands


class Registers:
    """The executable's registers, followed by up to `spare` that are added here."""

    def __init__(self, formulas: Sequence[Formula], spare: int) -> None:
        self.formulas: list[Formula] = []
        self._instructions: list[Instruction] = []
        self.values = np.zeros(len(formulas) + spare + 1, np.int64)
        self.address = self.values.ctypes.data
        for formula in formulas:
            self.add(formula)
        self.zero = self.add(Formula(Operator.CONSTANT, 0))

    def add(self, formula: Formula) -> int:
        """Adds a register, and returns its number."""
        number, (operator, a, b) = len(self.formulas), formula
        self.formulas.append(formula)
        if operator is Operator.CONSTANT:
            self.values[number] = a
        elif operator is Operator.ROOM:
            self._instructions.append((Operation.MAXIMUM, number, a, number))
        elif operator >= Operator.ADD:
            operands = a, a if operator in UNARY else b
            self._instructions.append((Operation[operator.name], number, *operands))
        return number

    def address_of(self, number: int) -> int:
        return self.address + number * WORD_BYTES

    def of_kind(self, *operators: Operator) -> list[int]:
        return [at for at, each in enumerate(self.formulas) if each.operator in operators]

    def copy(self, target: int, source: int) -> Instruction:
        return Operation.ADD, target, source, self.zero

    def keep_only(self, wanted: Iterable[int]) -> None:
        """Drops the instructions that none of those registers needs, such as the profile's."""
        needed = set(wanted)
        for _, result, a, b in reversed(self._instructions):
            if result in needed:
                needed.update((a, b))
        self._instructions = [each for each in self._instructions if each[1] in needed]

    def affected_by(self, changed: Collection[int]) -> tuple[list[Instruction], set[int]]:
        """What to run after some registers change, and all that then have.

        A ROOM changes only if it is among those given.
        """
        instructions, depths = [], dict.fromkeys(changed, 0)
        for instruction in self._instructions:
            _, result, a, b = instruction
            is_room = result == b
            if result in changed if is_room else (a in depths or b in depths):
                instructions.append(instruction)
                depths[result] = 1 + max(depths.get(a, 0), depths.get(b, 0))
        # Neighbours then seldom wait for each other, and take the same branches.
        return sorted(instructions, key=lambda each: (depths[each[1]], each[0])), set(depths)
