"""The LSTM ops, with their cell and its formulas in floats and in integers.

The ops differ in where their inputs lie and in how they go through time. Each formula is both
kernel and reference.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping

import numpy as np

from delegate.codegen import maths
from delegate.codegen.maths import Number, where
from delegate.errors import require
from delegate.graph import Array, Node, Quantization, Tensor, derive
from delegate.graph.params import Activation, RecurrentParams
from delegate.kernels.recurrent.lstm import (
    CANDIDATE,
    FORGET,
    INPUT,
    OUTPUT,
    ByGate,
    LstmFormulas,
    LstmLaunches,
    LstmTensors,
    count_launches,
)
from delegate.kernels.recurrent.step import TimeStep, joined
from delegate.lowering import fixed_point, numerics
from delegate.lowering.context import Lowering
from delegate.lowering.fixed_point import FRACTION_BITS, ONE, rescale, saturate, shift_right
from delegate.ops.base import FLOAT, Signature, check_quantization, check_type, register
from delegate.ops.recurrent.base import (
    HYBRID,
    Known,
    Recurrent,
    RecurrentCell,
    activate,
    check_activation,
    check_shape,
    check_weights,
    dequantized,
    matrix_of,
    product,
    scale_of,
    value_of,
)

WEIGHTS, STATES, NORM_WEIGHTS = 1, 18, 20  # where each run of inputs starts
# Of the forward and the backward cell.
BOTH_WEIGHTS, BOTH_STATES, AUXILIARY_WEIGHTS = (1, 18), (35, 37), (40, 44)
AUXILIARY_INPUT = 39
NORM_EPSILON = 1e-8
GATE_BITS = 3  # the integer bits of a 16-bit gate, before its activation
NORM_BITS = 10  # the fractional bits of a standardised gate
INTERMEDIATES = 5  # the scale of each gate before it is normalised, then the hidden values'


@register("UNIDIRECTIONAL_SEQUENCE_LSTM")
class SequenceLstm(Recurrent):
    signature = Signature(("float32", "int8"), (1, 24), state=(STATES, STATES + 1))

    def check(self, node: Node) -> None:
        require(len(node.inputs) in (20, 24), f"it cannot have {len(node.inputs)} inputs")
        super().check(node)

    def cells(self, node: Node) -> list[RecurrentCell]:
        return [LstmCell(node, _tensors_of(node, node.input(0), WEIGHTS, STATES, NORM_WEIGHTS))]


@register("LSTM")
class Lstm(SequenceLstm):
    rank = 2

    def check_structure(self, node: Node) -> None:
        basic = node.params_as(RecurrentParams).kernel_type
        require(not basic, "it is the basic kernel; we take the full one")
        super().check_structure(node)


@register("BIDIRECTIONAL_SEQUENCE_LSTM")
class BidirectionalLstm(Recurrent):
    signature = Signature(FLOAT, (1, 48), outputs=None, state=range(35, 39))

    def check(self, node: Node) -> None:
        require(len(node.inputs) == 48, f"it cannot have {len(node.inputs)} inputs")
        super().check(node)
        params, forward = node.params_as(RecurrentParams), self.cells(node)[0]
        require(
            params.time_major
            or not params.merge_outputs
            or forward.states[0].size <= forward.width,
            "it merges the outputs of a batch that is not time-major, "
            "for which the stock kernel writes past its state",
        )

    def cells(self, node: Node) -> list[RecurrentCell]:
        """Gives the forward and the backward cell.

        An auxiliary input with no weights of its own is the backward cell's only input.
        """
        source, crossed = node.input(0), any(node.inputs[AUXILIARY_INPUT + 1 :])
        sources = source, source if crossed else node.optional(AUXILIARY_INPUT) or source
        cells: list[RecurrentCell] = []
        for side, own in enumerate(sources):
            tensors = _tensors_of(node, own, BOTH_WEIGHTS[side], BOTH_STATES[side])
            cells.append(LstmCell(node, tensors))
            if crossed:
                weights = _by_gate(node, AUXILIARY_WEIGHTS[side], tensors.gates).values()
                cells[-1].input_weights.append((node.input(AUXILIARY_INPUT), list(weights)))
        return cells


def _tensors_of(
    node: Node, source: Tensor, weights: int, states: int, norms: int | None = None
) -> LstmTensors:
    """Finds one direction's tensors, given the position at which each run of inputs starts."""
    gates = list(range(INPUT if node.optional(weights) else FORGET, OUTPUT + 1))
    peepholes = {INPUT: weights + 8, FORGET: weights + 9, OUTPUT: weights + 10}
    peepholes = {gate: at for gate, at in peepholes.items() if gate in gates}
    peeps = any(map(node.optional, peepholes.values()))
    normalised = norms is not None and any(node.optional(norms + gate) for gate in gates)
    projection, projection_bias = node.optional(weights + 15), node.optional(weights + 16)
    require(projection or not projection_bias, "its projection has a bias and no weights")
    return LstmTensors(
        source,
        _by_gate(node, weights, gates),
        _by_gate(node, weights + 4, gates),
        {gate: node.input(at) for gate, at in peepholes.items() if peeps},
        _by_gate(node, weights + 11, gates),
        _by_gate(node, norms, gates) if norms and normalised else {},
        projection,
        projection_bias,
        node.input(states),
        node.input(states + 1),
    )


