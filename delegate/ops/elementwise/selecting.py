"""Ops that choose between two tensors by a condition."""

from typing import Any

import numpy as np

from delegate.codegen.index import flatten
from delegate.codegen.maths import Number, where
from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.lowering.context import Lowering
from delegate.ops.base import (
    MOVED,
    Op,
    Reads,
    Signature,
    check_type,
    register,
)
from delegate.ops.elementwise.base import Elementwise
from delegate.symbolic import same_shape


class Choice(Op):
    signature = Signature(MOVED, (3, 3))

    def check(self, node: Node) -> None:
        check_type(node.input(0), ("bool",))
        super().check(node)

    def data_inputs(self, node: Node) -> list[Tensor]:
        return node.present_inputs[1:]


@register("SELECT_V2")
class Select(Choice, Elementwise):
    signature = Signature(MOVED, (3, 3), same_quantization=True)

    def formula(self, node: Node, *operands: Number) -> Number:
        return where(*operands)


@register("SELECT")
class SelectRows(Choice):
    """The older form of select, whose condition may pick whole rows by the first axis."""

    reads = Reads.STORED

    def shapes(self, node: Node) -> list[Shape]:
        condition, if_true, if_false = node.present_inputs
        if condition.size == if_true.size == if_false.size == 1:
            return [node.output.shape if node.output.size == 1 else if_true.shape]
        require(same_shape(if_true.shape, if_false.shape), "its two choices differ in shape")
        fits = condition.rank in (if_true.rank, 1, 0)
        fits = fits and same_shape(condition.shape, if_true.shape[: condition.rank])
        require(fits, "its condition must match the choices, or their first axis")
        return [if_true.shape]

    def reference(self, node: Node, *values: Any) -> Array:
        condition, if_true, if_false = (value.reshape(values[0].size, -1) for value in values)
        return np.where(condition, if_true, if_false)

    def lower(self, node: Node, lowering: Lowering) -> None:
        condition, *choices = node.present_inputs
        size = node.output.size
        per_element = condition.size == size or condition.rank == node.output.rank
        rows = (1, size) if per_element else (condition.size, size // condition.size)
        with lowering.kernel() as k:
            for coordinates, lanes in k.sweep(rows):
                at = flatten(coordinates, rows)
                flag_at = (at, lanes) if per_element else (coordinates[0], 1)
                arms = [k.load(choice, at, lanes) for choice in choices]
                k.write(node.output, at, where(k.load_real(condition, *flag_at), *arms))
