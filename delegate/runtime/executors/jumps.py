"""Follows an executable's loops and branches, for a program that only runs ranges of steps."""

from collections.abc import Iterator, Sequence

import numpy as np

from delegate.backends.base import Program
from delegate.executable import Executable, spans_of
from delegate.graph import Array


class Jumps:
    def __init__(self, executable: Executable, program: Program) -> None:
        self._blocks, self._spans = executable.blocks, spans_of(executable.blocks)
        self._errors, self._program = list(executable.errors), program

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Runs the whole program, and waits for the device after each block."""
        if len(self._blocks) == 1:
            self._program.run(inputs, outputs, self._spans[0])
            return
        for steps, sinks in self.walk(outputs):
            self._program.run(inputs, sinks, steps)
            inputs = ()
        self._program.run((), outputs, range(0))

    def walk(self, outputs: Sequence[Array]) -> Iterator[tuple[range, Sequence[Array]]]:
        """Yields the steps to run next, and outputs that fetch just the status after them."""
        status, number = outputs[-1].view(np.int32), 0
        outputs = [*[np.empty(0, np.uint8)] * (len(outputs) - 1), outputs[-1]]
        while number < len(self._blocks):
            block = self._blocks[number]
            if block.condition is None:
                yield self._spans[number], ()
                number = block.target
                continue
            yield self._spans[number], outputs
            if status[self._errors].any():  # the loop might never end
                return
            number = number + 1 if status[block.condition] else block.target
