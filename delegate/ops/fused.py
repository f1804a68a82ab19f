"""The ops that the passes put in place of several nodes. No model file can name them.

The passes import this module, so a start that finds its executable in the cache does not.
"""

from functools import partial

from delegate.codegen import maths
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
from delegate.kernels.attention.base import FEWEST_KEYS
from delegate.kernels.reduce import rows
from delegate.kernels.reduce.axis import SUM, reduce_row
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import FUSED, REGISTRY, FusedOp
from delegate.ops.elementwise.base import Elementwise
from delegate.symbolic import is_fixed, typical
from delegate.targets.target import Target

SUMS = ("MEAN", "SUM")  # the ops that `ByRows` takes along a row
NARROWEST = 4  # depth of an attention that is fused


class ElementwiseOverViews(FusedOp):
    """Elementwise ops between views, such as a rotary embedding, with no copy of any view."""

    def lower(self, node: Node, lowering: Lowering) -> None:
        lowering.launch(partial(_build_over_views, node))


def _build_over_views(node: Node, k: TensorKernel) -> None:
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


class ByRows(FusedOp):
    """A layer norm or an RMS norm, however it is spelt, as one kernel that goes row by row.

    Its inner nodes are sums along the row, and elementwise ops. Each result is one number for the
    row, which the thread keeps, or a whole row, which it computes afresh wherever that is needed.
    On a GPU, the threads of a split-K group share a row.
    """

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

    with rows.split_k_grid(k, count, length) as (row,):
        for each in node.inner:
            if each.op in SUMS:
                factor = maths.reciprocal(length) if each.op == "MEAN" else 1
                kept[each.output] = k.variable(total(each.input(0), row * length) * factor)
            elif each.output.size == count:
                kept[each.output] = k.variable(value(each.output, row, 1, {}))
        for output in filter(kept.__contains__, node.outputs):
            k.write(output, row, kept[output])
        for column, lanes, _, _ in rows.along_row(k, length):
            at, known = row * length + column, dict[Tensor, Value]()
            for output in (each for each in node.outputs if each not in kept):
                k.write(output, at, value(output, at, lanes, known))


class Attention(FusedOp):
    """Two products, masks and a softmax, which run as flash attention."""

    def lower(self, node: Node, lowering: Lowering) -> None:
        lower_attention(lowering, node)


def can_attend(target: Target, params: AttentionParams) -> bool:
    """Whether fused attention has enough keys and depth, and some kernel suits the target."""
    _, _, keys, *depths = params.sizes
    large = is_fixed(*depths) and typical(keys) >= FEWEST_KEYS and min(depths) >= NARROWEST
    return large and any(each.suits(target, params) for each in ALGORITHMS)


FUSED.update({FORMULA: ElementwiseOverViews(), BY_ROWS: ByRows(), ATTENTION: Attention()})
