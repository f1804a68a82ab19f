"""Runs a graph as its ops' NumPy references."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from delegate import ops
from delegate.graph import Array, Graph, Node, Tensor
from delegate.lowering.float16.policy import Precision
from delegate.lowering.float16.range_check import would_damage
from delegate.ops.linear.base import Weighted
from delegate.runtime.executors.base import Executor, Outputs


class ReferenceExecutor(Executor):
    def __init__(self, graph: Graph, precision: Precision) -> None:
        self._float16 = precision.activations(graph, can_check_range=lambda node: True)
        graph = replace(graph, nodes=tuple(_with_stored_weights(x, precision) for x in graph.nodes))
        self._graph = graph
        last_reader = {tensor: node for node in graph.nodes for tensor in node.present_inputs}
        self._dead_after = [
            {each for each in node.present_inputs if last_reader[each] is node} - {*graph.outputs}
            for node in graph.nodes
        ]
        constants = sum(each.data.nbytes for each in last_reader if each.data is not None)
        self._memory_bytes = constants + self._peak_bytes()

    @property
    def memory_bytes(self) -> int:
        return self._memory_bytes

    def run(self, inputs: Sequence[Array], outputs: Outputs) -> set[int]:
        values: dict[Tensor, Array] = dict(zip(self._graph.inputs, inputs, strict=True))
        damaged = set()
        for node, dead in zip(self._graph.nodes, self._dead_after, strict=True):
            arguments = node.values(values)
            for tensor, result in zip(node.outputs, ops.evaluate(node, arguments), strict=True):
                values[tensor] = result
                if tensor in self._float16 and would_damage(result):
                    damaged.add(tensor.index)
                elif tensor in self._float16:
                    values[tensor] = result.astype(np.float16)
            for tensor in dead:
                values.pop(tensor, None)
        for tensor, output in zip(self._graph.outputs, outputs, strict=True):
            output[...] = values[tensor]
        return damaged

    def release(self) -> None:
        self._graph, self._dead_after = Graph((), (), ()), []

    def _peak_bytes(self) -> int:
        """The most memory that the tensors between ops take.

        What NumPy allocates inside an op is not counted.
        """
        live: dict[Tensor, int] = {}
        total = peak = 0
        for node, dead in zip(self._graph.nodes, self._dead_after, strict=True):
            for tensor in node.outputs:
                dtype = "float16" if tensor in self._float16 else tensor.dtype
                live[tensor] = tensor.size * np.dtype(dtype).itemsize
                total += live[tensor]
            peak = max(peak, total)
            total -= sum(live.pop(tensor, 0) for tensor in dead)
        return peak


def _with_stored_weights(node: Node, precision: Precision) -> Node:
    op = ops.lookup(node)
    if not isinstance(op, Weighted) or (weights := op.operands(node).weights).data is None:
        return node
    data = precision.weights(weights, weights.data, (op.channel_axis(node),))
    return node if data is weights.data else node.reading({weights: replace(weights, data=data)})
