"""Lowers a whole graph."""

from delegate import ops
from delegate.codegen.target import Target
from delegate.graph import Graph
from delegate.lowering.context import Lowering
from delegate.lowering.plan import Plan
from delegate.passes import optimise


def lower_graph(graph: Graph, target: Target) -> Plan:
    lowering = Lowering(target, ops.evaluate_elementwise)
    lowering.plan.inputs = [lowering.allocation(tensor) for tensor in graph.inputs]
    for node in optimise(graph, target.limits.bindings).nodes:
        if any(output.size for output in node.outputs):
            lowering.node = node
            ops.lookup(node).lower(node, lowering)
    lowering.plan.outputs = [lowering.allocation(tensor) for tensor in graph.outputs]
    return lowering.plan
