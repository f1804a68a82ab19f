"""SVDF: filters over the input's features, and then over each one's recent results."""

import math
from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index, block_start
from delegate.codegen.maths import Number
from delegate.codegen.permutations import across_lanes
from delegate.codegen.values import Value, lane_numbers, literal, stack
from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.graph.params import Activation, SvdfParams
from delegate.kernels.reduce.rows import along_row
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.lowering.fixed_point import rescale, saturate, wrapping_multiply_add
from delegate.lowering.storage import STORAGE
from delegate.ops.base import (
    FLOAT,
    Fusion,
    Op,
    Reads,
    Signature,
    check_positive,
    check_quantization,
    check_type,
    register,
)
from delegate.ops.recurrent import products
from delegate.ops.recurrent.base import activate, check_activation, check_shape, check_states
from delegate.ops.recurrent.products import check_weights, scale_of
from delegate.sizes import ceil_div, power_of_two_within

FEATURE_WEIGHTS, TIME_WEIGHTS, BIAS, STATE = range(1, 5)


@register("SVDF")
class Svdf(Op):
    """The state is [batch, filter, memory], with the oldest result first."""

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
            check_weights([features, times], products.HYBRID)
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
        (batch, depth), (filters, memory) = node.input(0).shape, node.input(TIME_WEIGHTS).shape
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
        times = products.value_of(_time_weights(node), known)
        sums = products.product(node.input(0), values[0], [node.input(FEATURE_WEIGHTS)], [], known)
        older = values[STATE].reshape(len(sums), *times.shape)[..., 1:]
        state = np.concatenate([older, _latest(node, sums)[..., None]], axis=2)
        total = (state * times).reshape(*node.output.shape, -1).sum(axis=2, dtype=times.dtype)
        return [_result(node, total + (values[BIAS] if node.optional(BIAS) else 0)), state]

    def lower(self, node: Node, lowering: Lowering) -> None:
        matrix = products.matrix_of(lowering, [node.input(FEATURE_WEIGHTS)])
        sums = products.lower_product(lowering, node.input(0), matrix)
        # The old state and the new one may be the same memory, so the shift goes by way of a copy.
        _filter_over_time(lowering, node, _shifted(lowering, node, sums))


def _time_weights(node: Node) -> Tensor:
    """In the type that is summed."""
    weights = node.input(TIME_WEIGHTS)
    if weights.dtype == "int16":
        return Tensor.constant(np.asarray(weights.data, np.int32))
    return products.dequantized(weights)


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


def _shifted(lowering: Lowering, node: Node, sums: Tensor) -> Tensor:
    """The state less its oldest results, and with the latest. A thread has whole filters."""
    old, memory = node.input(STATE), node.input(TIME_WEIGHTS).shape[1]
    shifted, count = (
        lowering.scratch(old.shape, sums.dtype),
        math.gcd(lowering.schedule.lanes, sums.size),
    )
    with lowering.kernel() as k, k.grid(sums.size // count) as (block,):
        first = block * (count * memory)
        if memory > 1:
            for at, lanes, _, _ in along_row(k, count * memory - 1):
                k.write(shifted, first + at, k.load(old, first + at + 1, lanes))
        latest = _latest(node, k.load(sums, block * count, count))
        for lane in range(count):
            k.write(shifted, first + (lane + 1) * memory - 1, latest.part(lane))
    return shifted


def _filter_over_time(lowering: Lowering, node: Node, state: Tensor) -> None:
    """A unit's filters lie together, so its result is one dot product. It also stores the state."""
    (batch, units), bias, times = node.output.shape, node.optional(BIAS), _time_weights(node)
    length, most = times.size // units, lowering.schedule.lanes
    count, lanes = (min(most, power_of_two_within(each)) for each in (units, length))
    whole, rest = divmod(length, lanes)
    add = maths.multiply_add if times.dtype == "float32" else wrapping_multiply_add
    # As one tensor they need one buffer, even if they arrive at run time.
    weights = products.joined(lowering, [times, bias] if bias else [times])
    assert weights
    with lowering.kernel() as k, k.grid(batch, ceil_div(units, count)) as (member, block):
        first, zero = block_start(block, count, units), literal(0, STORAGE[times.dtype].arithmetic)

        def added(unit: int, at: Index, total: Value) -> Value:
            at += (first + unit) * length
            values = k.load(state, member * times.size + at, lanes)
            k.write(node.outputs[1], member * times.size + at, values)
            return add(values, k.load(weights, at, lanes), total)

        sums = [k.variable(zero.splat(lanes)) for _ in range(count)]
        with k.loop(whole) as turn:
            for unit, total in enumerate(sums):
                k.assign(total, added(unit, turn * lanes, total))
        if rest:  # a last vector ends with the filters, and counts only the lanes that are new
            new = lane_numbers(lanes) >= lanes - rest
            for unit, total in enumerate(sums):
                k.assign(total, maths.where(new, added(unit, Index(length - lanes), total), total))
        result = stack([across_lanes(lambda a, b: add(a, 1, b), total) for total in sums])
        result = add(k.load(weights, first + times.size, count), 1, result) if bias else result
        k.write(node.output, member * units + first, _result(node, result))