def _by_gate(node: Node, start: int, gates: list[int]) -> ByGate:
    require(INPUT in gates or not node.optional(start), "it has only part of an input gate")
    return {gate: node.input(start + gate) for gate in gates}


class LstmCell(RecurrentCell):
    def __init__(self, node: Node, tensors: LstmTensors) -> None:
        self.tensors = tensors
        self.input_weights = [(tensors.source, list(tensors.input_weights.values()))]
        self.recurrent_weights = list(tensors.recurrent_weights.values())
        self.biases = [] if tensors.norm_weights else list(tensors.biases.values())
        self.states = tensors.hidden_state, tensors.cell_state
        floats = tensors.source.dtype == "float32"
        self.formulas = (FloatFormulas if floats else IntegerFormulas)(node, tensors)

    @property
    def launches(self) -> int:
        return count_launches(self.tensors)

    def check(self) -> None:
        require(all(x.rank == 2 for x in self.recurrent_weights), "its recurrence is diagonal")
        self.formulas.check()
        by_source = [weights for _, gates in self.input_weights for weights in gates]
        check_weights(by_source, HYBRID)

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
        self, input_sums: Array, state_sums: Array, states: list[Array], known: Known
    ) -> list[Array]:
        tensors, formulas, count = self.tensors, self.formulas, len(self.tensors.gates)
        halves = np.hsplit(input_sums, count), np.hsplit(state_sums, count)
        sums = {gate: pair for gate, *pair in zip(tensors.gates, *halves, strict=True)}

        def vector(weights: Tensor) -> Array:
            return value_of(formulas.vector(weights), known)

        def gate_of(gate: int, cell: Array) -> Array:
            x = formulas.combine(gate, *sums[gate])
            if gate in tensors.peepholes:
                x = formulas.peep(gate, x, vector(tensors.peepholes[gate]), cell)
            if gate not in tensors.norm_weights:
                return x
            mean, variance = (f(np.float32(x), axis=1, keepdims=True) for f in (np.mean, np.var))
            weights = vector(tensors.norm_weights[gate]), vector(tensors.biases[gate])
            return formulas.normalise(gate, x, mean, variance, *weights)

        cell = states[1].astype(formulas.dtype)
        cell = formulas.update({gate: gate_of(gate, cell) for gate in tensors.gates[:-1]}, cell)
        hidden = formulas.hidden(gate_of(OUTPUT, cell), cell)
        if tensors.projection:
            bias = [tensors.projection_bias] if tensors.projection_bias else []
            source = formulas.unprojected(len(hidden))
            hidden = product(source, hidden, [tensors.projection], bias, known)
            hidden = formulas.project(hidden)
        return [hidden, cell]

    def prepare(self, lowering: Lowering) -> Callable[[TimeStep], None]:
        vectors = joined(lowering, [*map(self.formulas.vector, self.tensors.vectors)])
        projection = self.tensors.projection
        matrix = projection and matrix_of(lowering, [projection])
        return lambda step: LstmLaunches(self.formulas, step, vectors, matrix).add()


