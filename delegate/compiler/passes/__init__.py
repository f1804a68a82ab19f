"""Rewrites of a graph, and the order in which they run."""

from collections.abc import Callable

from delegate.compiler.passes.bands import split_into_bands
from delegate.compiler.passes.cancel_transposes import cancel_transposes
from delegate.compiler.passes.fuse_attention import fuse_attention
from delegate.compiler.passes.fuse_depthwise import fuse_depthwise
from delegate.compiler.passes.fuse_epilogues import fuse_epilogues
from delegate.compiler.passes.fuse_padding import fuse_channel_padding, fuse_padding
from delegate.compiler.passes.fuse_rows import fuse_rows
from delegate.compiler.passes.fuse_views import fuse_views
from delegate.compiler.passes.store_in_place import fuse_concatenation, update_in_place
from delegate.graph import Graph
from delegate.targets.target import Target


def optimise(graph: Graph, target: Target, free_bindings: Callable[[Graph], int]) -> Graph:
    """Prepares a specialised graph for lowering. A kernel may touch only so many tensors."""
    graph = fuse_attention(graph, target, free_bindings)
    bindings = free_bindings(graph)
    graph = cancel_transposes(graph)
    graph = fuse_rows(graph, target, bindings)
    graph = fuse_views(graph, bindings)
    graph = fuse_padding(graph)
    graph = fuse_epilogues(graph, bindings)
    graph = split_into_bands(graph, target)
    graph = fuse_channel_padding(graph)
    graph = fuse_depthwise(graph, target, bindings)
    graph = fuse_concatenation(graph, bindings)
    return update_in_place(graph)
