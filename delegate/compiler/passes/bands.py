"""Runs an inverted bottleneck a band of rows at a time, if its wide tensor would leave the cache.

Such a block has a pointwise expansion, a depthwise layer and a pointwise projection. The expansion
is repeated for the rows that two bands' windows share, so a block that fits the cache stays whole.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from delegate.compiler.passes.rewriter import Rewriter
from delegate.graph import Graph, Node, Tensor
from delegate.graph.params import AxisParams, Padding, WindowParams
from delegate.kernels.window import WindowAxis
from delegate.lowering.storage import stored_bytes
from delegate.ops.base import window_axes
from delegate.sizes import ceil_div
from delegate.symbolic import is_fixed
from delegate.targets.target import Target

BAND_BYTES = 2 << 20  # of the wide tensor
CACHED_BYTES = 12 << 20  # up to which a wide tensor was found to cost no time
MOST_BANDS = 64  # each of which takes time to compile
ROWS_PER_SHARED = 8  # that a band has, at least, for each that its neighbour computes again

Block = tuple[Node, Node, Node]


def split_into_bands(graph: Graph, target: Target) -> Graph:
    if not (target.schedule.has_own_cache and target.schedule.cheap_launches):
        return graph
    view, replaced = Rewriter(graph), dict[Node, list[Node]]()
    makers = {node.result: node for node in graph.nodes if node.outputs}
    for node in (each for each in graph.nodes if each.op == "DEPTHWISE_CONV_2D"):
        first, last = makers.get(node.input(0)), view.only_reader(node.result)
        if not (first and last and view.only_reader(first.result)) or first in replaced:
            continue
        if rows := _band_rows(block := (first, node, last)):
            replaced |= {first: [], node: [], last: list(_in_bands(block, rows))}
    return replace(graph, nodes=tuple(x for y in graph.nodes for x in replaced.get(y, [y])))


def _axes(depthwise: Node) -> list[WindowAxis]:
    return window_axes(depthwise, depthwise.input(0).shape[1:3], depthwise.input(1).shape[1:3])


def _is_pointwise(node: Node) -> bool:
    if node.op != "CONV_2D" or node.fused_padding:
        return False
    return node.input(1).shape[1:3] == node.params_as(WindowParams).stride == (1, 1)


def _band_rows(block: Block) -> int:
    """How many of the output's rows a band is to have, or 0 if the block stays whole."""
    expansion, depthwise, projection = block
    wide = expansion.result
    if not (is_fixed(*wide.shape) and stored_bytes(wide) > CACHED_BYTES):
        return 0
    (down, _), (batch, height, *_) = _axes(depthwise), wide.shape
    reach, others = (down.taps - 1) * down.dilation + 1, list(map(_other_inputs, block))
    is_plain = (
        all(map(_is_pointwise, (expansion, projection)))
        and projection.input(0) is depthwise.result
        and 2 * expansion.input(0).size <= wide.size
        and max(down.margins) < reach  # or a band might read no row at all
        and all(x.data is not None for node in block for x in node.present_inputs[1:])
        and not any(x in (wide, depthwise.result) for each in others for x in each)
        and all(_can_cut(node, x) for node, each in zip(block, others, strict=True) for x in each)
    )
    if not is_plain:
        return 0
    fitting = BAND_BYTES * batch * height // stored_bytes(wide)
    rows = ceil_div(max(fitting, (reach - down.stride) * ROWS_PER_SHARED, 1), down.stride)
    bands = min(ceil_div(down.outputs, rows), MOST_BANDS // batch)
    return ceil_div(down.outputs, bands) if batch * bands > 1 else 0


def _other_inputs(node: Node) -> list[Tensor]:
    """What a node's epilogue reads from outside it."""
    made = {member.output for member in node.members}
    return [x for member in node.epilogue for x in member.present_inputs if x not in made]


def _can_cut(node: Node, tensor: Tensor) -> bool:
    """Whether a tensor is the same for every pixel, or else has the node's own pixels."""
    is_image = tensor.data is None and tensor.shape == node.output.shape
    return is_image or tensor.size == (tensor.shape or (1,))[-1]


def _in_bands(block: Block, rows: int) -> Iterator[Node]:
    expansion, depthwise, projection = block
    (down, across), result, parts = _axes(depthwise), projection.result, list[Tensor]()
    valid = replace(depthwise.params_as(WindowParams), padding=Padding.VALID)
    for image, first in np.ndindex(result.shape[0], ceil_div(down.outputs, rows)):
        band = range(first * rows, min((first + 1) * rows, down.outputs))
        start, end = down.source(band[0], 0), down.source(band[-1], down.taps - 1) + 1
        read = range(max(start, 0), min(end, down.size))
        margins = (read.start - start, end - read.stop), across.margins
        padded = replace(depthwise, params=valid, fused_padding=margins)
        cuts: dict[Tensor, Tensor] = {}
        for node, own in ((expansion, read), (padded, band), (projection, band)):
            images = [x for x in _other_inputs(node) if x.shape == node.output.shape]
            for tensor in [node.input(0)] * (node is expansion) + images:
                yield (cut := _cut(node, tensor, image, own))
                cuts[tensor] = cut.output
            for member in node.members:
                cuts[member.output] = member.output.with_shape(
                    (1, len(own), *member.output.shape[2:])
                )
            members = [replace(x.reading(cuts), outputs=(cuts[x.output],)) for x in node.members]
            yield replace(members[0], epilogue=tuple(members[1:]))
        parts.append(cuts[result])
    batch, height, *rest = result.shape
    whole = result.with_shape((1, batch * height, *rest)) if batch > 1 else result
    yield Node(projection.index, "CONCATENATION", tuple(parts), (whole,), AxisParams(1))
    if whole is not result:
        yield Node(projection.index, "RESHAPE", (whole, _integers(*result.shape)), (result,))


def _cut(reader: Node, tensor: Tensor, image: int, rows: range) -> Node:
    shape = 1, len(rows), *tensor.shape[2:]
    inputs = tensor, _integers(image, rows.start, 0, 0), _integers(*shape)
    return Node(reader.index, "SLICE", inputs, (tensor.with_shape(shape),))


def _integers(*numbers: int) -> Tensor:
    return Tensor.constant(np.array(numbers, np.int32))
