"""Pads a graph to a shape bucket: large shapes, at which it also computes any smaller ones.

Each true tensor is the leading corner of its padded one. The rest may hold anything, so it is
masked before an op that would mix it in. Masks, and tables of where rows go, are extra inputs.
"""

from collections.abc import Sequence

from delegate.compiler.capacity.padder import Fit, PaddedGraph, Padder
from delegate.compiler.capacity.rules import add_node
from delegate.graph import Graph

__all__ = ["Fit", "PaddedGraph", "pad"]


def pad(bucket: Graph, examples: Sequence[Graph]) -> PaddedGraph:
    """Rewrites a graph at a bucket's shapes so that it also computes smaller ones.

    The bucket and the examples are one graph, specialised, and the examples show what varies.
    Raises ModelError if it cannot be padded.
    """
    padder = Padder(bucket, examples)
    for node in bucket.nodes:
        add_node(padder, node)
    return padder.finish()
