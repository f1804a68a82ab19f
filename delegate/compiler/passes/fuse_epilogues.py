"""Runs elementwise nodes inside the kernel that produces their input."""

import heapq
from collections.abc import Mapping
from dataclasses import replace

from delegate import ops
from delegate.compiler.passes.fuse_padding import pads_channels
from delegate.compiler.passes.rewriter import bindings_of
from delegate.graph import Graph, Node, Tensor, consumers_of

MAX_EPILOGUE = 12  # an epilogue is repeated for each vector of a tile, so long ones compile slowly


def fuse_epilogues(graph: Graph, bindings: int) -> Graph:
    consumers = consumers_of(graph.nodes)
    order = {node: position for position, node in enumerate(graph.nodes)}
    outputs = set(graph.outputs)
    taken: set[Node] = set()
    placed: dict[int, Node] = {}
    for node in graph.nodes:
        if node in taken:
            continue
        epilogue: list[Node] = []
        fuses = ops.lookup(node).fusion is not ops.Fusion.NONE
        # Padding leaves a sum to its other input's maker, whose epilogue can then load it padded.
        if len(node.outputs) == 1 and fuses and not pads_channels(node):
            epilogue = _followers(node, consumers, order, taken)
            while epilogue and not _fits(node, epilogue, consumers, outputs, bindings):
                epilogue.pop()
        taken.update(epilogue)
        # Where its last node ran, everything that the group reads has been computed.
        placed[order[epilogue[-1] if epilogue else node]] = replace(node, epilogue=tuple(epilogue))
    return replace(graph, nodes=tuple(placed[position] for position in sorted(placed)))


def bindings_needed(node: Node) -> int:
    if node.inner:
        return bindings_of(node)
    # Weights that arrive at run time are read from a packed copy, so an epilogue cannot share them.
    in_epilogue = {tensor for link in node.epilogue for tensor in link.present_inputs}
    twice = in_epilogue.intersection(node.present_inputs)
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
    while len(found) < MAX_EPILOGUE:
        for consumer in consumers[latest.output]:
            if consumer not in seen:
                seen.add(consumer)
                heapq.heappush(waiting, (order[consumer], consumer))
        if not waiting:
            break
        _, latest = heapq.heappop(waiting)
        elementwise = isinstance(ops.lookup(latest), ops.Elementwise)
        if latest in taken or not elementwise or not _has_shape_of(latest.output, node):
            break
        found.append(latest)
    return found


def _has_shape_of(tensor: Tensor, node: Node) -> bool:
    if node.op == "FULLY_CONNECTED":  # converters drop its batch axis, and a sum brings it back
        return tensor.size == node.output.size and tensor.rank >= node.output.rank
    return tensor.shape == node.output.shape


def _fits(
    node: Node,
    epilogue: list[Node],
    consumers: Mapping[Tensor, list[Node]],
    outputs: set[Tensor],
    bindings: int,
) -> bool:
    """Whether a node can take this epilogue, within the bindings.

    Only the last result is stored, so nothing outside the group may need another.
    """
    inner = [member.output for member in (node, *epilogue[:-1])]
    private = all(
        tensor not in outputs and all(consumer in epilogue for consumer in consumers[tensor])
        for tensor in inner
    )
    return private and bindings_needed(replace(node, epilogue=tuple(epilogue))) <= bindings
