"""What the kernels of one time step are built with, and the matrix products around them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from delegate.codegen.index import Index, block_start
from delegate.codegen.values import Value
from delegate.graph import Tensor, derive
from delegate.kernels.gemm import Gemm, lower_gemm
from delegate.kernels.operands import Operands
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
        """Finds the row of a turn and a member of the batch.

        It takes Index values, or integers and NumPy arrays.
        """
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
        """Loads these units' weights, from a tensor that the whole batch shares."""
        return self.k.load(vectors, self.column + part * self.width, self.lanes)

    def now(self, sequence: Tensor) -> Index:
        """Where this step's units lie in a sequence."""
        return self.timeline.row(self.turn, self.member) * sequence.shape[-1] + self.column

    def _at(self, tensor: Tensor, part: int) -> Index:
        return self.member * (tensor.size // self.timeline.batch) + part * self.width + self.column


@dataclass(frozen=True)
class TimeStep:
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


def joined(lowering: Lowering, parts: Sequence[Tensor]) -> Tensor | None:
    """Joins tensors of one type, end to end. Matrices of one width give a matrix."""
    if len(parts) < 2:
        return parts[0] if parts else None
    row = parts[0].shape[1:] if len({part.shape[1:] for part in parts}) == 1 else ()
    shape = (sum(part.size for part in parts) // math.prod(row), *row)
    if all(part.data is not None for part in parts):
        data = derive.joined([part.elements for part in parts]).reshape(shape)
        return Tensor(data.dtype.name, shape, parts[0].index, data=data)
    whole, start = lowering.scratch(shape, parts[0].dtype), 0
    for part in parts:
        copy(lowering, part, whole, start)
        start += part.size
    return whole


def copy(lowering: Lowering, source: Tensor, target: Tensor, start: int = 0) -> None:
    with lowering.kernel() as k:
        for (at,), lanes in k.sweep((source.size,)):
            k.write(target, at + start, k.load(source, at, lanes))


class _IntegerSums(Operands):
    def write(self, k: TensorKernel, position: Index, total: Value) -> None:
        k.write(self.output, position, total)


def lower_product(
    lowering: Lowering, source: Tensor, matrix: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Multiplies by a matrix, and returns the sums as [row of the source, row of the matrix].

    A float input gives real sums, also over 8-bit weights. An 8-bit input gives the int32 sums.
    """
    (columns, depth), floats = matrix.shape, source.dtype == "float32"
    sums = lowering.scratch((source.size // depth, columns), "float32" if floats else "int32")
    operands = (Operands if floats else _IntegerSums)(source, matrix, bias, sums)
    lower_gemm(lowering, Gemm.of_matrix(operands))
    return sums
