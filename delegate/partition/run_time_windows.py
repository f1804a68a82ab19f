"""Recognises slices whose start arrives at run time, but whose size is fixed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from delegate.graph import Graph, Node, Tensor
from delegate.graph.control import (
    COPY,
    REPLACE_ROWS,
    WINDOW_AT,
    RowsParams,
    WindowAtParams,
    WindowStart,
)
from delegate.graph.limits import MAX_RANK
from delegate.graph.params import Activation, AxisParams, StridedSliceParams
from delegate.ops.base import INDICES
from delegate.partition.facts import Facts

PASSING_OPS = (COPY, "CAST", "EXPAND_DIMS", "RESHAPE", "SQUEEZE")
MAX_DEPTH = 6


class Element(NamedTuple):
    """An integer: a constant, plus an element of a run-time tensor if there is one."""

    offset: int
    source: tuple[Tensor, int] | None = None


def elements_of(tensor: Tensor, makers: Mapping[Tensor, Node], depth: int = 0) -> list[Element]:
    """Traces each element of a short integer vector to its source.

    The list is empty for any other tensor.
    """
    if tensor.dtype not in INDICES or tensor.rank > 1 or not 0 < tensor.size <= MAX_RANK:
        return []
    if tensor.data is not None:
        return [Element(value) for value in tensor.data.ravel().tolist()]
    opaque = [Element(0, (tensor, at)) for at in range(tensor.size)]
    node = makers.get(tensor)
    if not node or depth == MAX_DEPTH or node.activation is not Activation.NONE:
        return opaque
    if node.op not in (*PASSING_OPS, "CONCATENATION", "PACK", "ADD", "SUB"):
        return opaque
    inputs = node.present_inputs[: 1 if node.op in PASSING_OPS else None]
    parts = [elements_of(each, makers, depth + 1) for each in inputs]
    found = [element for part in parts for element in part]
    if node.op in ("ADD", "SUB"):
        found = _sums(parts, -1 if node.op == "SUB" else 1)
    return found if all(parts) and len(found) == tensor.size else opaque


def _sums(parts: list[list[Element]], sign: int) -> list[Element]:
    if len(parts) != 2:
        return []
    left, right = (part * max(map(len, parts)) if len(part) == 1 else part for part in parts)
    pairs = list(zip(left, right, strict=False))
    if any(b.source and (a.source or sign < 0) for a, b in pairs):
        return []
    return [Element(a.offset + sign * b.offset, a.source or b.source) for a, b in pairs]


def with_run_time_window(node: Node, facts: Facts) -> list[Node]:
    """Rewrites a slice with a run-time start as a window, and then a static slice of that.

    The list is empty for any other node.
    """
    arity = {"SLICE": 3, "STRIDED_SLICE": 4}.get(node.op)
    if (len(node.present_inputs), len(node.inputs), len(node.outputs)) != (arity, arity, 1):
        return []
    if node.fault or facts.is_static(node.input(1)):
        return []
    begin = elements_of(node.input(1), facts.makers)
    found = (_slice if node.op == "SLICE" else _strided_slice)(node, begin, facts)
    if not found or not found[0]:
        return []
    starts, sizes, arguments = found
    window = replace(node.output, index=-1)
    params = WindowAtParams(tuple(starts), len(begin))
    return [
        Node(node.index, WINDOW_AT, (*node.inputs[:2], sizes), (window,), params),
        replace(node, inputs=(window, *arguments)),
    ]


# The starts, the window's size for each element of the beginning, and the static slice's arguments.
Split = tuple[list[WindowStart], Tensor, list[Tensor]] | None


def _slice(node: Node, begin: list[Element], facts: Facts) -> Split:
    sizes, stated = node.input(2), elements_of(node.input(2), facts.makers)
    starts = [WindowStart(axis, axis) for axis, element in enumerate(begin) if element.source]
    if len(stated) != len(begin) or not facts.is_static(sizes):
        return None
    if any(stated[start.axis] == Element(-1) for start in starts):  # it goes on to the end
        return None
    return starts, sizes, [_vector([0 if x.source else x.offset for x in begin]), sizes]


def _strided_slice(node: Node, begin: list[Element], facts: Facts) -> Split:
    params = node.params_as(StridedSliceParams)
    end, steps = (elements_of(node.input(position), facts.makers) for position in (2, 3))
    if not len(begin) == len(end) == len(steps) or any(step.source for step in steps):
        return None
    starts, sizes, firsts, lasts = [], [], [], []
    for at, (first, last, step) in enumerate(zip(begin, end, steps, strict=True)):
        bit, size = 1 << at, 0
        shrinks, inserted = (
            params.shrink_axis_mask & bit,
            params.ellipsis_mask | params.new_axis_mask,
        )
        moves = first.source and not (params.begin_mask | inserted) & bit
        if moves and shrinks:
            size = 1
        elif moves:
            size = last.offset - (0 if params.offset else first.offset)
            follows = last.source == (None if params.offset else first.source)
            # Near an end the stock kernel gives fewer, so the file must say that the size is fixed.
            fixed = follows and (params.offset or not node.output.has_unknown_size)
            if not fixed or params.end_mask & bit or size <= 0:
                return None
        elif last.source and not (shrinks or (params.end_mask | inserted) & bit):
            return None
        if moves and step.offset <= 0:
            return None
        if moves:
            starts.append(
                WindowStart(_axis(params, at, len(begin)), at, wraps_below=0 if shrinks else -size)
            )
        sizes.append(size)
        firsts.append(0 if first.source else first.offset)
        lasts.append(size if moves else last.offset)
    return starts, _vector(sizes), list(map(_vector, (firsts, lasts, [x.offset for x in steps])))


def _axis(params: StridedSliceParams, entry: int, entries: int) -> int:
    """The axis that an entry of a strided slice applies to.

    After an ellipsis, it counts from the end.
    """
    named = [at for at in range(entries) if not params.new_axis_mask >> at & 1]
    return named.index(entry) - (len(named) if params.ellipsis_mask % (1 << entry) else 0)


def _vector(values: list[int]) -> Tensor:
    return Tensor.constant(np.clip(values, -(2**31), 2**31 - 1).astype(np.int32))


def with_rows_replaced(body: Graph) -> Graph:
    """Turns each concatenation that just replaces rows of a tensor into one update.

    Keras writes a loop's output as the rows before this turn's, the new row, and those after.
    """
    makers = {output: node for node in body.nodes for output in node.outputs}
    return replace(body, nodes=tuple(_replacing_rows(node, makers) or node for node in body.nodes))


def _replacing_rows(join: Node, makers: Mapping[Tensor, Node]) -> Node | None:
    plain = (join.op, join.params, join.activation) == (
        "CONCATENATION",
        AxisParams(0),
        Activation.NONE,
    )
    if not plain or len(join.present_inputs) != 3 or len(join.outputs) != 1:
        return None
    head, row, tail = join.present_inputs
    cuts = [makers[x] for x in (head, tail) if x in makers and makers[x].op == "SLICE"]
    if [len(cut.present_inputs) for cut in cuts] != [3, 3] or cuts[0].input(0) is not cuts[1].input(
        0
    ):
        return None
    source = cuts[0].input(0)
    start, before, after, rest = (
        elements_of(x, makers) for cut in cuts for x in cut.present_inputs[1:]
    )
    zeros, whole = [Element(0)] * len(start), [Element(-1)] * len(start)
    if not start or (start, before[1:], after[1:], rest) != (zeros, whole[1:], zeros[1:], whole):
        return None
    if not (before and after and before[0].source and before[0].source == after[0].source):
        return None
    rows, (counter, element) = after[0].offset - before[0].offset, before[0].source
    if rows < 1 or len({x.quantization for x in (source, row, join.output)}) > 1:
        return None
    params = RowsParams((WindowStart(0, element, before[0].offset),), counter.size, rows)
    return Node(join.index, REPLACE_ROWS, (source, row, counter), join.outputs, params)
