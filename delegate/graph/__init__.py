"""A model's tensors and nodes, as plain typed data."""

from delegate.graph.graph import Destination, Graph, Node, Origin, consumers_of
from delegate.graph.tensor import Array, Quantization, Shape, Tensor

__all__ = [
    "Array",
    "Destination",
    "Graph",
    "Node",
    "Origin",
    "Quantization",
    "Shape",
    "Tensor",
    "consumers_of",
]
