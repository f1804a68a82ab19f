"""Ops that find the largest or smallest elements. Ties go to the lowest index."""

from collections.abc import Callable
from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.maths import where
from delegate.codegen.scalars import INT32, Kind
from delegate.codegen.values import Value, stack
from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.graph.interval import EXTENT, Interval
from delegate.lowering.context import Lowering
from delegate.lowering.storage import STORAGE
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops import reduce_kernels
from delegate.ops.base import Op, check_type, normalise_axis, register, split_at
from delegate.ops.traits import INDICES, REAL, Reads, Signature

LOWEST = -(2**31)
INFINITY_BITS = 0x7F800000


@register("ARG_MAX", "ARG_MIN")
class ArgExtreme(Op):
    signature = Signature((*REAL, "int32", "bool"), (2, 2), static=(1,))
    reads = Reads.STORED
    scratch_bindings = 1

    def check(self, node: Node) -> None:
        check_type(node.input(0), self.signature.types)
        check_type(node.output, INDICES)

    def bounds(self, node: Node, of: Callable[[Tensor], Interval]) -> Interval | None:
        return Interval(0, EXTENT.high - 1)

    def axis(self, node: Node) -> int:
        (axis,) = node.integers(1)
        return normalise_axis(axis, node.input(0).rank)

    def shapes(self, node: Node) -> list[Shape]:
        shape, axis = node.input(0).shape, self.axis(node)
        require(shape[axis], "its axis is empty")
        return [shape[:axis] + shape[axis + 1 :]]

    def reference(self, node: Node, *values: Any) -> Array:
        (x, _), largest = values, node.op == "ARG_MAX"
        if x.dtype.kind == "f":  # NumPy would pick a NaN
            x = np.where(np.isnan(x), -np.inf if largest else np.inf, x)
        return np.asarray((np.argmax if largest else np.argmin)(x, self.axis(node)))

    def lower(self, node: Node, lowering: Lowering) -> None:
        source = node.input(0)
        outer, count, inner = shape = split_at(source.shape, self.axis(node))
        type_ = STORAGE[source.dtype].arithmetic
        best = lowering.scratch((outer, inner), type_.dtype)
        reducer = reduce_kernels.MAXIMUM if node.op == "ARG_MAX" else reduce_kernels.MINIMUM

        def stored(k: TensorKernel, at: Index, lanes: int) -> Value:
            return k.load(source, at, lanes)

        def index_if_best(k: TensorKernel, at: Index, lanes: int) -> Value:
            row, column = divmod(at, inner)
            row, index = divmod(row, count)
            wanted = k.load(best, row * inner + column, 1 if inner == 1 else lanes)
            indices = stack([(index + (lane if inner == 1 else 0)).value for lane in range(lanes)])
            return where(maths.equal(k.load(source, at, lanes), wanted), indices, count)

        def write(k: TensorKernel, at: Index, index: Value) -> None:
            k.write(node.output, at, where(index < count, index, 0))  # all NaN matches nothing

        reduce_kernels.reduce_axis(
            lowering, reducer, type_, shape, stored, reduce_kernels.write_to(best)
        )
        reduce_kernels.reduce_axis(
            lowering, reduce_kernels.MINIMUM, INT32, shape, index_if_best, write
        )


@register("TOPK_V2")
class TopK(Op):
    """A merge sort of each row's indices, in which every element finds its own place."""

    signature = Signature((*REAL, "int32"), (2, 2), outputs=2, static=(1,))
    reads = Reads.STORED
    scratch_bindings = 2

    def check(self, node: Node) -> None:
        self.check_types([node.input(0), node.output])
        check_type(node.outputs[1], ("int32",))

    def shapes(self, node: Node) -> list[Shape]:
        (*outer, length), (count,) = node.input(0).shape, node.integers(1)
        require(0 <= count <= length, f"it cannot take {count} of {length} elements")
        return [(*outer, count)] * 2

    def reference(self, node: Node, *values: Any) -> list[Array]:
        x, count = values
        order = np.argsort(-x.astype(np.float64), kind="stable")[..., : count.item()]
        return [np.take_along_axis(x, order, -1), order]

    def lower(self, node: Node, lowering: Lowering) -> None:
        source, length, count = node.input(0), node.input(0).shape[-1], node.output.shape[-1]
        rows, levels = source.size // length, (length - 1).bit_length()
        order = lowering.scratch((rows, length), "int32")
        with lowering.kernel() as k, k.grid(rows, length) as (row, column):
            k.write(order, row * length + column, column.value)
        for level in range(levels):
            merged = lowering.scratch((rows, length), "int32")
            with lowering.kernel(1 << level) as k:
                _merge_runs(k, source, order, merged, levels)
            order = merged
        with lowering.kernel() as k, k.grid(rows, count) as (row, column):
            index = Index.from_data(k.load(order, row * length + column), length)
            k.write(node.output, row * count + column, k.load(source, row * length + index))
            k.write(node.outputs[1], row * count + column, index.value)


def _merge_runs(
    k: TensorKernel, source: Tensor, order: Tensor, merged: Tensor, levels: int
) -> None:
    rows, length = order.shape
    width = k.argument(1 << levels).value
    with k.grid(rows, length) as (row, column):

        def at(position: Value) -> Index:
            return row * length + Index.from_data(position, length)

        own = k.load(order, row * length + column)
        # The width is a power of two: clearing the bits below it gives a run's start, and flipping
        # its own bit gives the start of the run to merge with.
        own_key, run = _sort_key(k.load(source, at(own))), column.value & -width
        first = maths.minimum(run ^ width, length)
        low, high = k.variable(first), k.variable(maths.minimum(first + width, length))
        k.hoist(own_key)
        with k.loop(levels), k.when(low < high):
            middle = k.variable((low + high) >> 1)
            other = k.load(order, at(middle))
            key = _sort_key(k.load(source, at(other)))
            ahead = k.variable((key > own_key) | (maths.equal(key, own_key) & (other < own)))
            k.assign(low, where(ahead, middle + 1, low))
            k.assign(high, where(ahead, high, middle))
        # The pair's start, plus how many of each run come ahead of this element.
        place = (column.value & (width * -2)) + (column.value - run) + (low - first)
        k.write(merged, at(place), own)


def _sort_key(x: Value) -> Value:
    """An integer that orders as the element does. NaN comes last, so the order is total."""
    if x.kind is Kind.INT:
        return x
    bits = maths.float_bits(x)
    magnitude = bits & 0x7FFFFFFF  # without the sign, a larger float has larger bits
    return where(magnitude > INFINITY_BITS, LOWEST, where(bits < 0, -magnitude, magnitude))
