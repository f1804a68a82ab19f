"""The base of the recurrent ops, which run a cell along a sequence in one direction or in both.

The weights of all gates act as one matrix. The input's product does not depend on the state, so it
is one GEMM ahead of the loop.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.maths import Number
from delegate.errors import require
from delegate.graph import Array, Node, Quantization, Shape, Tensor, derive
from delegate.graph.params import Activation, RecurrentParams
from delegate.kernels.recurrent.step import (
    Timeline,
    TimeStep,
    copy,
    joined,
    lower_product,
)
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.ops.base import Fusion, Op, Reads, check_type, fixed
from delegate.symbolic import same, same_shape

Known = Mapping[Tensor, Array]  # the stored value of each of a node's inputs
SANE_SCALES = 1e-12, 1e12  # three of them still multiply and divide in float32
HYBRID = ("float32", "int8", "uint8")  # the weights that a float input may have


def scale_of(tensor: Tensor) -> float:
    """Gives a tensor's scale.

    It raises ModelError unless there is just one, as the stock kernels read no others.
    """
    scales = tensor.quantization.scales if tensor.quantization else ()
    require(len(scales) == 1, f"tensor {tensor.index} has {len(scales)} scales, and needs one")
    least, most = SANE_SCALES
    require(least < scales[0] < most, f"tensor {tensor.index} has a scale of {scales[0]}")
    return scales[0]


def check_weights(weights: Sequence[Tensor], types: Sequence[str]) -> None:
    for tensor in weights:
        check_type(tensor, types)
        first = weights[0].dtype
        require(tensor.dtype == first, f"it mixes {first} and {tensor.dtype} weights")
        if tensor.dtype != "float32":
            scale_of(tensor)
            require(tensor.data is not None, "its quantized weights must be constants")


def dequantized(weights: Tensor) -> Tensor:
    if weights.dtype == "float32":
        return weights
    return Tensor.constant(numerics.dequantized(_signed(weights), scale_of(weights)))


def _signed(weights: Tensor) -> Array:
    """Reads 8-bit weights as int8.

    Old converters label signed weights uint8, and the stock kernels ignore any zero point.
    """
    return np.asarray(weights.data).view(np.int8)


def matrix_of(lowering: Lowering, gates: Sequence[Tensor]) -> Tensor:
    """Stacks the gates' weights into one matrix, in which each gate's rows keep its scale."""
    if gates[0].dtype == "float32":
        matrix = joined(lowering, gates)
        assert matrix
        return matrix
    scales = tuple(scale_of(gate) for gate in gates for _ in range(gate.shape[0]))
    rows = derive.joined([_signed(gate) for gate in gates])
    matrix = Tensor.constant(rows.reshape(len(scales), *gates[0].shape[1:]))
    return replace(matrix, quantization=Quantization(scales, (0,) * len(scales)))


def value_of(tensor: Tensor, known: Known) -> Array:
    return known[tensor] if tensor.data is None else tensor.data


def product(
    source: Tensor, stored: Array, gates: Sequence[Tensor], biases: Sequence[Tensor], known: Known
) -> Array:
    """The reference's counterpart of `lower_product`, along the last axis."""
    bias = np.concatenate([value_of(each, known) for each in biases]) if biases else 0
    if source.dtype == "float32":
        return stored @ np.concatenate([value_of(dequantized(x), known) for x in gates]).T + bias
    centred = stored.astype(np.float64) - numerics.zero_of(source)  # which holds the sums exactly
    sums = centred @ np.concatenate([_signed(gate) for gate in gates]).T + bias
    return sums.astype(np.int64).astype(np.int32)


def check_activation(activation: Activation) -> None:
    require(activation is not Activation.SIGN_BIT, "its activation is SIGN_BIT")


def activate(activation: Activation, x: Number) -> Number:
    if activation is Activation.TANH:
        return maths.tanh(x)
    low, high = numerics.ACTIVATION_RANGES[activation]
    x = x if low is None else maths.maximum(x, low)
    return x if high is None else maths.minimum(x, high)


def check_shape(tensor: Tensor, *shape: int) -> None:
    fits = same_shape(tensor.shape, shape)
    require(fits, f"tensor {tensor.index} must have shape {list(shape)}")


def check_states(states: list[Tensor]) -> None:
    require(all(state.is_variable for state in states), "its state is not a variable")
    require(len(set(states)) == len(states), "two of its states are one tensor")


class RecurrentCell(ABC):
    """One direction's tensors, and what it does at each step."""

    input_weights: list[tuple[Tensor, list[Tensor]]]  # each source, with a matrix for each gate
    recurrent_weights: list[Tensor]
    biases: list[Tensor]  # those that the input's product starts from
    states: tuple[Tensor, ...]  # the hidden one first

    @property
    def width(self) -> int:
        """How many outputs the cell gives for each member of the batch."""
        return self.recurrent_weights[0].shape[-1]

    @property
    @abstractmethod
    def launches(self) -> int:
        """How many launches a step takes after the product of its state."""

    @abstractmethod
    def check(self) -> None: ...

    def check_shapes(self, batch: int) -> None:
        units, _ = fixed(self.recurrent_weights[0].shape)
        for source, gates in self.input_weights:
            require(source.shape[-1] and units and self.width, "its weights are empty")
            for weights in gates:
                check_shape(weights, units, source.shape[-1])
        for weights in self.recurrent_weights:
            check_shape(weights, units, self.width)
        for bias in self.biases:
            check_shape(bias, units)
        sizes = zip(self.states, (self.width, units), strict=False)
        fits = all(same(state.size, batch * size) for state, size in sizes)
        require(fits, "its state does not fit its batch and weights")

    @abstractmethod
    def advance(
        self, input_sums: Array, state_sums: Array, states: list[Array], known: Known
    ) -> list[Array]:
        """Computes the reference's next states."""

    @abstractmethod
    def prepare(self, lowering: Lowering) -> Callable[[TimeStep], None]:
        """Adds the launches that come ahead of the loop. Returns what adds those of a step."""


