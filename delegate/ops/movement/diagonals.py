"""Ops that put values on the diagonals of matrices."""

from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import flatten
from delegate.codegen.values import lane_numbers
from delegate.errors import require
from delegate.graph import Array, Node, Shape
from delegate.lowering.context import Lowering
from delegate.ops.base import NUMERIC, Movement, Signature, register
from delegate.symbolic import lesser, same

TYPES = (*NUMERIC, "int16")


@register("MATRIX_DIAG")
class MatrixDiag(Movement):
    """An op that makes square matrices with its input on their diagonals, and zero elsewhere."""

    signature = Signature(TYPES, asymmetric_int16=True)

    def shapes(self, node: Node) -> list[Shape]:
        shape = node.input(0).shape
        require(shape, "its input must have an axis")
        return [(*shape, shape[-1])]

    def reference(self, node: Node, *values: Any) -> Array:
        *base, diagonals = values
        result = np.array(base[0]) if base else np.zeros(node.output.shape, diagonals.dtype)
        places = np.arange(min(result.shape[-2:]))
        result[..., places, places] = diagonals.reshape(*result.shape[:-2], len(places))
        return result

    def lower(self, node: Node, lowering: Lowering) -> None:
        (*base, diagonals), (rows, columns) = node.present_inputs, node.output.shape[-2:]
        shape, length = (node.output.size // (rows * columns), rows, columns), lesser(rows, columns)
        with lowering.kernel() as k:
            for (matrix, row, column), lanes in k.sweep(shape):
                at = flatten([matrix, row, column], shape)
                own = k.load(diagonals, matrix * length + row.clamped(length))
                is_on = maths.equal(lane_numbers(lanes) + column.value, row.value)
                others = k.load(base[0], at, lanes) if base else 0
                k.write(node.output, at, maths.where(is_on, own, others))


@register("MATRIX_SET_DIAG")
class MatrixSetDiag(MatrixDiag):
    signature = Signature(TYPES, (2, 2), asymmetric_int16=True)

    def shapes(self, node: Node) -> list[Shape]:
        base, diagonals = node.present_inputs
        require(base.rank >= 2, "its input must have rank 2 or more")
        wanted = base.with_shape((*base.shape[:-2], lesser(*base.shape[-2:])))
        require(same(diagonals.size, wanted.size), "it needs a diagonal for each matrix")
        return [base.shape]
