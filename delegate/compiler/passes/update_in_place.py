"""Lets an update write just its window, where nothing needs the old tensor afterwards."""

from dataclasses import replace

from delegate import ops
from delegate.graph import Graph, Node, Tensor, consumers_of
from delegate.ops.movement.base import Strided
from delegate.ops.movement.windows import Update


def update_in_place(graph: Graph) -> Graph:
    free, consumers, nodes = set(graph.overwritable), consumers_of(graph.nodes), []
    for node in graph.nodes:
        if isinstance(ops.lookup(node), Update) and (source := node.input(0)) in free:
            *earlier, last = consumers[source]
            alone = last is node and node.inputs.count(source) == 1 and source not in graph.outputs
            if alone and not any(_may_alias(reader, source) for reader in earlier):
                free.add(node.output)
                nodes.append(replace(node, in_place=True))
                continue
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _may_alias(reader: Node, source: Tensor) -> bool:
    """Whether its result could be the source's own memory, and be read later."""
    whole = any(output.size == source.size for output in reader.outputs)
    return whole and isinstance(ops.lookup(reader), Strided)
