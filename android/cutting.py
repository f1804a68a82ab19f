"""Cuts the nodes that we leave out of a model, as a device has no stock kernels to run them."""

from collections.abc import Collection, Sequence
from typing import Any

from delegate.graph import Array
from delegate.measuring import editing, interpreters


def without(
    content: bytes, left: Collection[int], inputs: Sequence[Array]
) -> tuple[bytes, list[Array]]:
    """A model less some nodes of its main graph, and its inputs.

    What those nodes give becomes an input, with the stock interpreter's values for it. What they
    take from the other nodes becomes an output.
    """
    model = editing.unpacked(content)
    graph, model.signatureDefs = model.subgraphs[0], None
    gone = [node for at, node in enumerate(graph.operators) if at in left]
    kept = [node for at, node in enumerate(graph.operators) if at not in left]
    read, written = _tensors(kept, "inputs"), _tensors(kept, "outputs")
    given = [x for x in _tensors(gone, "outputs") if x in read]
    wanted = dict.fromkeys([*graph.outputs, *_tensors(gone, "inputs")])
    graph.outputs = [*given, *graph.outputs]
    values = interpreters.infer(interpreters.load(editing.packed(model)), inputs)[: len(given)]
    for index, value in zip(given, values, strict=True):
        graph.tensors[index].shape, graph.tensors[index].shapeSignature = list(value.shape), None
    graph.operators, graph.inputs = kept, [*graph.inputs, *given]
    graph.outputs = [x for x in wanted if x in written]
    return editing.packed(model), [*inputs, *values]


def _tensors(nodes: Sequence[Any], side: str) -> dict[int, None]:
    lists = (getattr(node, side) for node in nodes)
    return dict.fromkeys(int(index) for each in lists if each is not None for index in each)
