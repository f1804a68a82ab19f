"""Ops that join several tensors along an axis."""

import itertools
import math
from functools import partial
from typing import Any

import numpy as np

from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor, derive
from delegate.graph.params import AxisParams
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.ops.base import (
    ANY,
    MOVED,
    Movement,
    Signature,
    check_no_activation,
    check_quantization,
    normalise_axis,
    register,
)
from delegate.symbolic import gcd, same_shape


def _rescaled(node: Node, part: Tensor) -> bool:
    return numerics.quantization_of(part) != numerics.quantization_of(node.output)


class Join(Movement):
    signature = Signature(MOVED, (1, None))
    takes_empty_tensors = True

    def check(self, node: Node) -> None:
        super().check(node)
        check_no_activation(node)
        for part in node.present_inputs:
            if _rescaled(node, part):
                check_quantization(part)
                check_quantization(node.output)

    def _axis(self, node: Node) -> int:
        return normalise_axis(node.params_as(AxisParams).axis, node.output.rank)

    def _outer(self, node: Node) -> int:
        return math.prod(node.output.shape[: self._axis(node)])

    def reference(self, node: Node, *values: Any) -> Array:
        rows = []
        for part, value in zip(node.present_inputs, values, strict=True):
            if _rescaled(node, part):
                value = numerics.encode(node.output, numerics.decode(part, value))
            rows.append(value.reshape(self._outer(node), -1))
        return derive.joined(rows) if self._outer(node) == 1 else np.concatenate(rows, axis=1)

    def lower(self, node: Node, lowering: Lowering) -> None:
        axis, outer = self._axis(node), self._outer(node)
        total, *lengths = (math.prod(x.shape[axis:]) for x in (node.output, *node.present_inputs))
        unit, offsets = gcd(*lengths), itertools.accumulate(lengths, initial=0)

        def copy(part: Tensor, length: int, offset: int) -> None:
            # The offset is an argument so that parts of one size share a kernel.
            with lowering.kernel(offset // unit) as k:
                start = k.argument((total - length) // unit + 1) * unit
                load = k.load_real if _rescaled(node, part) else k.load
                for (row, column), lanes in k.sweep((outer, length)):
                    value = load(part, row * length + column, lanes)
                    k.write(node.output, row * total + start + column, value)

        for part, length, offset in zip(node.present_inputs, lengths, offsets, strict=False):
            if part not in node.inputs_in_place:
                lowering.by_cases(partial(copy, part, length, offset), [part], node.outputs)


@register("CONCATENATION")
class Concatenation(Join):
    def shapes(self, node: Node) -> list[Shape]:
        shapes = [part.shape or (1,) for part in node.present_inputs]
        axis = normalise_axis(node.params_as(AxisParams).axis, len(shapes[0]))
        before, after = shapes[0][:axis], shapes[0][axis + 1 :]
        alike = (same_shape((*before, 1, *after), (*x[:axis], 1, *x[axis + 1 :])) for x in shapes)
        ranks = {len(shape) for shape in shapes}
        require(len(ranks) == 1 and all(alike), f"its inputs may differ only along axis {axis}")
        return [(*before, sum(shape[axis] for shape in shapes), *after)]


@register("PACK")
class Pack(Join):
    signature = Signature((*ANY, "int16"), (1, None), same_quantization=True)

    def shapes(self, node: Node) -> list[Shape]:
        shape = node.input(0).shape
        require(all(same_shape(x.shape, shape) for x in node.present_inputs), "they must be equal")
        axis = normalise_axis(node.params_as(AxisParams).axis, len(shape) + 1)
        return [(*shape[:axis], len(node.inputs), *shape[axis:])]
