"""Whether a partition is worth sending to a device."""

from dataclasses import replace

from delegate import ops
from delegate.compiler.passes.specialise import specialise
from delegate.errors import ModelError
from delegate.graph import Graph
from delegate.graph.codes import BUILTIN_OPS
from delegate.process import interrupts

# Both are in operations that the interpreter could have done in the same time. They are
# rough and low, so that only a clear loss is left.
ROUND_TRIP_COST = 50_000
COST_PER_ELEMENT_COPIED = 4


def pays_for_its_copies(graph: Graph) -> bool:
    """Judged by the stored shapes. Where those say too little, the partition is kept."""
    custom = any(node.op not in BUILTIN_OPS for node in graph.nodes)  # it may have no other kernel
    if custom or any(tensor.has_unknown_size for tensor in graph.inputs):
        return True
    try:
        graph = specialise(graph, {tensor: replace(tensor) for tensor in graph.inputs})
    except ModelError as error:
        interrupts.reraise(error)
        return True
    work = sum(ops.lookup(node).work(node) for node in graph.nodes)
    copied = sum(tensor.size for tensor in (*graph.inputs, *graph.outputs))
    return work > ROUND_TRIP_COST + COST_PER_ELEMENT_COPIED * copied
