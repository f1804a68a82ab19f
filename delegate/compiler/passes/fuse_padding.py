"""Moves zero padding into the kernels that read it."""

from dataclasses import replace

from delegate import ops
from delegate.graph import Graph, Node, Tensor, consumers_of
from delegate.symbolic import is_fixed


def fuse_padding(graph: Graph) -> Graph:
    """Makes the padding around an image part of the convolutions' own."""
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
            node = node.reading({pad.output: pad.input(0)})
            node = replace(node, fused_padding=((top, bottom), (left, right)))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _is_zero_padding(node: Node) -> bool:
    return node.op == "PAD" and not node.optional(2)


def pads_channels(node: Node) -> bool:
    return _is_zero_padding(node) and not any(node.integers(1)[:-1])


def _pads_only_the_image(node: Node) -> bool:
    if not _is_zero_padding(node) or node.output.rank != 4:
        return False
    amounts = node.integers(1)
    return not any(amounts[:2] + amounts[6:])


def _can_absorb(node: Node, padded: Tensor) -> bool:
    return node.op in ("CONV_2D", "DEPTHWISE_CONV_2D") and padded not in node.inputs[1:]


def fuse_channel_padding(graph: Graph) -> Graph:
    """Turns zero channels added only for a residual sum into a masked load in its epilogue."""
    consumers, outputs = consumers_of(graph.nodes), set(graph.outputs)
    replaced: dict[Node, Node | None] = {}
    for pad in graph.nodes:
        if pads_channels(pad) and pad.output not in outputs:
            readers = consumers[pad.output]
            reader = replaced.get(readers[0], readers[0]) if len(readers) == 1 else None
            if reader and _can_load_padded(reader, pad):
                replaced |= {
                    pad: None,
                    readers[0]: replace(reader, epilogue=(pad, *reader.epilogue)),
                }
    nodes = (replaced.get(node, node) for node in graph.nodes)
    return replace(graph, nodes=tuple(filter(None, nodes)))


def _can_load_padded(node: Node, pad: Node) -> bool:
    return (
        ops.lookup(node).fusion is ops.Fusion.BY_PIXEL
        and pad.output not in node.inputs
        and pad.output.shape == node.output.shape
        and is_fixed(*pad.output.shape[-1:], *pad.input(0).shape[-1:])
        and pad.output.shape[-1:] > (2,)  # narrower results are stored several pixels at once
        and pad.input(0).size != 0
        and not pad.epilogue
    )
