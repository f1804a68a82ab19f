"""A model's tensors and nodes, as plain typed data."""

from delegate.graph.graph import (
    Array,
    Destination,
    Graph,
    Node,
    Quantization,
    Shape,
    Tensor,
    consumers_of,
)

__all__ = [
    "Array",
    "Destination",
    "Graph",
    "Node",
    "Quantization",
    "Shape",
    "Tensor",
    "consumers_of",
]
