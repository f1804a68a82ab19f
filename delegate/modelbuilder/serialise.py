"""Encodes a model in TFLite's FlatBuffers schema. Tables are {slot: field}, in schema order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import flatbuffers
import numpy as np

from delegate.graph import Array, Node, Tensor
from delegate.graph.codes import BUILTIN_OPS, FILE_TYPES
from delegate.graph.params import Params
from delegate.tflite.layouts import (
    BUILTIN_LAYOUTS,
    CUSTOM_LAYOUTS,
    Fields,
    SecondUnion,
    StructLayout,
)

SCHEMA_VERSION = 3
BUFFER_ALIGNMENT = 16
LAST_ONE_BYTE_CODE = 127
INT32_VECTOR = np.uint8(1)  # in the SparseIndexVector union
BLOCKWISE = np.uint8(2)  # in the QuantizationDetails union

Table = dict[int, Any]


@dataclass(repr=False, eq=False)
class FileParams(Params):
    """A node's parameters as a file has them, which may make no sense."""

    fields: Fields
    version: int = 1
    options: bytes | None = None  # a custom op's raw bytes, in place of the fields


@dataclass(eq=False)
class FileSubgraph:
    index: int
    tensors: list[Tensor] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    sparse_blocks: dict[Tensor, int] = field(default_factory=dict)
    names: dict[Tensor, str] = field(default_factory=dict)
    signature: str | None = None


@dataclass(frozen=True)
class _AlignedBytes:
    content: bytes


def serialise(subgraphs: Sequence[FileSubgraph], metadata: Mapping[str, bytes]) -> bytes:
    codes: dict[tuple[str, int], int] = {}
    buffers: list[Table] = [{}]  # the first is by convention empty
    tables = [
        {
            0: _tensors(graph, buffers),
            1: _indices(graph.inputs),
            2: _indices(graph.outputs),
            3: [_operator(node, codes) for node in graph.nodes],
        }
        for graph in subgraphs
    ]
    model = {
        0: np.uint32(SCHEMA_VERSION),
        1: [_operator_code(*key) for key in codes],
        2: tables,
        4: [*buffers, *({0: _AlignedBytes(content)} for content in metadata.values())],
        6: [{0: name, 1: np.uint32(at)} for at, name in enumerate(metadata, len(buffers))],
        7: [_signature(graph) for graph in subgraphs if graph.signature],
    }
    return encode(model, b"TFL3")


def encode(root: Table, identifier: bytes) -> bytes:
    builder = flatbuffers.Builder(1024)
    builder.Finish(_write(builder, root), file_identifier=identifier)
    return bytes(builder.Output())


def _indices(tensors: Sequence[Tensor | None]) -> Array:
    return np.array([tensor.index if tensor else -1 for tensor in tensors], np.int32)


def _tensors(graph: FileSubgraph, buffers: list[Table]) -> list[Table]:
    """The tables of a subgraph's tensors.

    The scales of blocks are tensors too, which follow the subgraph's own.
    """
    tables = [_tensor(each, graph, buffers) for each in graph.tensors]
    for position, tensor in enumerate(graph.tensors):
        if blocks := tensor.blocks:
            details = {0: np.int32(len(tables)), 1: np.int32(-1), 2: np.int32(blocks.size)}
            tables[position][4] = {4: BLOCKWISE, 5: details}
            tables.append(_tensor(Tensor.constant(blocks.scales), graph, buffers))
    return tables


def _tensor(tensor: Tensor, graph: FileSubgraph, buffers: list[Table]) -> Table:
    table: Table = {
        0: np.array(tensor.shape, np.int32),
        1: np.int8(FILE_TYPES.index(tensor.dtype)),
        3: graph.names.get(tensor, f"tensor{tensor.index}"),
        5: np.bool_(tensor.is_variable),
    }
    if quantization := tensor.quantization:
        table[4] = {
            2: np.array(quantization.scales, np.float32),
            3: np.array(quantization.zero_points, np.int64),
            6: np.int32(quantization.axis),
        }
    if tensor.has_unknown_size:
        table[7] = np.full(tensor.rank, -1, np.int32)
    if (data := tensor.data) is not None:
        if sparse_block := graph.sparse_blocks.get(tensor):
            data, table[6] = _compress(data, sparse_block)
        table[2] = np.uint32(len(buffers))
        buffers.append({0: _AlignedBytes(data.tobytes())})
    return table


