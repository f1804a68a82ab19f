"""Passes that store a result where it ends up: in a concatenation, or over an old tensor."""

import math
from dataclasses import replace

from delegate import ops
from delegate.compiler.passes.fuse_epilogues import bindings_needed
from delegate.compiler.passes.rewriter import RESHAPES
from delegate.graph import Destination, Graph, Node, Tensor, consumers_of
from delegate.graph.params import AxisParams
from delegate.lowering import numerics
from delegate.ops.movement.base import Strided
from delegate.ops.movement.windows import Update


def fuse_concatenation(graph: Graph, bindings: int) -> Graph:
    """Lets the nodes that make a concatenation's parts store them in its output."""
    consumers, outputs = consumers_of(graph.nodes), set(graph.outputs)
    makers = {node.result: node for node in graph.nodes if len(node.outputs) == 1}
    replaced: dict[Node, Node | None] = {}

    def chain_to(tensor: Tensor) -> list[Node]:
        """The node that makes a tensor for one reader alone, and the reshapes that follow it."""
        maker = makers.get(tensor)
        if maker is None or tensor in outputs or len(consumers[tensor]) > 1:
            return []
        if maker.op not in RESHAPES:
            return [maker]
        earlier = chain_to(maker.input(0))
        return [*earlier, maker] if earlier else []

    for join in (node for node in graph.nodes if node.op == "CONCATENATION" and not node.epilogue):
        whole, offset, in_place = join.output, 0, []
        for part in join.present_inputs:
            axis = join.params_as(AxisParams).axis
            runs = (math.prod(each.shape[axis:]) for each in (part, whole))
            within = Destination(whole, offset, *runs)
            chain = chain_to(part) if join.inputs.count(part) == 1 else []
            if chain and _can_store(chain[0], within) and bindings_needed(chain[0]) <= bindings:
                replaced |= dict.fromkeys(chain) | {chain[0]: replace(chain[0], destination=within)}
                in_place.append(part)
            offset += within.run
        replaced[join] = replace(join, inputs_in_place=tuple(in_place))
    nodes = (replaced.get(node, node) for node in graph.nodes)
    return replace(graph, nodes=tuple(filter(None, nodes)))


def _can_store(maker: Node, within: Destination) -> bool:
    fusion, result = ops.lookup(maker).fusion, maker.result
    if numerics.quantization_of(result) != numerics.quantization_of(within.tensor):
        return False
    if maker.op == "CONCATENATION" or fusion is ops.Fusion.NONE or not result.size:
        return False
    # No vector may cross from one run to the next.
    return within.run == result.size or (
        fusion is ops.Fusion.BY_PIXEL and within.run % result.shape[-1] == 0
    )


def updated_inputs(graph: Graph) -> tuple[Tensor, ...]:
    """The inputs, such as a KV cache, that are only there to be outputs with a window replaced.

    Such an input and its output can share a place. If the caller has one buffer for both, nothing
    but the window is then written, and running the call twice does no harm.
    """
    consumers, outputs = consumers_of(graph.nodes), set(graph.outputs)
    updates = (x for x in graph.nodes if isinstance(ops.lookup(x), Update) and x.output in outputs)
    sources = {x.input(0) for x in updates if consumers[x.input(0)] == [x]}
    return tuple(each for each in graph.inputs if each in sources)


def update_in_place(graph: Graph) -> Graph:
    """Lets an update write just its window, where nothing needs the old tensor afterwards."""
    free, consumers, nodes = set(graph.overwritable), consumers_of(graph.nodes), []
    for node in graph.nodes:
        if isinstance(ops.lookup(node), Update) and (source := node.input(0)) in free:
            *earlier, last = consumers[source]
            alone = last is node and node.inputs.count(source) == 1 and source not in graph.outputs
            if alone and not any(_may_alias(reader, source) for reader in earlier):
                free.add(node.output)
                nodes.append(replace(node, in_place=True))
                continue
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _may_alias(reader: Node, source: Tensor) -> bool:
    """Whether a reader's result could be the source's own memory, and be read later."""
    whole = any(output.size == source.size for output in reader.outputs)
    return whole and isinstance(ops.lookup(reader), Strided)
