"""An LSTM's cell: its checks, and one step of its reference."""

from collections.abc import Callable

import numpy as np

from delegate.errors import require
from delegate.graph import Array, Node, Tensor
from delegate.kernels.recurrent.step import Step
from delegate.lowering.context import Lowering
from delegate.ops.recurrent import products
from delegate.ops.recurrent.base import Cell, check_shape
from delegate.ops.recurrent.lstm_arithmetic import FloatArithmetic
from delegate.ops.recurrent.lstm_integers import IntegerArithmetic
from delegate.ops.recurrent.lstm_launches import LstmLaunches, count_launches
from delegate.ops.recurrent.lstm_tensors import OUTPUT, LstmTensors


class LstmCell(Cell):
    def __init__(self, node: Node, tensors: LstmTensors) -> None:
        self.tensors = tensors
        self.input_weights = [(tensors.source, list(tensors.input_weights.values()))]
        self.recurrent_weights = list(tensors.recurrent_weights.values())
        self.biases = [] if tensors.norm_weights else list(tensors.biases.values())
        self.states = tensors.hidden_state, tensors.cell_state
        floats = tensors.source.dtype == "float32"
        self.arithmetic = (FloatArithmetic if floats else IntegerArithmetic)(node, tensors)

    @property
    def launches(self) -> int:
        return count_launches(self.tensors)

    def check(self) -> None:
        require(all(x.rank == 2 for x in self.recurrent_weights), "its recurrence is diagonal")
        self.arithmetic.check()
        by_source = [weights for _, gates in self.input_weights for weights in gates]
        products.check_weights(by_source, products.HYBRID)

    def check_shapes(self, batch: int) -> None:
        super().check_shapes(batch)
        tensors = self.tensors
        for vector in tensors.vectors:
            check_shape(vector, tensors.units)
        if tensors.projection:
            check_shape(tensors.projection, self.width, tensors.units)
        else:
            require(self.width == tensors.units, "its recurrent weights must be square")
        if tensors.projection_bias:
            check_shape(tensors.projection_bias, self.width)

    def advance(
        self, input_sums: Array, state_sums: Array, states: list[Array], known: products.Known
    ) -> list[Array]:
        tensors, arithmetic, count = self.tensors, self.arithmetic, len(self.tensors.gates)
        halves = np.hsplit(input_sums, count), np.hsplit(state_sums, count)
        sums = {gate: pair for gate, *pair in zip(tensors.gates, *halves, strict=True)}

        def vector(weights: Tensor) -> Array:
            return products.value_of(arithmetic.vector(weights), known)

        def gate_of(gate: int, cell: Array) -> Array:
            x = arithmetic.combine(gate, *sums[gate])
            if gate in tensors.peepholes:
                x = arithmetic.peep(gate, x, vector(tensors.peepholes[gate]), cell)
            if gate not in tensors.norm_weights:
                return x
            mean, variance = (f(np.float32(x), axis=1, keepdims=True) for f in (np.mean, np.var))
            weights = vector(tensors.norm_weights[gate]), vector(tensors.biases[gate])
            return arithmetic.normalise(gate, x, mean, variance, *weights)

        cell = states[1].astype(arithmetic.dtype)
        cell = arithmetic.update({gate: gate_of(gate, cell) for gate in tensors.gates[:-1]}, cell)
        hidden = arithmetic.hidden(gate_of(OUTPUT, cell), cell)
        if tensors.projection:
            bias = [tensors.projection_bias] if tensors.projection_bias else []
            source = arithmetic.unprojected(len(hidden))
            hidden = products.product(source, hidden, [tensors.projection], bias, known)
            hidden = arithmetic.project(hidden)
        return [hidden, cell]

    def prepare(self, lowering: Lowering) -> Callable[[Step], None]:
        vectors = products.joined(lowering, [*map(self.arithmetic.vector, self.tensors.vectors)])
        projection = self.tensors.projection
        matrix = projection and products.matrix_of(lowering, [projection])
        return lambda step: LstmLaunches(self.arithmetic, step, vectors, matrix).add()
