"""Builds a small graph of other ops, for an op that is best written as one."""

from dataclasses import replace

import numpy as np

from delegate.graph import Array, Graph, Node, Tensor
from delegate.graph.params import Params
from delegate.ops.dispatch import evaluate, lookup


class Decomposition:
    def __init__(self, parent: Node) -> None:
        self._parent = parent
        self._nodes: list[Node] = []

    def __call__(
        self, op: str, *inputs: Tensor | Array | float | None, params: Params | None = None
    ) -> Tensor:
        """Adds a node with one float32 output. One that reads only constants folds at once."""
        tensors = tuple(
            each if isinstance(each, Tensor | None) else Tensor.constant(_as_array(each))
            for each in inputs
        )
        node = Node(self._parent.index, op, tensors, (Tensor("float32", ()),), params or Params())
        (shape,) = lookup(node).shapes(node)
        node = replace(node, outputs=(Tensor("float32", shape),))
        if lookup(node).can_fold(node):
            return Tensor.constant(evaluate(node, node.values({}))[0])
        self._nodes.append(node)
        return node.output

    def graph(self, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> Graph:
        return Graph(tuple(self._nodes), inputs, outputs)


def _as_array(value: Array | float) -> Array:
    return value if isinstance(value, np.ndarray) else np.array(value, np.float32)


def run_graph(graph: Graph, known: dict[Tensor, Array]) -> list[Array]:
    """The graph's outputs by the references, given the value of each tensor from outside it."""
    values = dict(known)
    for node in graph.nodes:
        (values[node.output],) = evaluate(node, node.values(values))
    return [values[tensor] for tensor in graph.outputs]
