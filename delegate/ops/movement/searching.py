"""Ops that look for each of their inputs in a sorted list."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.scalars import INT32
from delegate.codegen.values import Value, literal
from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.graph.params import BucketizeParams
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import MOVED, Fusion, Op, Reads, Signature, check_type, register
from delegate.symbolic import is_fixed, same


def _count_not_above(k: TensorKernel, ascending: Tensor, value: Value) -> Value:
    """Finds by bisection how many of a list's elements are not above a value."""
    size = ascending.size
    steps = size.bit_length() if is_fixed(size) else 30
    count = k.variable(literal(0, INT32))
    step = k.variable(literal(1 << steps >> 1, INT32))
    with k.loop(steps):
        last = count + step - 1
        stays = (last >= size) | (value < k.load(ascending, Index.from_data(last, size)))
        k.assign(count, maths.where(stays, count, last + 1))
        k.assign(step, step >> 1)
    return count


@register("BUCKETIZE")
class Bucketize(Op):
    signature = Signature(("float32", "int32", "int64"))

    def boundaries(self, node: Node) -> Array:
        return np.array(node.params_as(BucketizeParams).boundaries, np.float32)

    def check(self, node: Node) -> None:
        check_type(node.input(0), self.signature.types)
        check_type(node.output, ("int32",))
        is_sorted = all(a <= b for a, b in pairwise(self.boundaries(node)))
        require(is_sorted, "its boundaries must be in order")

    def shapes(self, node: Node) -> list[Shape]:
        return [node.input(0).shape]

    def reference(self, node: Node, *values: Any) -> Array:
        return np.asarray(self.boundaries(node).searchsorted(maths.to_float(values[0]), "right"))

    def lower(self, node: Node, lowering: Lowering) -> None:
        boundaries = Tensor.constant(self.boundaries(node))
        with lowering.kernel() as k, k.grid(node.output.size) as (at,):
            value = maths.to_float(k.load(node.input(0), at))
            k.write(node.output, at, _count_not_above(k, boundaries, value))


@register("HASHTABLE_LOOKUP")
class HashtableLookup(Op):
    """An op that finds rows by their ascending keys, and says which it found. The rest are zero."""

    signature = Signature(
        MOVED, (3, 3), outputs=2, indices=(0, 1), static_types=("int32",), asymmetric_int16=True
    )
    reads = Reads.STORED
    fusion = Fusion.NONE

    def check(self, node: Node) -> None:
        self.check_types([node.input(2), node.output])
        check_type(node.outputs[1], ("uint8",))

    def shapes(self, node: Node) -> list[Shape]:
        wanted, keys, rows = node.present_inputs
        require(wanted.rank == keys.rank == 1 <= rows.rank, "it needs two lists of keys, and rows")
        require(same(keys.size, rows.shape[0]) and keys.size, "it needs a key for each row")
        return [(wanted.size, *rows.shape[1:]), wanted.shape]

    def reference(self, node: Node, *values: Any) -> list[Array]:
        wanted, keys, rows = values
        places = np.maximum(np.searchsorted(keys, wanted, side="right") - 1, 0)
        result, hits = rows[places], keys[places] == wanted
        result[~hits] = 0
        return [result, hits.astype(np.uint8)]

    def lower(self, node: Node, lowering: Lowering) -> None:
        (wanted, keys, rows), width = node.present_inputs, math.prod(node.output.shape[1:])
        places = lowering.scratch(wanted.shape, "int32")
        with lowering.kernel() as k, k.grid(wanted.size) as (at,):
            key = k.load(wanted, at)
            place = Index.from_data(_count_not_above(k, keys, key) - 1, keys.size)
            is_hit = maths.equal(k.load(keys, place), key)
            k.write(places, at, maths.where(is_hit, place.value, -1))
            k.write(node.outputs[1], at, maths.to_int(is_hit))

        def copy_rows() -> None:
            with lowering.kernel() as k:
                for (at, column), lanes in k.sweep((wanted.size, width)):
                    place = k.load(places, at)
                    first = Index.from_data(place, keys.size) * width + column
                    value = maths.where(place < 0, 0, k.load(rows, first, lanes))
                    k.write(node.output, at * width + column, value)

        lowering.by_cases(copy_rows, [node.output])
