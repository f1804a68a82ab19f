"""Moves zero padding of an image into the convolutions that read it."""

from dataclasses import replace

from delegate import numerics
from delegate.graph import Graph, Node, Tensor, consumers_of


def fuse_padding(graph: Graph) -> Graph:
    consumers = consumers_of(graph.nodes)
    fused: dict[Tensor, Node] = {}
    nodes = []
    for node in graph.nodes:
        if _pads_only_the_image(node) and node.output not in graph.outputs:
            if all(_can_absorb(consumer, node.output) for consumer in consumers[node.output]):
                fused[node.output] = node
                continue
        elif node.inputs and node.inputs[0] in fused:
            pad = fused[node.input(0)]
            _, _, top, bottom, left, right, _, _ = pad.integers(1)
            params = {**node.params, "extra_padding": ((top, bottom), (left, right))}
            node = replace(node.reading({pad.output: pad.input(0)}), params=params)
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _pads_only_the_image(node: Node) -> bool:
    if node.op != "PAD" or node.output.rank != 4 or node.optional(2):
        return False
    source, amounts = node.input(0), node.integers(1)
    same_scale = numerics.quantization_of(source) == numerics.quantization_of(node.output)
    return same_scale and not any(amounts[:2] + amounts[6:])


def _can_absorb(node: Node, padded: Tensor) -> bool:
    return node.op in ("CONV_2D", "DEPTHWISE_CONV_2D") and padded not in node.inputs[1:]
