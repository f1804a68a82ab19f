"""Runs a depthwise convolution inside the pointwise one that reads it.

The tensor between them then never leaves a processor's nearest cache, and its threads wait for
each other once instead of twice. A GPU has no fast memory of that size for each thread.
"""

from dataclasses import replace

from delegate.compiler.passes.fuse_epilogues import bindings_needed
from delegate.graph import Graph, Node, consumers_of
from delegate.graph.params import WindowParams
from delegate.kernels.dynamic_range import may_quantize
from delegate.kernels.gemm.sparse import is_sparse
from delegate.symbolic import is_fixed, typical
from delegate.targets.target import Target

MOST_WEIGHT_BYTES = 1 << 18  # every few pixels read them all, so they must stay in the cache
LINES_PER_WORKER = 4  # a fused pair cannot be split by channel
# In pixels. A free width that is less than a tile gets one pixel at a time, so that must be rare.
NARROWEST, NARROWEST_FREE = 4, 32


def fuse_depthwise(graph: Graph, target: Target, bindings: int) -> Graph:
    consumers, outputs = consumers_of(graph.nodes), set(graph.outputs)
    replaced: dict[Node, Node | None] = {}
    for node in graph.nodes:
        if node.op == "DEPTHWISE_CONV_2D" and node.result not in outputs:
            readers = consumers[node.result]
            if len(readers) == 1 and _pays(node, readers[0], target):
                fused = replace(readers[0], prologue=node)
                if bindings_needed(fused) <= bindings:
                    replaced |= {node: None, readers[0]: fused}
    nodes = (replaced.get(node, node) for node in graph.nodes)
    return replace(graph, nodes=tuple(filter(None, nodes)))


def _pays(depthwise: Node, reader: Node, target: Target) -> bool:
    between, schedule = depthwise.result, target.schedule
    batch, height, width, channels = between.shape
    reads = [tensor for member in reader.members for tensor in member.inputs]
    if reader.op != "CONV_2D" or reader.inputs[0] is not between or reads.count(between) > 1:
        return False
    weights = reader.input(1)
    return (
        weights.shape[1:] == (1, 1, channels)
        and reader.params_as(WindowParams).stride == (1, 1)
        and not reader.fused_padding
        and weights.data is not None
        and schedule.has_own_cache
        and 0 < 4 * channels * schedule.tile_rows <= target.limits.private_bytes
        and weights.data.nbytes <= MOST_WEIGHT_BYTES
        # These two save far more, and need the whole of their input.
        and not may_quantize(target, between, weights, channels, weights.shape[0])
        and not is_sparse(target, weights, batch * height * width)
        and typical(width) >= (NARROWEST if is_fixed(width) else NARROWEST_FREE)
        and typical(batch * height) >= LINES_PER_WORKER * schedule.workers
    )
