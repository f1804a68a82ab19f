"""Works out a resizable executable's sizes for the shapes of one call, in Python."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from delegate.executable import WHOLE_CALL, Executable, Place, Step, TensorInfo
from delegate.executable.formulas import ARITHMETIC, Operator, bits_of

Shape = tuple[int, ...]


def _idle(step: Step) -> Step:
    """A step with no threads. A kernel's last argument is their number."""
    return step._replace(threads=0, arguments=[*step.arguments[:-1], 0])


class Sizing:
    """The registers of one resizable executable."""

    def __init__(self, executable: Executable) -> None:
        self.executable, formulas = executable, executable.formulas
        self._registers = [0] * len(formulas)
        self._rooms = [(at, x.a) for at, x in enumerate(formulas) if x.operator is Operator.ROOM]
        self._states = [at for at, x in enumerate(formulas) if x.operator is Operator.STATE]
        self._shapes: Sequence[Shape] = ()
        self._values: Mapping[int, NDArray[Any]] = {}

    def start(self, shapes: Sequence[Shape], values: Mapping[int, NDArray[Any]]) -> bool:
        """Sizes a call, and says whether the executable can run it.

        `values` has the inputs whose elements the formulas read, by position.
        """
        wanted = self.executable.input_tensors
        if [*map(len, shapes)] != [len(each.shape) for each in wanted]:
            return False
        self._shapes, self._values = shapes, values
        for at in self._states:
            self._registers[at] = 0
        self._compute(0, may_grow=True)
        if [*shapes] == [*map(self.shape_of, wanted)] and self.admits(WHOLE_CALL):
            return True
        for room, _ in self._rooms:  # or one call that is too large would rule out all later ones
            self._registers[room] = 0
        return False

    def admits(self, block: int) -> bool:
        """Whether the guards of a block hold, so that it may run."""
        return all(self._registers[x] >= 0 for at, x in self.executable.guards if at == block)

    def assign(self, block: int) -> bool:
        """Makes the assignments that end a block, and says whether it has any."""
        registers = self._registers
        values = [(to, registers[x]) for at, to, x in self.executable.assignments if at == block]
        for state, value in values:
            registers[state] = value
        if values:
            self._compute(self._states[0], may_grow=False)
        return bool(values)

    @property
    def is_cramped(self) -> bool:
        """Whether a tensor has outgrown its room."""
        return any(self._registers[need] > self._registers[room] for room, need in self._rooms)

    def make_room(self) -> bool:
        """Doubles the rooms if a tensor has outgrown its own. The call must then start again."""
        registers = self._registers
        if not self.is_cramped:
            return False
        for room, need in self._rooms:
            registers[room] = max(registers[room], 2 * registers[need])
        return True

    def shape_of(self, tensor: TensorInfo) -> Shape:
        return tuple(self._registers[each] for each in tensor.shape)

    def sized(self) -> Executable:
        """The executable with numbers in place of registers, and with its repeats written out.

        A step that is not needed at these sizes stays, with no threads.
        """
        x, value = self.executable, self._registers.__getitem__

        def places(given: Sequence[Place]) -> list[Place]:
            return [Place(buffer, value(offset), value(nbytes)) for buffer, offset, nbytes in given]

        def tensors(given: Sequence[TensorInfo]) -> list[TensorInfo]:
            return [each._replace(shape=self.shape_of(each)) for each in given]

        runs = [
            [Step(code, value(threads), size, value(effort), places(at), [*map(value, arguments)])]
            for code, threads, size, effort, at, arguments in x.steps
        ]
        for first, end, turns, counting in x.repeats:
            body = [(step, at in counting) for at, (step,) in enumerate(runs[first:end], first)]
            written_out = [
                step._replace(arguments=[turn, *step.arguments[1:]]) if counts else step
                for turn in range(value(turns))
                for step, counts in body
            ]
            runs[first:end] = [[] for _ in body]
            runs[first] = written_out or [_idle(step) for step, _ in body]
        starts = [*itertools.accumulate(map(len, runs), initial=0)]
        edges = [
            starts[at] for at in itertools.accumulate((y.launches for y in x.layers), initial=0)
        ]
        layers = [
            y._replace(launches=end - first, operations=value(y.operations), nbytes=value(y.nbytes))
            for y, first, end in zip(x.layers, edges, edges[1:], strict=False)
        ]
        return replace(
            x,
            steps=[*itertools.chain(*runs)],
            blocks=[each._replace(end=starts[each.end]) for each in x.blocks],
            buffer_sizes=[*map(value, x.buffer_sizes)],
            inputs=places(x.inputs),
            outputs=places(x.outputs),
            input_tensors=tensors(x.input_tensors),
            output_tensors=tensors(x.output_tensors),
            layers=layers,
            formulas=(),
            guards=(),
            assignments=(),
            repeats=(),
        )

    def _compute(self, first: int, may_grow: bool) -> None:
        registers = self._registers
        for at, (operator, a, b) in enumerate(self.executable.formulas[first:], first):
            if operator >= Operator.ADD:
                registers[at] = ARITHMETIC[operator](registers[a], registers[b])
            elif operator is Operator.CONSTANT:
                registers[at] = a
            elif operator is Operator.EXTENT:
                registers[at] = self._shapes[a][b]
            elif operator is Operator.ELEMENT:
                element = self._values[a].item(b) if b < self._values[a].size else 0
                registers[at] = bits_of(element) if isinstance(element, float) else int(element)
            elif operator is Operator.ROOM and may_grow:
                registers[at] = max(registers[at], registers[a])
