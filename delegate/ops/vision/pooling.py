"""Maximum, average and L2 pooling."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index, flatten
from delegate.codegen.maths import Number
from delegate.codegen.scalars import FLOAT32, INT32
from delegate.codegen.strips import Strips
from delegate.codegen.values import Value
from delegate.errors import require
from delegate.graph import Array, Node, Shape
from delegate.graph.params import Activation, PoolParams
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
from delegate.kernels.window import WindowAxis, locate, shifted_images
from delegate.lowering.context import Lowering
from delegate.lowering.integer_results import stored_range
from delegate.lowering.narrowing import Narrowing
from delegate.lowering.storage import STORAGE
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import (
    FLOAT,
    REAL,
    SIXTEEN_BIT,
    Op,
    Signature,
    check_window,
    register,
    window_axes,
)

PASS_COST = 5  # of going through memory once more, in taps
UNROLLED_TAPS = 3


def pool_axes(node: Node, image: Shape) -> list[WindowAxis]:
    require(len(image) == 4, "its input must have rank 4")
    return window_axes(node, image[1:3], node.params_as(PoolParams).filter)


def _trimmed_axes(node: Node) -> list[WindowAxis]:
    return [axis.trimmed() for axis in pool_axes(node, node.input(0).shape)]


def _covered(axis: WindowAxis, output: Number) -> Number:
    """How many of an output's taps lie inside the image. Padding counts for nothing."""
    first = axis.source(output, 0)
    return maths.minimum(first + axis.taps, axis.size) - maths.maximum(first, 0)


class Pool(Op):
    reducer = SUM

    def term(self, x: Number) -> Number:
        return x

    def result(self, total: Number, count: Number) -> Number:
        return total

    def check(self, node: Node) -> None:
        super().check(node)
        check_window(node)

    def work(self, node: Node) -> int:
        return node.output.size * math.prod(node.params_as(PoolParams).filter)

    def shapes(self, node: Node) -> list[Shape]:
        shape = node.input(0).shape
        down, across = pool_axes(node, shape)
        return [(shape[0], down.outputs, across.outputs, shape[3])]

    def reference(self, node: Node, *values: Any) -> Array:
        x, axes = self.term(values[0]), _trimmed_axes(node)
        if self.reducer is SUM:
            x = x.astype(np.float64)  # a large window would lose digits
        seen = (image for _, image in shifted_images(x, axes, self.reducer.float_identity))
        count = np.outer(*(_covered(axis, np.arange(axis.outputs)) for axis in axes))
        total = reduce(self.reducer.combine, seen, self.reducer.float_identity)
        return np.asarray(self.result(total, count[..., None]))

    def lower(self, node: Node, lowering: Lowering) -> None:
        source, (down, across) = node.input(0), _trimmed_axes(node)
        if all(axis.outputs == 1 and _covered(axis, 0) == axis.size for axis in (down, across)):
            self._lower_whole_image(node, lowering)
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
            count = _covered(down, place[1].value) * _covered(across, place[2].value)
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

    def _lower_whole_image(self, node: Node, lowering: Lowering) -> None:
        source = node.input(0)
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


@register("MAX_POOL_2D")
class MaxPool(Pool):
    signature = Signature((*REAL, "int16"), same_quantization=True)
    reducer = MAXIMUM


@register("AVERAGE_POOL_2D")
class AveragePool(Pool):
    signature = Signature((*REAL, *SIXTEEN_BIT), same_quantization=True)

    def result(self, total: Number, count: Number) -> Number:
        return total * (1.0 / count)


@register("L2_POOL_2D")
class L2Pool(Pool):
    signature = Signature(FLOAT, same_quantization=True)

    def term(self, x: Number) -> Number:
        return x * x

    def result(self, total: Number, count: Number) -> Number:
        return maths.sqrt(total / count)
