"""Lets a processor read embedding tables where they lie, with no hashing and no copy."""

from dataclasses import replace

from delegate.graph import Array, Graph, Tensor
from delegate.lowering.storage import stored_bytes

SMALLEST = 1 << 20  # bytes
TABLE_POSITIONS = {"GATHER": 0, "EMBEDDING_LOOKUP": 1}


def with_tables_as_inputs(graph: Graph) -> tuple[Graph, list[Array]]:
    """Makes a graph's large tables its last inputs, and returns it with their values."""
    inputs: dict[Tensor, Tensor] = {}
    nodes, arrays = list(graph.nodes), list[Array]()
    for number, node in enumerate(nodes):
        table = node.input(TABLE_POSITIONS[node.op]) if node.op in TABLE_POSITIONS else None
        if table is None or (data := table.data) is None or node.inputs.count(table) > 1:
            continue
        if SMALLEST <= data.nbytes == stored_bytes(table) and data.flags.c_contiguous:
            if table not in inputs:
                inputs[table] = replace(table, data=None)
                arrays.append(data)
            nodes[number] = node.reading(inputs)
    return replace(graph, nodes=tuple(nodes), inputs=(*graph.inputs, *inputs.values())), arrays
