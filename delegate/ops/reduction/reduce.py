"""Sums, means and extremes over any set of axes, and running sums along one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.values import Value
from delegate.graph import Array, Node, Shape
from delegate.graph.params import CumsumParams, ReduceParams
from delegate.kernels.reduce.axis import (
    MAXIMUM,
    MINIMUM,
    PRODUCT,
    SUM,
    Reducer,
    read_from,
    read_stored,
    real_sum,
    reduce_axes,
    split_at,
    stored_sum,
    sums_exactly,
)
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.lowering.storage import STORAGE
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import (
    FLOAT,
    NUMERIC,
    REAL,
    SIXTEEN_BIT,
    Op,
    Signature,
    add_op,
    normalise_axis,
    register,
)


def reduced_axes(node: Node) -> set[int]:
    rank = node.input(0).rank
    return {normalise_axis(axis, rank) for axis in node.integers(1)} if rank else set()


def _count(node: Node) -> int:
    """How many elements each result combines."""
    return math.prod(node.input(0).shape[axis] for axis in reduced_axes(node))


class Reduce(Op):
    signature = Signature(FLOAT, (2, 2), static=(1,))

    def __init__(
        self, reducer: Reducer, on_arrays: Callable[..., Any], types: Sequence[str]
    ) -> None:
        self.reducer, self.on_arrays = reducer, on_arrays
        self.signature = replace(self.signature, types=types)

    def shapes(self, node: Node) -> list[Shape]:
        axes, extents = reduced_axes(node), enumerate(node.input(0).shape)
        if node.params_as(ReduceParams).keep_dims:
            return [tuple(1 if axis in axes else extent for axis, extent in extents)]
        return [tuple(extent for axis, extent in extents if axis not in axes)]

    def reference(self, node: Node, *values: Any) -> Array:
        x, axes = values[0], tuple(reduced_axes(node))
        if x.dtype == bool:
            return np.asarray(self.on_arrays(x, axes))
        floats = x.dtype.kind == "f"
        initial = self.reducer.float_identity if floats else self.reducer.in_bits(8 * x.itemsize)
        # NumPy adds one element at a time over outer axes, which loses digits in float32.
        total = self.on_arrays(x.astype(np.float64) if floats else x, axes, initial=initial)
        return np.asarray(self.conclude(node, total)).astype(x.dtype)

    def conclude(self, node: Node, total: Any) -> Any:
        return total

    def lower(self, node: Node, lowering: Lowering) -> None:
        source, axes = node.input(0), reduced_axes(node)
        count = _count(node)
        sums_stored = self.reducer is SUM and sums_exactly(source, count)
        picks_stored = isinstance(self, ReduceExtreme) and count != 0
        decodes = numerics.quantization_of(source) and not (sums_stored or picks_stored)
        type_ = FLOAT32 if decodes else STORAGE[source.dtype].arithmetic

        def write_result(k: TensorKernel, position: Index, total: Value) -> None:
            total = real_sum(source, total, count) if sums_stored else total
            k.write(node.output, position, self.conclude(node, total))

        read = read_from(source) if decodes else read_stored(source)
        reducer = stored_sum(source) if sums_stored else self.reducer
        reduce_axes(lowering, reducer, type_, source.shape, axes, read, write_result)


class Mean(Reduce):
    def conclude(self, node: Node, total: Any) -> Any:
        return total * maths.reciprocal(_count(node) or 1)


class ReduceExtreme(Reduce):
    signature = Signature(FLOAT, (2, 2), static=(1,), same_quantization=True)


class Logical(Reduce):
    """Reduces booleans as their stored zeros and ones."""

    def conclude(self, node: Node, total: Any) -> Any:
        return total > 0


add_op("MEAN", Mean(SUM, np.sum, (*REAL, *SIXTEEN_BIT)))
add_op("SUM", Reduce(SUM, np.sum, (*NUMERIC, *SIXTEEN_BIT)))
add_op("REDUCE_PROD", Reduce(PRODUCT, np.prod, (*FLOAT, "int32", "int64")))
add_op("REDUCE_MAX", ReduceExtreme(MAXIMUM, np.max, (*NUMERIC, *SIXTEEN_BIT)))
add_op("REDUCE_MIN", ReduceExtreme(MINIMUM, np.min, (*NUMERIC, *SIXTEEN_BIT)))
add_op("REDUCE_ANY", Logical(MAXIMUM, np.any, ("bool",)))
add_op("REDUCE_ALL", Logical(MINIMUM, np.all, ("bool",)))


@register("CUMSUM")
class CumulativeSum(Op):
    signature = Signature(("float32", "int32", "int64"), (2, 2), static=(1,))

    def axis(self, node: Node) -> int:
        (axis,) = node.integers(1)
        return normalise_axis(axis, node.input(0).rank)

    def shapes(self, node: Node) -> list[Shape]:
        self.axis(node)
        return [node.input(0).shape]

    def reference(self, node: Node, *values: Any) -> Array:
        direction = -1 if node.params_as(CumsumParams).reverse else 1
        x = np.moveaxis(values[0], self.axis(node), 0)[::direction]
        sums = np.cumsum(x, axis=0, dtype=x.dtype)
        if node.params_as(CumsumParams).exclusive:
            sums = np.concatenate([np.zeros_like(x[:1]), sums[:-1]])
        return np.moveaxis(sums[::direction], 0, self.axis(node))

    def lower(self, node: Node, lowering: Lowering) -> None:
        source = node.input(0)
        outer, count, inner = split_at(source.shape, self.axis(node))
        type_ = STORAGE[source.dtype].arithmetic
        params = node.params_as(CumsumParams)
        with lowering.kernel() as k:
            for (row, column), lanes in k.sweep((outer, inner)):
                total = k.variable(SUM.identity(type_, lanes))
                with k.loop(count) as turn:
                    step = count - 1 - turn if params.reverse else turn
                    at = (row * count + step) * inner + column
                    following = total + k.load(source, at, lanes)
                    k.write(node.output, at, total if params.exclusive else following)
                    k.assign(total, following)
