"""Lowers a whole graph."""

from collections.abc import Sequence, Set

from delegate import ops
from delegate.codegen.target import Target
from delegate.codegen.values import Value
from delegate.graph import Graph, Node
from delegate.lowering.context import Lowering
from delegate.lowering.plan import Plan
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.passes import optimise
from delegate.passes.choose_float16 import choose_float16


def lower_graph(graph: Graph, target: Target, keep_float32: Set[int] | None = None) -> Plan:
    """With `keep_float32`, tensors are float16 unless it has their index. Otherwise none is."""
    lowering = _GraphLowering(target, keep_float32)
    plan = lowering.plan
    plan.inputs = [lowering.allocation(tensor) for tensor in graph.inputs]
    lowering.lower(graph)
    plan.outputs = [lowering.allocation(tensor) for tensor in graph.outputs]
    plan.inputs.append(plan.status)
    plan.outputs.append(plan.status)
    return plan


class _GraphLowering(Lowering):
    def __init__(self, target: Target, keep_float32: Set[int] | None) -> None:
        super().__init__(target, half_weights=keep_float32 is not None)
        self._keep_float32 = keep_float32

    def lower(self, graph: Graph) -> None:
        halving = self._keep_float32 is not None
        bindings = self.target.limits.bindings - halving  # float16 needs one for its status
        graph = optimise(graph, bindings)
        if self._keep_float32 is not None:
            self.halved |= choose_float16(graph, self._keep_float32, bindings)
        for node in graph.nodes:
            if any(output.size for output in node.outputs):
                self.node = node
                ops.lookup(node).lower(node, self)

    def formula(self, k: TensorKernel, node: Node, stored: Sequence[Value]) -> Value:
        return ops.evaluate_in_kernel(k, node, stored)