def _clipped(x: Number, limit: float) -> Number:
    return maths.clamp(x, -limit, limit) if limit > 0 else x


class StockFormulas(LstmFormulas):
    """An LSTM's formulas as a stock kernel has them, with the check of what that kernel takes."""

    def __init__(self, node: Node, tensors: LstmTensors) -> None:
        self.node, self.tensors, self.params = node, tensors, node.params_as(RecurrentParams)

    @abstractmethod
    def check(self) -> None: ...


class FloatFormulas(StockFormulas):
    """The formulas of a float LSTM.

    They also serve for 8-bit weights, with which the stock kernel rounds its inputs and we do not.
    """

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
        return _clipped(maths.multiply_add(admit, candidate, forget * cell), self.params.cell_clip)

    def hidden(self, output_gate: Number, cell: Number) -> Number:
        return maths.sigmoid(output_gate) * activate(self.params.cell_activation, cell)

    def project(self, total: Number) -> Number:
        return _clipped(total, self.params.projection_clip)


class IntegerFormulas(StockFormulas):
    """The formulas of a fully quantized LSTM.

    It has 8-bit inputs and weights, with 16-bit gates and cells. Its activation is always tanh.
    """

    dtype = "int32"

    def check(self) -> None:
        tensors, count = self.tensors, len(self.node.intermediates)
        require(
            count == INTERMEDIATES,
            f"it has {count} intermediates; we take the {INTERMEDIATES} of 16-bit gates",
        )
        check_weights(tensors.matrices, ("int8",))
        check_weights([*tensors.peepholes.values(), *tensors.norm_weights.values()], ("int16",))
        check_type(tensors.cell_state, ("int16",))
        for bias in tensors.all_biases:
            check_type(bias, ("int32",))
            require(bias.data is not None, "its biases must be constants")
        for tensor in (tensors.source, tensors.hidden_state, self.node.output):
            check_quantization(tensor)
            scale_of(tensor)
        for position in (*tensors.norm_weights, -1):
            scale_of(self.node.intermediates[position])
        require(-128 <= self._hidden_zero < 128, "its hidden values' zero point is out of range")
        bits = math.log2(scale_of(tensors.cell_state)) + FRACTION_BITS
        require(
            abs(bits - round(bits)) < 1e-3 and 0 <= round(bits) <= 6,
            "its cell state's scale must be a power of two, from 2**-15 to 2**-9",
        )
        require(
            not tensors.peepholes or len(set(tensors.recurrent_weights[FORGET].shape)) == 1,
            "it has peepholes and a projection to another size, which the stock kernel gets wrong",
        )

    def vector(self, weights: Tensor) -> Tensor:
        return Tensor.constant(derive.converted(weights.elements, np.int32))

    def unprojected(self, batch: int) -> Tensor:
        quantization = Quantization((1.0,), (self._hidden_zero,))
        return Tensor("int8", (batch, self.tensors.units), quantization=quantization)

    def combine(self, gate: int, from_input: Number, from_state: Number) -> Number:
        tensors, step = self.tensors, self._gate_scale(gate)
        first = _factor(tensors.input_weights[gate], tensors.source, step)
        second = _factor(tensors.recurrent_weights[gate], tensors.hidden_state, step)
        total = saturate(rescale(from_input, first), "int16") + rescale(from_state, second)
        return saturate(total, "int16")

    def peep(self, gate: int, x: Number, weight: Number, cell: Number) -> Number:
        scale = 2.0 ** (self._cell_bits - FRACTION_BITS) * scale_of(self.tensors.peepholes[gate])
        factor = float(np.float32(scale / self._gate_scale(gate)))
        return saturate(x + rescale(weight * cell, factor), "int16")

    def normalise(
        self, gate: int, x: Number, mean: Number, variance: Number, weight: Number, bias: Number
    ) -> Number:
        """Applies layer normalisation to one gate.

        The stock kernel's statistics take 64 bits. We follow their rounding in floats.
        """
        scale, unit = scale_of(self.tensors.norm_weights[gate]), 1 << NORM_BITS
        share = unit**2 // self.tensors.units * self.tensors.units / unit**2
        centre = maths.to_int(mean * float(unit))
        cut = maths.to_float(centre) * (1 / unit)
        lost = mean * mean * (share - 1) + (mean - cut) * (mean + cut)
        variance = maths.floor(variance * share + lost)
        variance = where(variance < 1, float(max(int(10_000 * scale), 1)), variance)
        standard = maths.round_even(maths.to_float(x * unit - centre) * maths.rsqrt(variance))
        total = fixed_point.wrapping_multiply_add(maths.to_int(standard), weight, bias)
        factor = scale * 2 ** (FRACTION_BITS - GATE_BITS)
        return saturate(rescale(shift_right(total, NORM_BITS), factor), "int16")

    def update(self, gates: Mapping[int, Number], cell: Number) -> Number:
        forget = fixed_point.logistic(gates[FORGET], GATE_BITS)
        admit = fixed_point.logistic(gates[INPUT], GATE_BITS) if INPUT in gates else ONE - forget
        admitted = admit * fixed_point.tanh(gates[CANDIDATE], GATE_BITS)
        kept = shift_right(forget * cell, FRACTION_BITS)
        total = saturate(kept + shift_right(admitted, FRACTION_BITS + self._cell_bits), "int16")
        return _clipped(total, _steps(self.params.cell_clip, self.tensors.cell_state))

    def hidden(self, output_gate: Number, cell: Number) -> Number:
        gate = fixed_point.logistic(output_gate, GATE_BITS)
        factor = float(np.float32(4.0**-FRACTION_BITS / scale_of(self.node.intermediates[-1])))
        total = rescale(gate * fixed_point.tanh(cell, self._cell_bits), factor)
        return saturate(total + self._hidden_zero, "int8")

    def project(self, total: Number) -> Number:
        state, weights = self.tensors.hidden_state, self.tensors.projection
        assert weights
        total = rescale(total, _factor(weights, self.node.intermediates[-1], scale_of(state)))
        total = saturate(total + numerics.zero_of(state), "int8")
        return _clipped(total, _steps(self.params.projection_clip, self.node.output))

    @property
    def _cell_bits(self) -> int:
        return round(math.log2(scale_of(self.tensors.cell_state))) + FRACTION_BITS

    @property
    def _hidden_zero(self) -> int:
        """The hidden values' zero point, which the stock kernel negates ahead of a projection."""
        quantization = self.node.intermediates[-1].quantization
        assert quantization
        return quantization.zero_points[0] * (-1 if self.tensors.projection else 1)

    def _gate_scale(self, gate: int) -> float:
        if self.tensors.norm_weights:
            return scale_of(self.node.intermediates[gate])
        return 2.0 ** (GATE_BITS - FRACTION_BITS)


def _factor(weights: Tensor, source: Tensor, step: float) -> float:
    """Gives the factor from a sum of products to steps, in float32 as the stock kernel does."""
    return float(np.float32(scale_of(weights)) * np.float32(scale_of(source)) / np.float32(step))


def _steps(clip: float, tensor: Tensor) -> int:
    steps = np.float32(clip) / np.float32(scale_of(tensor))
    return int(np.clip(steps, 0, np.iinfo(tensor.dtype).max))
