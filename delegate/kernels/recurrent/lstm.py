"""The launches of one step of an LSTM.

After the state's product, one kernel updates the cell and another emits the hidden state. They are
two because a kernel cannot write what it reads, and may touch only four buffers. For that reason
too, peepholes, layer normalisation and a projection have launches of their own.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.maths import Number
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.values import Value
from delegate.graph import Tensor
from delegate.kernels.recurrent.step import TimeStep, Units, lower_product
from delegate.kernels.reduce.axis import SUM, reduce_axis
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel

INPUT, FORGET, CANDIDATE, OUTPUT = range(4)  # the gates
ByGate = dict[int, Tensor]


@dataclass(frozen=True)
class LstmTensors:
    """The tensors of one direction of an LSTM.

    Without weights of its own, the input gate is one minus the forget gate.
    """

    source: Tensor
    input_weights: ByGate
    recurrent_weights: ByGate
    peepholes: ByGate
    biases: ByGate
    norm_weights: ByGate
    projection: Tensor | None
    projection_bias: Tensor | None
    hidden_state: Tensor
    cell_state: Tensor

    @property
    def gates(self) -> list[int]:
        return list(self.input_weights)

    @property
    def units(self) -> int:
        return self.recurrent_weights[OUTPUT].shape[0]

    @property
    def matrices(self) -> list[Tensor]:
        projection = [self.projection] if self.projection else []
        return [*self.input_weights.values(), *self.recurrent_weights.values(), *projection]

    @property
    def vectors(self) -> list[Tensor]:
        """The weights that a step reads unit by unit."""
        biases = [self.biases[gate] for gate in self.norm_weights]
        return [*self.peepholes.values(), *self.norm_weights.values(), *biases]

    @property
    def all_biases(self) -> list[Tensor]:
        return [*self.biases.values(), *([self.projection_bias] if self.projection_bias else [])]


class LstmFormulas(ABC):
    """The arithmetic of a step, which works on a kernel's values and on arrays alike."""

    tensors: LstmTensors
    dtype: str  # of the values that pass between a step's kernels

    @abstractmethod
    def vector(self, weights: Tensor) -> Tensor:
        """A peephole's or a normalisation's weights, as the formulas take them."""

    @abstractmethod
    def unprojected(self, batch: int) -> Tensor:
        """A tensor for the results of `hidden`, where a projection follows."""

    @abstractmethod
    def combine(self, gate: int, from_input: Number, from_state: Number) -> Number: ...

    @abstractmethod
    def peep(self, gate: int, x: Number, weight: Number, cell: Number) -> Number: ...

    @abstractmethod
    def normalise(
        self, gate: int, x: Number, mean: Number, variance: Number, weight: Number, bias: Number
    ) -> Number: ...

    @abstractmethod
    def update(self, gates: Mapping[int, Number], cell: Number) -> Number:
        """The next cell state, from the gates before their activations."""

    @abstractmethod
    def hidden(self, output_gate: Number, cell: Number) -> Number: ...

    @abstractmethod
    def project(self, total: Number) -> Number: ...


CELL = -1  # a stage holds it as it does a gate


@dataclass(frozen=True)
class _StoredGates:
    """Gates on their way from one kernel to the next, as [batch, gate, unit]."""

    tensor: Tensor
    gates: Sequence[int]

    def load(self, units: Units) -> dict[int, Value]:
        return {gate: units.load(self.tensor, part) for part, gate in enumerate(self.gates)}


Gates = Callable[[Units], dict[int, Value]]


def count_launches(tensors: LstmTensors) -> int:
    """How many launches `LstmLaunches.add` makes. A normalisation takes three."""
    peeps, normalises = bool(tensors.peepholes), bool(tensors.norm_weights)
    staged = (peeps or normalises) + peeps + 3 * normalises * (1 + peeps)
    return 2 + staged + 2 * bool(tensors.projection)


