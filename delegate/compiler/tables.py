"""Lets a processor read embedding tables where they lie, with no hashing and no copy."""

from collections.abc import Callable
from dataclasses import replace

from delegate.graph import Array, Graph, Tensor
from delegate.lowering.storage import stored_bytes

SMALLEST = 1 << 20  # bytes
TABLE_POSITIONS = {"GATHER": 0, "EMBEDDING_LOOKUP": 1}


def with_tables_as_inputs(
    graph: Graph, is_at_hand: Callable[[Array], bool] = lambda table: True
) -> tuple[Graph, list[Array]]:
    """Makes the large tables that the caller has a graph's last inputs, and gives their values."""
    inputs: dict[Tensor, Tensor] = {}
    nodes, arrays = list(graph.nodes), list[Array]()
    for number, node in enumerate(nodes):
        table = node.input(TABLE_POSITIONS[node.op]) if node.op in TABLE_POSITIONS else None
        if table is None or (data := table.data) is None or node.inputs.count(table) > 1:
            continue
        is_large = SMALLEST <= data.nbytes == stored_bytes(table)
        if is_large and data.flags.c_contiguous and is_at_hand(data):
            if table not in inputs:
                inputs[table] = replace(table, data=None)
                arrays.append(data)
            nodes[number] = node.reading(inputs)
    return replace(graph, nodes=tuple(nodes), inputs=(*graph.inputs, *inputs.values())), arrays
