"""Runs a layer norm or an RMS norm, however it is spelt, with a team of threads for each row.

Its inner nodes are sums along the row, and elementwise ops. Each result is one number for the row,
which the thread keeps, or a whole row, which it computes afresh wherever that is needed.
"""

from functools import partial

from delegate.codegen.index import Index
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.values import Value
from delegate.graph import Node, Tensor
from delegate.graph.fused import BY_ROWS
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops import rows
from delegate.ops.base import FUSED, REGISTRY, FusedOp
from delegate.ops.reduce_kernels import SUM, reduce_row

SUMS = ("MEAN", "SUM")


class ByRows(FusedOp):
    def lower(self, node: Node, lowering: Lowering) -> None:
        lowering.launch(partial(_build, node))


def _build(node: Node, k: TensorKernel) -> None:
    first = next(each for each in node.inner if each.op in SUMS)
    count, length = first.output.size, first.input(0).shape[-1]
    makers = {each.output: each for each in node.inner}
    kept: dict[Tensor, Value] = {}

    def value(tensor: Tensor, at: Index, lanes: int, known: dict[Tensor, Value]) -> Value:
        if tensor in kept:
            return kept[tensor].splat(lanes)
        if tensor not in makers:
            return k.load(tensor, at, lanes)
        if (maker := makers[tensor]).op == "RESHAPE":
            return value(maker.input(0), at, lanes, known)
        if tensor not in known:
            known |= {x: value(x, at, lanes, known) for x in maker.present_inputs if x in makers}
            known[tensor] = REGISTRY[maker.op].in_epilogue(k, maker, at, lanes, known)
        return known[tensor]

    def total(tensor: Tensor, start: Index) -> Value:
        return reduce_row(k, SUM, FLOAT32, length, lambda at, n: value(tensor, start + at, n, {}))

    with rows.in_teams(k, count, length) as (row,):
        for each in node.inner:
            if each.op in SUMS:
                factor = 1 / length if each.op == "MEAN" else 1
                kept[each.output] = k.variable(total(each.input(0), row * length) * factor)
            elif each.output.size == count:
                kept[each.output] = k.variable(value(each.output, row, 1, {}))
        for output in filter(kept.__contains__, node.outputs):
            k.write(output, row, kept[output])
        for column, lanes, _, _ in rows.along_row(k, length):
            at, known = row * length + column, dict[Tensor, Value]()
            for output in (each for each in node.outputs if each not in kept):
                k.write(output, at, value(output, at, lanes, known))


FUSED[BY_ROWS] = ByRows()
