"""Cuts the nodes that we leave out of a model, as a device has no stock kernels to run them."""

from collections.abc import Collection, Sequence
from typing import Any

import flatbuffers
from ai_edge_litert import schema_py_generated as schema

from delegate.graph import Array
from delegate.measuring import interpreters


def without(
    content: bytes, left: Collection[int], inputs: Sequence[Array]
) -> tuple[bytes, list[Array]]:
    """A model less some nodes of its main graph, and its inputs.

    What those nodes give becomes an input, with the stock interpreter's values for it. What they
    take from the other nodes becomes an output.
    """
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    graph, model.signatureDefs = model.subgraphs[0], None
    gone = [node for at, node in enumerate(graph.operators) if at in left]
    kept = [node for at, node in enumerate(graph.operators) if at not in left]
    given = [x for x in _tensors(gone, "outputs") if x in _tensors(kept, "inputs")]
    wanted = dict.fromkeys([*graph.outputs, *_tensors(gone, "inputs")])
    graph.outputs = [*given, *graph.outputs]
    values = interpreters.infer(interpreters.load(_packed(model)), inputs)[: len(given)]
    for index, value in zip(given, values, strict=True):
        graph.tensors[index].shape, graph.tensors[index].shapeSignature = list(value.shape), None
    graph.operators, graph.inputs = kept, [*graph.inputs, *given]
    graph.outputs = [x for x in wanted if x in _tensors(kept, "outputs")]
    return _packed(model), [*inputs, *values]


def _tensors(nodes: Sequence[Any], side: str) -> dict[int, None]:
    lists = (getattr(node, side) for node in nodes)
    return dict.fromkeys(int(index) for each in lists if each is not None for index in each)


def _packed(model: Any) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
