"""Ops that find the largest or smallest elements. Ties go to the lowest index."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.maths import where
from delegate.codegen.scalars import INT32
from delegate.codegen.values import Value, lane_numbers, literal
from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.graph.interval import EXTENT, Interval
from delegate.kernels import sort
from delegate.kernels.reduce import rows
from delegate.kernels.reduce.axis import (
    MAXIMUM,
    MINIMUM,
    SHORT_ROW,
    read_stored,
    reduce_axis,
    write_to,
)
from delegate.lowering.context import Lowering
from delegate.lowering.storage import STORAGE
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import (
    INDICES,
    REAL,
    Op,
    Reads,
    Signature,
    check_type,
    normalise_axis,
    register,
    split_at,
)

REDUCERS = {"ARG_MAX": MAXIMUM, "ARG_MIN": MINIMUM}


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
        is_short = inner == 1 and rows.are_short(lowering.target, outer, count, SHORT_ROW)
        if is_short or (inner > 1 and count <= lowering.schedule.reduction_chunk):
            with lowering.kernel() as k:
                _lane_by_lane(k, node, shape)
            return
        best = lowering.scratch((outer, inner), type_.dtype)
        reducer, stored = REDUCERS[node.op], read_stored(source)

        def index_if_best(k: TensorKernel, at: Index, lanes: int) -> Value:
            row, column = divmod(at, inner)
            row, index = divmod(row, count)
            wanted = k.load(best, row * inner + column, 1 if inner == 1 else lanes)
            indices = index.value + lane_numbers(lanes) if inner == 1 else index.value
            return where(maths.equal(k.load(source, at, lanes), wanted), indices, count)

        def write(k: TensorKernel, at: Index, index: Value) -> None:
            k.write(node.output, at, where(index < count, index, 0))  # all NaN matches nothing

        reduce_axis(lowering, reducer, type_, shape, stored, write_to(best))
        reduce_axis(lowering, MINIMUM, INT32, shape, index_if_best, write)


def _lane_by_lane(k: TensorKernel, node: Node, shape: tuple[int, int, int]) -> None:
    """One pass, in which each lane finds a result of its own."""
    (outer, count, inner), source, reducer = shape, node.input(0), REDUCERS[node.op]

    def search(lanes: int, candidates: Iterable[tuple[Index, Value]]) -> Value:
        best = k.variable(reducer.identity(STORAGE[source.dtype].arithmetic, lanes))
        found = k.variable(literal(0, INT32, lanes))
        for index, x in candidates:
            k.assign(
                found, where(x > best if node.op == "ARG_MAX" else x < best, index.value, found)
            )
            k.assign(best, reducer.combine(best, x))
        return found

    def down(first: Index, lanes: int) -> Iterator[tuple[Index, Value]]:
        with k.loop(count) as index:
            yield index, k.load(source, first + index * inner, lanes)

    if inner == 1:
        for row, columns in rows.across_rows(k, outer, count, partial(k.load, source)):
            candidates = ((Index(index), x) for index, x in enumerate(columns))
            k.write(node.output, row, search(k.schedule.lanes, candidates))
        return
    for (row, column), lanes in k.sweep((outer, inner)):
        found = search(lanes, down(row * (count * inner) + column, lanes))
        k.write(node.output, row * inner + column, found)


@register("TOPK_V2")
class TopK(Op):
    signature = Signature((*REAL, "int32", "int16"), (2, 2), outputs=2, static=(1,))
    reads = Reads.STORED
    scratch_bindings = 2

    def check(self, node: Node) -> None:
        self.check_types([node.input(0), node.output])
        check_type(node.outputs[1], ("int32",))

    def bounds(self, node: Node, of: Callable[[Tensor], Interval]) -> Interval | None:
        """Of its indices, unless its values are as wide, and would get the same bounds."""
        return None if node.output.dtype in INDICES else Interval(0, EXTENT.high - 1)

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
        best = sort.largest(lowering, source, count)
        with lowering.kernel() as k, k.grid(best.rows, count) as (row, column):
            index = Index.from_data(best.load(k, row, column).place, length)
            k.write(node.output, row * count + column, k.load(source, row * length + index))
            k.write(node.outputs[1], row * count + column, index.value)
