"""Joins a sum along the last axis with all that follows from it row by row, as in a layer norm."""

import heapq
from collections.abc import Mapping

from delegate import ops
from delegate.compiler.passes.rewriter import Rewriter, bindings_of
from delegate.graph import Graph, Node, Tensor
from delegate.graph.fused import BY_ROWS
from delegate.ops.fused import SUMS
from delegate.symbolic import typical
from delegate.targets.target import Target

SHORTEST_ROW = 16  # for shorter ones, a vector runs across rows
LONGEST_ROW = 4096  # unless there are enough of them to fill the device
MOST_NODES = 24
CHEAP = "ADD SUB MUL DIV NEG SQUARE SQUARED_DIFFERENCE".split()  # enough to compute twice


def fuse_rows(graph: Graph, target: Target, bindings: int) -> Graph:
    sums = [node for node in graph.nodes if _sums_rows(node)]
    if not sums:
        return graph
    rewriter, order = Rewriter(graph), {node: at for at, node in enumerate(graph.nodes)}
    for first in sums:
        count, length = first.output.size, first.input(0).shape[-1]
        fills_device = typical(length) <= LONGEST_ROW or typical(count) >= target.schedule.workers
        if first in rewriter.replaced or typical(length) < SHORTEST_ROW or not fills_device:
            continue
        group = _group(rewriter, order, first)
        while any(x.output.size != count for x in group[group.index(first) :]):
            if bindings_of(node := _joined(rewriter, group)) <= bindings:
                rewriter.put(node, [*(x for x in group if x is not first), first])
                break
            group.pop()
    return rewriter.result()


def _is_float(node: Node) -> bool:
    data = (*ops.lookup(node).data_inputs(node), *node.outputs)
    return all(tensor.dtype == "float32" and tensor.size for tensor in data)


def _sums_rows(node: Node) -> bool:
    if node.op not in SUMS or not _is_float(node) or not (shape := node.input(0).shape):
        return False
    last = any(axis % len(shape) == len(shape) - 1 for axis in node.integers(1))
    return last and node.output.size * shape[-1] == node.input(0).size


def _group(rewriter: Rewriter, order: Mapping[Node, int], first: Node) -> list[Node]:
    """The nodes that can join a sum's kernel, in running order.

    The group runs where the sum did, so what else it reads must be ready by then.
    """
    count, length = first.output.size, first.input(0).shape[-1]
    before = rewriter.private_maker(first.input(0))
    squares = before and before.op in ("MUL", "SQUARE") and len(set(before.inputs)) == 1
    group = [before, first] if before and squares else [first]
    made = {node.output for node in group}

    def is_ready(tensor: Tensor) -> bool:
        return tensor in made or order[rewriter.makers.get(tensor, first)] <= order[first]

    def fits(node: Node) -> bool:
        if node in rewriter.replaced or not (
            _is_float(node) and all(map(is_ready, node.present_inputs))
        ):
            return False
        if node.op in SUMS:
            return _sums_rows(node) and (node.output.size, node.input(0).shape[-1]) == (
                count,
                length,
            )
        if node.op == "RESHAPE" or not isinstance(ops.lookup(node), ops.Elementwise):
            return node.op == "RESHAPE"
        own = [x for x in node.present_inputs if x in made]
        if node.output.size == count:
            return True
        by_row = all(x.size != count or x.shape[-1:] in ((), (1,)) for x in own)
        whole_rows = node.output.size == count * length and node.output.shape[-1] == length
        return node.op in CHEAP and whole_rows and by_row

    waiting = [(order[x], x) for x in rewriter.consumers[first.output]]
    seen = {node for _, node in waiting}
    while waiting and len(group) < MOST_NODES:
        if fits(node := heapq.heappop(waiting)[1]):
            group.append(node)
            made.add(node.output)
            for reader in set(rewriter.consumers[node.output]) - seen:
                seen.add(reader)
                heapq.heappush(waiting, (order[reader], reader))
    return group


def _joined(rewriter: Rewriter, group: list[Node]) -> Node:
    made, members = [node.output for node in group], set(group)
    read = (x for node in group for x in ops.lookup(node).data_inputs(node) if x not in made)
    outputs = (
        x for x in made if x in rewriter.outputs or not members.issuperset(rewriter.consumers[x])
    )
    return Node(
        group[0].index,
        BY_ROWS,
        tuple(dict.fromkeys(read)),
        tuple(outputs) or (made[-1],),
        inner=tuple(group),
    )