def _compress(data: Array, block: int) -> tuple[Array, Table]:
    """The stored values, and the SparsityParameters of a tensor whose last axis is sparse."""
    runs = data.reshape(-1, data.shape[-1] // block, block)
    kept = runs.any(axis=2)
    segments = np.concatenate([[0], np.cumsum(kept.sum(axis=1))]).astype(np.int32)
    indices = np.nonzero(kept)[1].astype(np.int32)
    levels: list[Table] = [{1: np.int32(extent)} for extent in data.shape[:-1]]
    levels.append(
        {0: np.int8(1), 2: INT32_VECTOR, 3: {0: segments}, 4: INT32_VECTOR, 5: {0: indices}}
    )
    blocked = [data.ndim - 1] if block > 1 else []
    levels += [{1: np.int32(block)} for _ in blocked]
    order = np.arange(len(levels), dtype=np.int32)
    return runs[kept], {0: order, 1: np.array(blocked, np.int32), 2: levels}


def _operator_code(op: str, version: int) -> Table:
    code = BUILTIN_OPS.index(op if op in BUILTIN_OPS else "CUSTOM")
    table = {0: np.int8(min(code, LAST_ONE_BYTE_CODE)), 2: np.int32(version), 3: np.int32(code)}
    return table if op in BUILTIN_OPS else {**table, 1: op}


def _operator(node: Node, codes: dict[tuple[str, int], int]) -> Table:
    params = node.params_as(FileParams)
    code = codes.setdefault((node.op, params.version), len(codes))
    table: Table = {0: np.uint32(code), 1: _indices(node.inputs), 2: _indices(node.outputs)}
    if params.options is not None:
        table[5] = _AlignedBytes(params.options)
    elif layout := CUSTOM_LAYOUTS.get(node.op):
        table[5] = _AlignedBytes(layout.encode(params.fields))
    elif layout := BUILTIN_LAYOUTS.get(node.op):
        slot = 11 if isinstance(layout.tag, SecondUnion) else 3
        table[slot], table[slot + 1] = np.uint8(layout.tag), _as_table(params.fields, layout)
    if node.intermediates:
        table[8] = _indices(node.intermediates)
    return table


def _as_table(fields: Fields, layout: StructLayout) -> Table:
    table: Table = {}
    for name, kind in layout.fields.items():
        value = fields[name]
        value = kind.file_names.index(value) if kind.file_names else value
        if kind.file_type == "string":
            table[layout.slots[name]] = value or ""
        else:
            table[layout.slots[name]] = np.array(value, kind.file_type)[()]
    return table


def _signature(graph: FileSubgraph) -> Table:
    def named(prefix: str, tensors: Sequence[Tensor]) -> list[Table]:
        names = (graph.names.get(each, f"{prefix}{i}") for i, each in enumerate(tensors))
        return [{0: name, 1: np.uint32(x.index)} for name, x in zip(names, tensors, strict=True)]

    inputs, outputs = named("input", graph.inputs), named("output", graph.outputs)
    return {0: inputs, 1: outputs, 2: graph.signature, 4: np.uint32(graph.index)}


def _write(builder: Any, value: Any) -> int:
    """Writes anything but a scalar, and returns its offset."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, _AlignedBytes):
        builder.Prep(BUFFER_ALIGNMENT, len(value.content))
        return builder.CreateByteVector(value.content)
    if isinstance(value, list):
        offsets = [_write(builder, item) for item in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    scalars = {slot: item for slot, item in value.items() if isinstance(item, np.generic)}
    children = {slot: _write(builder, item) for slot, item in value.items() if slot not in scalars}
    builder.StartObject(max(value, default=-1) + 1)
    for slot, offset in children.items():
        builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
    for slot, item in scalars.items():
        getattr(builder, f"Prepend{item.dtype.name.capitalize()}Slot")(slot, item.item(), None)
    return builder.EndObject()