@dataclass(frozen=True)
class LstmLaunches:
    formulas: LstmFormulas
    step: TimeStep
    vectors: Tensor | None  # those of its tensors, end to end
    projection: Tensor | None

    def add(self) -> None:
        tensors, gates = self.formulas.tensors, self._combined
        # The output gate peeps at the new cell, and so can be normalised only after the update.
        late = [OUTPUT] if tensors.peepholes and tensors.norm_weights else []
        if tensors.peepholes or tensors.norm_weights:
            stage = self._store(gates)
            if tensors.peepholes:
                stage = self._store(lambda units: self._peeped(units, stage.load(units)))
            if tensors.norm_weights:
                stage = self._normalise(stage, [x for x in tensors.gates if x not in late])
            gates = stage.load
        updated = self._store(lambda units: self._updated(units, gates(units)))
        self._emit(self._normalise(updated, late) if late else updated)

    def _store(self, compute: Gates) -> _StoredGates:
        with self.step.units(self.formulas.tensors.units) as units:
            gates = compute(units)
            shape = self.step.timeline.batch, len(gates), units.width
            tensor = self.step.lowering.scratch(shape, self.formulas.dtype)
            for part, value in enumerate(gates.values()):
                units.write(tensor, value, part)
        return _StoredGates(tensor, list(gates))

    def _vector(self, units: Units, weights: Tensor) -> Value:
        assert self.vectors
        return units.load_weights(self.vectors, self.formulas.tensors.vectors.index(weights))

    def _combined(self, units: Units) -> dict[int, Value]:
        return {
            gate: self.formulas.combine(gate, *self.step.sums(units, part))
            for part, gate in enumerate(self.formulas.tensors.gates)
        }

    def _peep(self, units: Units, gate: int, x: Value, cell: Value) -> Value:
        weights = self.formulas.tensors.peepholes.get(gate)
        return self.formulas.peep(gate, x, self._vector(units, weights), cell) if weights else x

    def _peeped(self, units: Units, gates: dict[int, Value]) -> dict[int, Value]:
        cell = units.load(self.step.states[1])
        early = (gate for gate in (INPUT, FORGET) if gate in gates)
        return gates | {gate: self._peep(units, gate, gates[gate], cell) for gate in early}

    def _updated(self, units: Units, gates: dict[int, Value]) -> dict[int, Value]:
        cell = self.formulas.update(gates, units.load(self.step.states[1]))
        return {CELL: cell, OUTPUT: self._peep(units, OUTPUT, gates[OUTPUT], cell)}

    def _normalise(self, stage: _StoredGates, chosen: list[int]) -> _StoredGates:
        tensors, moments = self.formulas.tensors, _moments(self.step.lowering, stage.tensor)

        def normalised(units: Units) -> dict[int, Value]:
            gates = stage.load(units)
            for gate in chosen:
                row = units.member * len(gates) + stage.gates.index(gate)
                mean, variance = (units.k.load(moments, row + x) for x in (0, moments.shape[1]))
                weight = self._vector(units, tensors.norm_weights[gate])
                bias = self._vector(units, tensors.biases[gate])
                arguments = gates[gate], mean, variance, weight, bias
                gates[gate] = self.formulas.normalise(gate, *arguments)
            return gates

        return self._store(normalised)

    def _emit(self, updated: _StoredGates) -> None:
        step, formulas, tensors = self.step, self.formulas, self.formulas.tensors
        unprojected = formulas.unprojected(step.timeline.batch)
        with step.units(tensors.units) as units:
            values = updated.load(units)
            units.write(step.states[1], values[CELL])
            hidden = formulas.hidden(values[OUTPUT], values[CELL])
            if not self.projection:
                step.emit(units, hidden)
                return
            units.write(unprojected, hidden)
        bias = tensors.projection_bias
        sums = lower_product(step.lowering, unprojected, self.projection, bias)
        with step.units(self.projection.shape[0]) as units:
            step.emit(units, formulas.project(units.load(sums)))


def _moments(lowering: Lowering, gates: Tensor) -> Tensor:
    """Computes the mean of each row, and after those the variances."""
    width = gates.shape[-1]
    rows = gates.size // width
    means, moments = lowering.scratch((rows,)), lowering.scratch((2, rows))

    def value(k: TensorKernel, at: Index, lanes: int) -> Value:
        return maths.to_float(k.load(gates, at, lanes))

    def square(k: TensorKernel, at: Index, lanes: int) -> Value:
        centred = value(k, at, lanes) - k.load(means, at // width)
        return centred * centred

    def write_mean(k: TensorKernel, row: Index, total: Value) -> None:
        k.write(means, row, maths.divide(total, float(width)))

    def write_both(k: TensorKernel, row: Index, total: Value) -> None:
        k.write(moments, row, k.load(means, row, total.lanes))
        k.write(moments, row + rows, total / float(width))

    reduce_axis(lowering, SUM, FLOAT32, (rows, width, 1), value, write_mean)
    reduce_axis(lowering, SUM, FLOAT32, (rows, width, 1), square, write_both)
    return moments
