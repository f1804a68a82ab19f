"""SVDF: filters over the input's features, and then over each one's recent results."""

from functools import partial
from typing import Any

import numpy as np

from delegate.codegen.maths import Number
from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor, derive
from delegate.graph.params import Activation, SvdfParams
from delegate.kernels.recurrent.step import lower_product
from delegate.kernels.recurrent.svdf import filter_over_time, shift_state
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.lowering.fixed_point import rescale, saturate, wrapping_multiply_add
from delegate.ops.base import (
    FLOAT,
    Fusion,
    Op,
    Reads,
    Signature,
    check_positive,
    check_quantization,
    check_type,
    fixed,
    register,
)
from delegate.ops.recurrent.base import (
    HYBRID,
    activate,
    check_activation,
    check_shape,
    check_states,
    check_weights,
    dequantized,
    matrix_of,
    product,
    scale_of,
    value_of,
)

FEATURE_WEIGHTS, TIME_WEIGHTS, BIAS, STATE = range(1, 5)


@register("SVDF")
class Svdf(Op):
    """A layer of rank-limited filters over features and time.

    Its state is [batch, filter, memory], with the oldest result first.
    """

    signature = Signature(("float32", "int8"), (3, 5), state=(STATE,))
    reads = Reads.STORED
    fusion = Fusion.NONE

    def check(self, node: Node) -> None:
        source, features, times, state = map(node.input, (0, FEATURE_WEIGHTS, TIME_WEIGHTS, STATE))
        params, bias = node.params_as(SvdfParams), node.optional(BIAS)
        self.check_types([source, node.output])
        check_positive("rank", params.rank)
        check_states([state])
        if source.dtype == "float32":
            check_activation(params.cell_activation)
            check_weights([features, times], HYBRID)
            for tensor in filter(None, (bias, state)):
                check_type(tensor, FLOAT)
            return
        require(params.cell_activation is Activation.RELU, "in integers, it must have a RELU")
        check_weights([features], ("int8",))
        check_weights([times], ("int16",))
        check_type(state, ("int16",))
        if bias:
            check_type(bias, ("int32",))
            require(bias.data is not None, "its bias must be a constant")
        for tensor in (source, node.output):
            check_quantization(tensor)
        for tensor in (source, state, node.output):
            scale_of(tensor)

    def work(self, node: Node) -> int:
        weights = node.input(FEATURE_WEIGHTS).size + node.input(TIME_WEIGHTS).size
        return node.output.shape[0] * weights

    def shapes(self, node: Node) -> list[Shape]:
        (batch, depth), (filters, memory) = (
            node.input(0).shape,
            fixed(node.input(TIME_WEIGHTS).shape),
        )
        units, rest = divmod(filters, node.params_as(SvdfParams).rank)
        require(depth and filters and memory, "its weights are empty")
        require(not rest, "its filters do not divide by its rank")
        check_shape(node.input(FEATURE_WEIGHTS), filters, depth)
        check_shape(node.input(STATE), batch, filters * memory)
        if bias := node.optional(BIAS):
            check_shape(bias, units)
        return [(batch, units), node.input(STATE).shape]

    def reference(self, node: Node, *values: Any) -> list[Array]:
        known = {tensor: value for tensor, value in zip(node.inputs, values, strict=True) if tensor}
        times = value_of(_time_weights(node), known)
        sums = product(node.input(0), values[0], [node.input(FEATURE_WEIGHTS)], [], known)
        older = values[STATE].reshape(len(sums), *times.shape)[..., 1:]
        state = np.concatenate([older, _latest(node, sums)[..., None]], axis=2)
        total = (state * times).reshape(*node.output.shape, -1).sum(axis=2, dtype=times.dtype)
        return [_result(node, total + (values[BIAS] if node.optional(BIAS) else 0)), state]

    def lower(self, node: Node, lowering: Lowering) -> None:
        matrix = matrix_of(lowering, [node.input(FEATURE_WEIGHTS)])
        sums = lower_product(lowering, node.input(0), matrix)
        # The old state and the new one may be the same memory, so the shift goes by way of a copy.
        memory = node.input(TIME_WEIGHTS).shape[1]
        shifted = shift_state(lowering, node.input(STATE), memory, sums, partial(_latest, node))
        times, bias = _time_weights(node), node.optional(BIAS)
        filter_over_time(lowering, shifted, times, bias, node.outputs, partial(_result, node))


def _time_weights(node: Node) -> Tensor:
    """Gives the weights of the filters over time, in the type that is summed."""
    weights = node.input(TIME_WEIGHTS)
    if weights.dtype == "int16":
        return Tensor.constant(derive.converted(weights.elements, np.int32))
    return dequantized(weights)


def _latest(node: Node, total: Number) -> Number:
    if node.output.dtype == "float32":
        return total
    source, weights, state = (scale_of(node.input(at)) for at in (0, FEATURE_WEIGHTS, STATE))
    return saturate(rescale(total, source * weights / state), "int16")


def _result(node: Node, total: Number) -> Number:
    if node.output.dtype == "float32":
        return activate(node.params_as(SvdfParams).cell_activation, total)
    # The stock kernel leaves its RELU to the output's range.
    factor = (
        scale_of(node.input(STATE)) * scale_of(node.input(TIME_WEIGHTS)) / scale_of(node.output)
    )
    shifted = wrapping_multiply_add(rescale(total, factor), 1, numerics.zero_of(node.output))
    return saturate(shifted, "int8")
