"""What the kernels of one time step are built with."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from delegate.codegen.index import Index, block_start
from delegate.codegen.values import Value
from delegate.graph import Tensor
from delegate.lowering.context import Lowering
from delegate.lowering.plan import Launch
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div, power_of_two_within


@dataclass(frozen=True)
class Timeline:
    """How the rows of a sequence lie, and the order in which they are visited."""

    steps: int
    batch: int
    time_major: bool
    backwards: bool = False

    def row(self, turn: Any, member: Any) -> Any:
        """Of Index values, or of integers and NumPy arrays."""
        time = self.steps - 1 - turn if self.backwards else turn
        return time * self.batch + member if self.time_major else member * self.steps + time


@dataclass(frozen=True)
class Units:
    """One vector of units, for one member of the batch. A tensor's rows have parts of `width`."""

    k: TensorKernel
    timeline: Timeline
    width: int
    turn: Index
    member: Index
    column: Index
    lanes: int

    def load(self, tensor: Tensor, part: int = 0) -> Value:
        return self.k.load(tensor, self._at(tensor, part), self.lanes)

    def write(self, tensor: Tensor, value: Value, part: int = 0) -> None:
        self.k.write(tensor, self._at(tensor, part), value)

    def load_weights(self, vectors: Tensor, part: int) -> Value:
        """From a tensor that the whole batch shares."""
        return self.k.load(vectors, self.column + part * self.width, self.lanes)

    def now(self, sequence: Tensor) -> Index:
        """Where this step's units lie in a sequence."""
        return self.timeline.row(self.turn, self.member) * sequence.shape[-1] + self.column

    def _at(self, tensor: Tensor, part: int) -> Index:
        return self.member * (tensor.size // self.timeline.batch) + part * self.width + self.column


@dataclass(frozen=True)
class Step:
    """The body of the loop over time."""

    lowering: Lowering
    timeline: Timeline
    timed: list[Launch]  # those that are told the turn
    input_sums: Tensor  # for the whole sequence
    state_sums: Tensor  # of the hidden state and the recurrent weights
    states: tuple[Tensor, ...]  # the hidden one first. They are updated in place.
    output: Tensor
    output_start: int  # among its columns

    @contextmanager
    def units(self, width: int) -> Iterator[Units]:
        """A launch over the batch, with one copy of the code however the width divides."""
        timeline, lanes = (
            self.timeline,
            min(self.lowering.schedule.lanes, power_of_two_within(width)),
        )
        with self.lowering.kernel(0) as k:
            turn = k.argument(timeline.steps)
            with k.grid(timeline.batch, ceil_div(width, lanes)) as (member, block):
                yield Units(
                    k, timeline, width, turn, member, block_start(block, lanes, width), lanes
                )
        self.timed.append(self.lowering.plan.launches[-1])

    def sums(self, units: Units, gate: int) -> tuple[Value, Value]:
        """What the input and the hidden state each give a gate."""
        at = units.now(self.input_sums) + gate * units.width
        return units.k.load(self.input_sums, at, units.lanes), units.load(self.state_sums, gate)

    def emit(self, units: Units, hidden: Value) -> None:
        units.write(self.states[0], hidden)
        units.k.write(self.output, units.now(self.output) + self.output_start, hidden)
