"""Runs elementwise nodes inside the kernel that produces their input."""

import heapq
from collections.abc import Mapping
from dataclasses import replace

from delegate import ops
from delegate.compiler.passes.fuse_padding import pads_channels
from delegate.graph import Graph, Node, Tensor, consumers_of

MAX_TAIL = 12  # a tail is repeated for each vector of a tile, so long ones compile slowly


def fuse_tails(graph: Graph, bindings: int) -> Graph:
    consumers = consumers_of(graph.nodes)
    order = {node: position for position, node in enumerate(graph.nodes)}
    outputs = set(graph.outputs)
    taken: set[Node] = set()
    placed: dict[int, Node] = {}
    for node in graph.nodes:
        if node in taken:
            continue
        tail: list[Node] = []
        # Padding leaves a sum to its other input's maker, whose tail can then load it padded.
        if len(node.outputs) == 1 and ops.lookup(node).fuses_tail and not pads_channels(node):
            tail = _followers(node, consumers, order, taken)
            while tail and not _fits(node, tail, consumers, outputs, bindings):
                tail.pop()
        taken.update(tail)
        # Where its last node ran, everything that the group reads has been computed.
        placed[order[tail[-1] if tail else node]] = replace(node, tail=tuple(tail))
    return replace(graph, nodes=tuple(placed[position] for position in sorted(placed)))


def bindings_needed(node: Node) -> int:
    # Weights that arrive at run time are read from a packed copy, so a tail cannot share them.
    in_tail = {tensor for link in node.tail for tensor in link.present_inputs}
    twice = in_tail.intersection(node.present_inputs)
    reads = sum(tensor.data is None for tensor in (*node.outside_inputs, *twice))
    scratch = sum(ops.lookup(member).scratch_bindings for member in node.members)
    return reads + scratch + 2  # the output, and the constants


def _followers(
    node: Node, consumers: Mapping[Tensor, list[Node]], order: Mapping[Node, int], taken: set[Node]
) -> list[Node]:
    """The elementwise nodes of the same shape downstream of a node, in running order."""
    found: list[Node] = []
    waiting: list[tuple[int, Node]] = []
    seen, latest = set(), node
    while len(found) < MAX_TAIL:
        for consumer in consumers[latest.output]:
            if consumer not in seen:
                seen.add(consumer)
                heapq.heappush(waiting, (order[consumer], consumer))
        if not waiting:
            break
        _, latest = heapq.heappop(waiting)
        elementwise = isinstance(ops.lookup(latest), ops.Elementwise)
        if latest in taken or not elementwise or latest.output.shape != node.output.shape:
            break
        found.append(latest)
    return found


def _fits(
    node: Node,
    tail: list[Node],
    consumers: Mapping[Tensor, list[Node]],
    outputs: set[Tensor],
    bindings: int,
) -> bool:
    """Only the last result is stored, so nothing outside the group may need another."""
    inner = [member.output for member in (node, *tail[:-1])]
    private = all(
        tensor not in outputs and all(consumer in tail for consumer in consumers[tensor])
        for tensor in inner
    )
    return private and bindings_needed(replace(node, tail=tuple(tail))) <= bindings
