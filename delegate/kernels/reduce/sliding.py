"""Reductions over a sliding window: of pixels for pooling, and of channels for a local norm."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from delegate.codegen import maths
from delegate.codegen.index import Index, flatten
from delegate.codegen.maths import Number
from delegate.codegen.scalars import FLOAT32, INT32
from delegate.codegen.strips import Strips
from delegate.codegen.values import Value, Variable, literal
from delegate.graph import Node, Shape, Tensor
from delegate.graph.params import Activation
from delegate.kernels.copies import lower_padding
from delegate.kernels.reduce.axis import (
    MAXIMUM,
    SUM,
    Read,
    Reducer,
    read_stored,
    real_sum,
    reduce_axis,
    stored_sum,
    sums_exactly,
)
from delegate.kernels.window import WindowAxis, locate
from delegate.lowering.context import Lowering
from delegate.lowering.integer_results import stored_range
from delegate.lowering.narrowing import Narrowing
from delegate.lowering.storage import STORAGE
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.symbolic import is_fixed

PASS_COST = 5  # of going through memory once more, in taps
UNROLLED_TAPS = 3  # along one side of a pool's window
UNROLLED_CHANNELS = 11  # the widest window of channels in common use
SUMMED_CHANNELS = 32  # a wider one is summed in runs, which neighbouring windows share


def taps_inside(axis: WindowAxis, output: Number) -> Number:
    """How many of an output's taps lie inside the image. Padding counts for nothing."""
    first = axis.source(output, 0)
    return maths.minimum(first + axis.taps, axis.size) - maths.maximum(first, 0)


@dataclass(frozen=True)
class Pooling:
    """A pool over a node's images, which reduces the term of each pixel in a window."""

    node: Node
    reducer: Reducer
    term: Callable[[Number], Number]
    result: Callable[[Number, Number], Number]  # of the total, and of how many pixels it has

    def lower(self, lowering: Lowering, axes: Sequence[WindowAxis]) -> None:
        node, source, (down, across) = self.node, self.node.input(0), axes
        is_one = all(axis.outputs == 1 and is_fixed(axis.size, axis.before) for axis in axes)
        if is_one and all(taps_inside(axis, 0) == axis.size for axis in axes):
            self._lower_whole_image(lowering)
            return
        is_maximum = self.reducer is MAXIMUM
        is_stored = is_maximum or sums_exactly(source, down.taps * across.taps)
        type_ = STORAGE[source.dtype].arithmetic if is_stored else FLOAT32
        narrowing = Narrowing(type_, lowering.schedule.lanes)
        narrowing = Narrowing.of(lowering.target, source) if is_maximum else narrowing
        slide = partial(_slide, lowering, self.reducer, narrowing, source.shape)

        def read(k: TensorKernel, at: Index, lanes: int) -> Any:
            return self.term((k.load if is_stored else k.load_real)(source, at, lanes))

        def write(k: TensorKernel, place: Sequence[Index], total: Value) -> None:
            at = flatten(place, node.output.shape)
            if is_maximum and type_ is INT32:
                k.write_finished(node.output, at, _activated(node, narrowing, total))
                return
            count = taps_inside(down, place[1].value) * taps_inside(across, place[2].value)
            total = real_sum(source, total, count) if type_ is INT32 else total
            k.write(node.output, at, self.result(total, maths.to_float(count)))

        if down.taps * across.taps <= down.taps * across.stride + across.taps + PASS_COST:
            slide((down, across), read, write)
            return
        # A large window is separable: first its columns, then their results.
        shape = source.shape[0], down.outputs, across.size, source.shape[3]
        columns = lowering.scratch(shape, source.dtype if is_maximum else type_.dtype)

        def write_column(k: TensorKernel, place: Sequence[Index], total: Value) -> None:
            k.write(columns, flatten(place, shape), narrowing.widen(total))

        slide((down, WindowAxis.identity(across.size)), read, write_column)
        slide((WindowAxis.identity(down.outputs), across), read_stored(columns), write)

    def _lower_whole_image(self, lowering: Lowering) -> None:
        node, source = self.node, self.node.input(0)
        shape = source.shape[0], math.prod(source.shape[1:3]), source.shape[3]
        is_stored = self.reducer is SUM and sums_exactly(source, shape[1])

        def read(k: TensorKernel, at: Index, lanes: int) -> Any:
            return self.term((k.load if is_stored else k.load_real)(source, at, lanes))

        def write(k: TensorKernel, at: Index, total: Value) -> None:
            total = real_sum(source, total, shape[1]) if is_stored else total
            k.write(node.output, at, self.result(total, shape[1]))

        type_ = INT32 if is_stored else FLOAT32
        reducer = stored_sum(source) if is_stored else self.reducer
        reduce_axis(lowering, reducer, type_, shape, read, write, straddles=True)