class Recurrent(Op):
    reads = Reads.STORED
    fusion = Fusion.NONE
    unrolls = True
    rank = 3  # of its input, which is a single step if that is 2

    @abstractmethod
    def cells(self, node: Node) -> list[RecurrentCell]:
        """Gives the forward cell, and perhaps a backward one."""

    def check(self, node: Node) -> None:
        cells, params = self.cells(node), node.params_as(RecurrentParams)
        count = 1 if params.merge_outputs else len(cells)
        require(len(node.outputs) == count, f"it cannot have {len(node.outputs)} outputs")
        sources = [source for cell in cells for source, _ in cell.input_weights]
        self.check_types([node.input(0), *sources, *node.outputs, *(x.states[0] for x in cells)])
        check_states([state for cell in cells for state in cell.states])
        for cell in cells:
            cell.check()
        types = {cell.recurrent_weights[0].dtype for cell in cells}
        require(len(types) == 1, "its two cells' weights differ in type")

    def timeline(self, node: Node) -> Timeline:
        shape = node.input(0).shape
        require(len(shape) == self.rank, f"its input must have rank {self.rank}")
        if self.rank == 2 or node.params_as(RecurrentParams).time_major:
            steps, batch = (1, *shape)[-3:-1]
            return Timeline(steps, batch, time_major=True)
        return Timeline(shape[1], shape[0], time_major=False)

    def work(self, node: Node) -> int:
        rows = node.output.size // max(node.output.shape[-1], 1)
        return rows * sum(tensor.size for tensor in node.present_inputs[1:])

    def unrolled_launches(self, node: Node) -> int:
        if node.input(0).rank != self.rank:  # a stored shape may be wrong
            return 0
        return self.timeline(node).steps * sum(1 + cell.launches for cell in self.cells(node))

    def shapes(self, node: Node) -> list[Shape]:
        cells, batch, leading = (
            self.cells(node),
            self.timeline(node).batch,
            node.input(0).shape[:-1],
        )
        for cell in cells:
            alike = all(same_shape(source.shape[:-1], leading) for source, _ in cell.input_weights)
            require(alike, "its two inputs differ in batch or length")
            cell.check_shapes(batch)
        widths = [cell.width for cell in cells]
        widths = [sum(widths)] if node.params_as(RecurrentParams).merge_outputs else widths
        states = [node.input(position).shape for position in self.signature.state]
        return [*((*leading, width) for width in widths), *states]

    def reference(self, node: Node, *values: Any) -> list[Array]:
        known = {tensor: value for tensor, value in zip(node.inputs, values, strict=True) if tensor}
        timeline, sequences, finals = self.timeline(node), [], []
        for backwards, cell in enumerate(self.cells(node)):
            sums = sum(
                product(source, known[source], gates, [] if number else cell.biases, known)
                for number, (source, gates) in enumerate(cell.input_weights)
            )
            sums = np.reshape(sums, (-1, np.shape(sums)[-1]))
            states = [known[state].reshape(timeline.batch, -1) for state in cell.states]
            sequence = np.empty((len(sums), cell.width), node.output.dtype)
            for turn in range(timeline.steps):
                order = replace(timeline, backwards=bool(backwards))
                rows = order.row(turn, np.arange(timeline.batch))
                fed_back = product(cell.states[0], states[0], cell.recurrent_weights, [], known)
                states = cell.advance(sums[rows], fed_back, states, known)
                sequence[rows] = states[0]
            sequences.append(sequence)
            finals += states
        merged = node.params_as(RecurrentParams).merge_outputs
        return [*([np.hstack(sequences)] if merged else sequences), *finals]

    def lower(self, node: Node, lowering: Lowering) -> None:
        cells, merged = self.cells(node), node.params_as(RecurrentParams).merge_outputs
        finals = iter(node.outputs[-len(self.signature.state) :])
        for number, cell in enumerate(cells):
            timeline = replace(self.timeline(node), backwards=bool(number))
            states = tuple(next(finals) for _ in cell.states)
            for initial, state in zip(cell.states, states, strict=True):
                copy(lowering, initial, state)
            if not timeline.steps:
                continue
            output = (node.output, number * cells[0].width) if merged else (node.outputs[number], 0)
            input_sums, lower_step = _input_sums(lowering, cell), cell.prepare(lowering)
            matrix = matrix_of(lowering, cell.recurrent_weights)
            with lowering.repeat(timeline.steps) as timed:
                state_sums = lower_product(lowering, states[0], matrix)
                lower_step(
                    TimeStep(lowering, timeline, timed, input_sums, state_sums, states, *output)
                )


def _input_sums(lowering: Lowering, cell: RecurrentCell) -> Tensor:
    biases = joined(lowering, cell.biases), None
    first, *others = (
        lower_product(lowering, source, matrix_of(lowering, gates), bias)
        for (source, gates), bias in zip(cell.input_weights, biases, strict=False)
    )
    if not others:
        return first
    both = lowering.scratch(first.shape)
    with lowering.kernel() as k:
        for (at,), lanes in k.sweep((both.size,)):
            k.write(both, at, k.load(first, at, lanes) + k.load(others[0], at, lanes))
    return both
