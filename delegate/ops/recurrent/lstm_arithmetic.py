"""An LSTM's formulas. Each is both kernel and reference."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from delegate.codegen import maths
from delegate.codegen.maths import Number
from delegate.errors import require
from delegate.graph import Node, Tensor
from delegate.graph.params import Activation, RecurrentParams
from delegate.ops.base import FLOAT, check_type
from delegate.ops.recurrent.base import activate, check_activation
from delegate.ops.recurrent.lstm_tensors import CANDIDATE, FORGET, INPUT, LstmTensors
from delegate.ops.recurrent.products import HYBRID, check_weights, dequantized

NORM_EPSILON = 1e-8


def clipped(x: Number, limit: float) -> Number:
    return maths.clamp(x, -limit, limit) if limit > 0 else x


class Arithmetic(ABC):
    dtype: str  # of the values that pass between a step's kernels

    def __init__(self, node: Node, tensors: LstmTensors) -> None:
        self.node, self.tensors, self.params = node, tensors, node.params_as(RecurrentParams)

    @abstractmethod
    def check(self) -> None: ...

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


class FloatArithmetic(Arithmetic):
    """Also for 8-bit weights, with which the stock kernel rounds its inputs and we do not."""

    dtype = "float32"

    def check(self) -> None:
        tensors, activation = self.tensors, self.params.cell_activation
        require(
            activation is not Activation.NONE,
            "its activation is NONE, with which the stock kernel skips a step",
        )
        check_activation(activation)
        check_weights([*tensors.matrices, *tensors.peepholes.values()], HYBRID)
        for tensor in (*tensors.all_biases, *tensors.norm_weights.values(), tensors.cell_state):
            check_type(tensor, FLOAT)

    def vector(self, weights: Tensor) -> Tensor:
        return dequantized(weights)

    def unprojected(self, batch: int) -> Tensor:
        return Tensor("float32", (batch, self.tensors.units))

    def combine(self, gate: int, from_input: Number, from_state: Number) -> Number:
        return from_input + from_state

    def peep(self, gate: int, x: Number, weight: Number, cell: Number) -> Number:
        return maths.multiply_add(weight, cell, x)

    def normalise(
        self, gate: int, x: Number, mean: Number, variance: Number, weight: Number, bias: Number
    ) -> Number:
        return maths.multiply_add((x - mean) * maths.rsqrt(variance + NORM_EPSILON), weight, bias)

    def update(self, gates: Mapping[int, Number], cell: Number) -> Number:
        forget = maths.sigmoid(gates[FORGET])
        admit = maths.sigmoid(gates[INPUT]) if INPUT in gates else 1.0 - forget
        candidate = activate(self.params.cell_activation, gates[CANDIDATE])
        return clipped(maths.multiply_add(admit, candidate, forget * cell), self.params.cell_clip)

    def hidden(self, output_gate: Number, cell: Number) -> Number:
        return maths.sigmoid(output_gate) * activate(self.params.cell_activation, cell)

    def project(self, total: Number) -> Number:
        return clipped(total, self.params.projection_clip)
