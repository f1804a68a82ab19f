"""Recognises a subgraph that an earlier interpreter had, so that it need not be read again."""

import ctypes
import hashlib
from collections.abc import Sequence
from ctypes import c_int
from typing import NamedTuple

import numpy as np

from delegate.graph import Node, Tensor
from delegate.graph.codes import BUILTIN_OPS, name_of
from delegate.graph.control import Calling
from delegate.graph.tensor import changed
from delegate.partition.resources import VARIABLE_OPS
from delegate.runtime import reuse
from delegate.runtime.reuse import Known
from delegate.tflite import capi
from delegate.tflite.layouts import layout_of
from delegate.tflite.reader import Reader, read_tensors
from delegate.tflite.subgraph import Subgraph

# A packed copy and the activations have to fit beside the constants.
MOST_CONSTANT_BYTES = reuse.MOST_BYTES // 3
HEAD_BYTES = 16  # of each constant, which tell most retrained models apart


class _Outline(NamedTuple):
    digest: bytes  # of all that a `Reader` reads, but for the constants' contents
    constants: dict[int, "ctypes.Array[ctypes.c_char]"]


def recognised(subgraph: Subgraph, reader: Reader) -> tuple[Sequence[Node], Known]:
    """A subgraph's nodes, which may be those of an earlier interpreter, and its record."""
    if (outline := _outline(subgraph)) is None:
        return reader.nodes(subgraph), Known()
    known = reuse.offered(outline.digest)
    if known.nodes:
        # Of Python's ways to compare buffers, this is the one that calls memcmp.
        if all(copy.startswith(outline.constants[at]) for at, copy in known.constants.items()):
            return known.nodes, known
        reuse.forget(outline.digest)
        known = reuse.offered(outline.digest)
    if not known.is_worth_keeping:
        return reader.nodes(subgraph), known
    copies = {index: memory.raw for index, memory in outline.constants.items()}
    tensors = [  # a sparse one has been expanded into memory of its own
        each if subgraph.tensor(each.index).sparsity else _over(each, copies.get(each.index, b""))
        for each in read_tensors(subgraph)
    ]
    known.keep(nodes := reader.nodes(subgraph, tensors), copies)
    return nodes, known


def _over(tensor: Tensor, copy: bytes) -> Tensor:
    """The tensor, with its data in a copy of its memory."""
    if (data := tensor.data) is None:
        return tensor
    return changed(tensor, data=np.frombuffer(copy, data.dtype, data.size).reshape(data.shape))


def _outline(subgraph: Subgraph) -> _Outline | None:
    """A subgraph's outline, or None if it is too large to keep, or is not all in one place."""
    facts: list[object] = []
    arrays: list[int | None] = []
    constants, room = {}, MOST_CONSTANT_BYTES
    for index in range(subgraph.tensor_count):
        raw = subgraph.tensor(index)
        facts += raw.type, raw.allocation_type, raw.is_variable, raw.quantization_type
        arrays += raw.dims, raw.dims_signature
        if raw.delegate:
            return None
        if raw.sparsity:
            sparsity = capi.Sparsity.from_address(raw.sparsity)
            levels = sparsity.levels[: sparsity.level_count]
            facts.append([(level.is_sparse, level.dense_size) for level in levels])
            arrays += sparsity.traversal_order, sparsity.block_map
            arrays += (x for y in levels if y.is_sparse for x in (y.segments, y.indices))
        if raw.quantization_type and raw.quantization:
            if raw.quantization_type != capi.AFFINE_QUANTIZATION:
                return None
            affine = capi.AffineQuantization.from_address(raw.quantization)
            facts.append([affine.axis])
            arrays += affine.scales, affine.zero_points
        if raw.allocation_type == capi.CONSTANT_ALLOCATION and raw.data:
            constants[index] = memory = (ctypes.c_char * raw.bytes).from_address(raw.data)
            facts.append((raw.bytes, memory[:HEAD_BYTES]))
            if (room := room - raw.bytes) < 0:
                return None
    plan = subgraph.execution_plan()
    for index in plan:
        if (options := _options(*(pair := subgraph.node(index)))) is None:
            return None
        facts.append(options)
        arrays += pair[0].inputs, pair[0].outputs, pair[0].intermediates
    facts += plan, subgraph.preview(plan, {})  # which shows the subgraph's outputs
    contents = b"".join(map(_content, arrays))
    return _Outline(hashlib.sha256(repr(facts).encode() + contents).digest(), constants)


def _options(node: capi.Node, registration: capi.Registration) -> object | None:
    """A node's op and parameters, or None if they do not say all that it does."""
    op, version = name_of(registration.builtin_code, BUILTIN_OPS), registration.version
    if op == "CUSTOM":
        size = node.custom_data_size if node.custom_data else 0
        return op, version, registration.custom_name, ctypes.string_at(node.custom_data, size)
    layout = layout_of(op)
    if op in ("DELEGATE", *VARIABLE_OPS) or (layout and issubclass(layout.family, Calling)):
        return None
    return op, version, layout and node.builtin_data and [*layout.read(node.builtin_data).values()]


def _content(address: int | None) -> bytes:
    """The bytes of a TfLiteIntArray or a TfLiteFloatArray, with its count."""
    if not address:
        return bytes(4)
    return ctypes.string_at(address, 4 + 4 * c_int.from_address(address).value)
