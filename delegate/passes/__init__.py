"""Rewrites of a graph, and the order in which they run."""

from delegate.graph import Graph
from delegate.passes.fuse_padding import fuse_padding
from delegate.passes.fuse_tails import fuse_tails


def optimise(graph: Graph, bindings: int) -> Graph:
    """Prepares a specialised graph for lowering, on a device with that many bindings a kernel."""
    graph = fuse_padding(graph)
    return fuse_tails(graph, bindings)
