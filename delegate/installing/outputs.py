"""Makes a model's inner tensors into outputs, which every kernel and delegate keeps readable."""

import struct
from collections.abc import Collection

from delegate.measuring.tables import Table

TensorId = tuple[int, int]  # a tensor's index, and its subgraph's

LARGEST_MODEL = 2**31 - 2**24  # a FlatBuffer's offsets reach no further than 2 GiB

# Slots of the schema's Model, SubGraph, Operator and Tensor.
SUBGRAPHS = 2
TENSORS, INPUTS, OUTPUTS, OPERATORS = range(4)
OPERANDS, RESULTS = 1, 2
TYPE, IS_VARIABLE = 1, 5
HANDLE_TYPES = (13, 14)  # RESOURCE and VARIANT


def inner_tensors(content: bytes, subgraphs: Collection[int]) -> dict[TensorId, bool]:
    """The tensors that those subgraphs compute on the way, and whether each can be an output.

    One that follows from constants cannot, as XNNPACK would leave it unwritten.
    """
    found, can_grow = dict[TensorId, bool](), len(content) <= LARGEST_MODEL
    for number, graph in enumerate(Table(content).tables(SUBGRAPHS)):
        if number not in subgraphs or not _indices(graph, OUTPUTS):
            continue
        tensors, io = graph.tables(TENSORS), {*_indices(graph, INPUTS), *_indices(graph, OUTPUTS)}
        state = {index for index, tensor in enumerate(tensors) if _is_state(tensor)}
        varying = {*_indices(graph, INPUTS), *state}
        for node in graph.tables(OPERATORS):
            results = set(_indices(node, RESULTS))
            if varies := not varying.isdisjoint(_indices(node, OPERANDS)):
                varying |= results
            found |= {(index, number): varies and can_grow for index in results - io - state}
    return found


def with_outputs(content: bytes, tensors: Collection[TensorId]) -> bytes:
    """The model with those tensors after each subgraph's own outputs.

    The longer lists go at the end of the file, so nothing else moves.
    """
    if not tensors:
        return content
    edited, graphs = bytearray(content), Table(content).tables(SUBGRAPHS)
    for number in sorted({subgraph for _, subgraph in tensors}):
        added = sorted(index for index, subgraph in tensors if subgraph == number)
        outputs = [*_indices(graphs[number], OUTPUTS), *added]
        field = graphs[number].position(OUTPUTS)
        edited += bytes(-len(edited) % 4)
        struct.pack_into("<I", edited, field, len(edited) - field)
        edited += struct.pack(f"<I{len(outputs)}i", len(outputs), *outputs)
    return bytes(edited)


def _indices(table: Table, slot: int) -> list[int]:
    return table.vector(slot, "<i4").tolist()


def _is_state(tensor: Table) -> bool:
    return tensor.scalar(TYPE, "i1") in HANDLE_TYPES or bool(tensor.scalar(IS_VARIABLE, "u1"))
