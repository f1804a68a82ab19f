"""Runs elementwise ops between views, such as a rotary embedding, with no copy of any view."""

from functools import partial

from delegate.codegen.index import Index
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.values import Value
from delegate.graph import Node, Tensor
from delegate.graph.fused import (
    ATTENTION,
    BY_ROWS,
    FORMULA,
    AttentionParams,
    FormulaParams,
    Operand,
    Term,
)
from delegate.kernels.attention import ALGORITHMS, lower_attention
from delegate.kernels.reduce import rows
from delegate.kernels.reduce.axis import SUM, reduce_row
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import FUSED, REGISTRY, FusedOp
from delegate.ops.elementwise.base import Elementwise
from delegate.targets.target import Target

FEWEST_KEYS, NARROWEST = 16, 4


class FusedFormula(FusedOp):
    def lower(self, node: Node, lowering: Lowering) -> None:
        lowering.launch(partial(_build_formula, node))


def _build_formula(node: Node, k: TensorKernel) -> None:
    params = node.params_as(FormulaParams)

    def value(term: Term | Operand, coordinates: list[Index], lanes: int) -> Value:
        if isinstance(term, Operand):
            tensor, at = node.input(term.position), term.walk.at(*coordinates)
            return k.load(tensor, at, lanes if term.walk.stride(-1) else 1).splat(lanes)
        inner = node.inner[term.number]
        op = REGISTRY[inner.op]
        assert isinstance(op, Elementwise)
        return op.in_kernel(k, inner, [value(each, coordinates, lanes) for each in term.operands])

    for coordinates, lanes in k.sweep(params.shape):
        for term, walk in params.pieces:
            k.write(node.output, walk.at(*coordinates), value(term, coordinates, lanes))


FUSED[FORMULA] = FusedFormula()


SUMS = ("MEAN", "SUM")


class ByRows(FusedOp):
    def lower(self, node: Node, lowering: Lowering) -> None:
        lowering.launch(partial(_build_by_rows, node))


def _build_by_rows(node: Node, k: TensorKernel) -> None:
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


class Attention(FusedOp):
    def lower(self, node: Node, lowering: Lowering) -> None:
        lower_attention(lowering, node)


FUSED[ATTENTION] = Attention()


def can_attend(target: Target, params: AttentionParams) -> bool:
    """Whether fused attention repays its overhead, and some kernel suits the target."""
    _, _, keys, *depths = params.sizes
    large = keys >= FEWEST_KEYS and min(depths) >= NARROWEST
    return large and any(each.suits(target, params) for each in ALGORITHMS)