def _slide(
    lowering: Lowering,
    reducer: Reducer,
    narrowing: Narrowing,
    image_shape: Shape,
    axes: Sequence[WindowAxis],
    read: Read,
    write: Callable[[TensorKernel, Sequence[Index], Value], None],
) -> None:
    """Reduces each window. `write` takes an output's coordinates, and its narrowed total."""
    (batch, _, _, channels), (down, across) = image_shape, axes
    strips = Strips.of(lowering.schedule, channels, narrowing.lanes)
    extents = batch, down.outputs, across.outputs, strips.count
    with lowering.kernel() as k, k.grid(*extents) as (image, y, x, strip):
        vectors = strips.vectors(strip)
        totals = [k.variable(reducer.identity(narrowing.type, lanes)) for _, lanes in vectors]
        unroll = [axis.taps if axis.taps <= UNROLLED_TAPS else 1 for axis in axes]
        with k.loop(down.taps, unroll[0]) as tap_y, k.loop(across.taps, unroll[1]) as tap_x:
            pixel, inside = locate(axes, image, (y, x), (tap_y, tap_x))
            with k.when(inside):
                for (channel, lanes), total in zip(vectors, totals, strict=True):
                    value = narrowing.narrow(read(k, pixel * channels + channel, lanes))
                    k.assign(total, reducer.combine(total, value))
        for (channel, _), total in zip(vectors, totals, strict=True):
            write(k, [image, y, x, channel], total)


def _activated(node: Node, narrowing: Narrowing, largest: Value) -> Value:
    """The stored result for a quantized element, which has the output's scale."""
    if node.activation is not Activation.NONE:
        low, high = (each - narrowing.offset for each in stored_range(node))
        largest = maths.clamp(largest, low, high)
    return narrowing.widen(largest)


def sum_neighbouring_squares(
    lowering: Lowering,
    source: Tensor,
    output: Tensor,
    radius: int,
    formula: Callable[[Number, Number], Number],
) -> None:
    """Writes a formula of each element, and of the squares of the channels within the radius."""
    *pixels, channels = output.shape
    width, taps = channels + 2 * radius, 2 * radius + 1
    padded = lowering.scratch((*pixels, width))
    lower_padding(lowering, source, padded, [(0, 0)] * 3 + [(radius, radius)])
    run = math.isqrt(taps) if taps > SUMMED_CHANNELS else taps + 1
    (whole, rest), runs = divmod(taps, run), lowering.scratch(padded.shape)
    if whole:
        with lowering.kernel() as k:
            for (at,), lanes in k.sweep((padded.size - run + 1,)):
                k.write(runs, at, _sum_of_squares(k, padded, at, run, lanes))
    with lowering.kernel() as k:
        for (pixel, channel), lanes in k.sweep((output.size // channels, channels)):
            first = pixel * width + channel
            squares = _sum_of_squares(k, padded, first + whole * run, rest, lanes)
            if whole:
                with k.loop(whole) as number:
                    k.assign(squares, squares + k.load(runs, first + number * run, lanes))
            result = formula(k.load(padded, first + radius, lanes), squares)
            k.write(output, pixel * channels + channel, result)


def _sum_of_squares(k: TensorKernel, x: Tensor, first: Index, count: int, lanes: int) -> Variable:
    total = k.variable(literal(0, FLOAT32, lanes))
    with k.loop(count, unroll=max(count, 1) if count <= UNROLLED_CHANNELS else 1) as tap:
        value = k.load(x, first + tap, lanes)
        k.assign(total, maths.multiply_add(value, value, total))
    return total
