"""Reads a subgraph's nodes into our graph. The interpreter has not validated them yet."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace

from delegate.errors import ModelError, require
from delegate.graph import Graph, Node, Tensor
from delegate.graph.codes import BUILTIN_OPS, name_of
from delegate.graph.control import INTERNAL_OPS, Calling, CombiningParams
from delegate.graph.params import StridedSliceParams
from delegate.process import interrupts
from delegate.tflite import capi
from delegate.tflite.layouts import Fields, StructLayout, layout_of
from delegate.tflite.siblings import Siblings
from delegate.tflite.subgraph import Subgraph
from delegate.tflite.tensors import read_tensor

SLICE_OFFSET_VERSION = 8
MAX_NESTING = 16
DELEGATE_NAME = b"GpuDelegate"
PRESERVING = "the interpreter preserves all tensors, so it has to run each subgraph itself"


class Reader:
    """Reads a model's subgraphs, each of them once.

    Constants are views of the model's own memory.
    """

    def __init__(self, siblings: Siblings, preserves_all: bool) -> None:
        self._siblings, self._preserves_all = siblings, preserves_all
        self._graphs: dict[int, Graph] = {}
        self._reading: list[int] = []

    def nodes(self, subgraph: Subgraph, tensors: list[Tensor] | None = None) -> list[Node]:
        """A subgraph's nodes in running order, each with the subgraphs that it runs."""
        return self._nodes(subgraph, subgraph.execution_plan(), tensors or read_tensors(subgraph))

    def graph(self, index: int) -> Graph:
        """Reads any of the model's subgraphs. Raises ModelError if it cannot be read."""
        require(not self._preserves_all, PRESERVING)
        if index not in self._graphs:
            require(index not in self._reading, "it runs a subgraph that runs itself")
            require(len(self._reading) < MAX_NESTING, f"its calls nest over {MAX_NESTING} deep")
            self._reading.append(index)
            try:
                self._graphs[index] = self._read_graph(index)
            finally:
                self._reading.pop()
        return self._graphs[index]

    def _read_graph(self, index: int) -> Graph:
        with self._siblings.open(index) as subgraph:
            tensors, io = read_tensors(subgraph), self._siblings.io_indices(subgraph)
            nodes = self._nodes(subgraph, _undelegated_plan(subgraph), tensors)
        inputs, outputs = (tuple(tensors[at] for at in each) for each in io)
        return Graph(tuple(nodes), inputs, outputs, subgraph.address)

    def _nodes(self, subgraph: Subgraph, plan: Sequence[int], tensors: list[Tensor]) -> list[Node]:
        return [self._with_bodies(_read_node(subgraph, index, tensors)) for index in plan]

    def _with_bodies(self, node: Node) -> Node:
        if not isinstance(node.params, Calling):
            return node
        try:
            node = replace(node, bodies=tuple(map(self.graph, node.params.subgraphs)))
        except ModelError as error:
            interrupts.reraise(error)
            return replace(node, fault=str(error))
        if isinstance(node.params, CombiningParams):
            combiner = " ".join(each.op for each in node.bodies[0].nodes) or None
            return replace(node, params=replace(node.params, combiner=combiner))
        return node


def read_tensors(subgraph: Subgraph) -> list[Tensor]:
    return [read_tensor(subgraph, index) for index in range(subgraph.tensor_count)]


def _undelegated_plan(subgraph: Subgraph) -> Sequence[int]:
    """The indices of a subgraph's nodes, as they were before any delegate took some.

    After a resize, a caller is offered again while XNNPACK still has its bodies.
    """
    plan = subgraph.execution_plan()

    def is_delegated(index: int) -> bool:
        return bool(subgraph.node(index)[1].builtin_code == BUILTIN_OPS.index("DELEGATE"))

    names = {subgraph.node(index)[1].custom_name for index in plan if is_delegated(index)}
    if not names or not names <= {b"TfLiteXNNPackDelegate", DELEGATE_NAME}:
        return plan
    # The file's nodes stay, and delegates' own come after them all.
    return range(next(filter(is_delegated, range(max(plan) + 1))))


def _read_node(subgraph: Subgraph, index: int, tensors: list[Tensor]) -> Node:
    raw, registration = subgraph.node(index)
    inputs, outputs = capi.read_array(raw.inputs), capi.read_array(raw.outputs)
    op = name_of(registration.builtin_code, BUILTIN_OPS)
    custom = op == "CUSTOM"
    if custom:
        op = (registration.custom_name or b"CUSTOM").decode(errors="replace")
    node = Node(
        index,
        op,
        tuple(None if each == capi.OPTIONAL_TENSOR else tensors[each] for each in inputs),
        tuple(tensors[each] for each in outputs if each != capi.OPTIONAL_TENSOR),
        intermediates=tuple(tensors[x] for x in capi.read_array(raw.intermediates) if x >= 0),
    )
    try:
        reserved = op in BUILTIN_OPS or op in INTERNAL_OPS
        require(not (custom and reserved), "it is a custom op with a builtin's name")
        require(len(node.outputs) == len(outputs), "one of its outputs is missing")
        if layout := layout_of(op):
            node = layout.apply(_read_fields(layout, raw, custom), node)
        # Before this flag existed the struct was shorter, and this byte is not part of it.
        if isinstance(node.params, StridedSliceParams) and node.params.offset:
            require(registration.version >= SLICE_OFFSET_VERSION, "its version has no offset flag")
    except ModelError as error:
        return replace(node, fault=str(error))
    return node


def _read_fields(layout: StructLayout, raw: capi.Node, custom: bool) -> Fields:
    if custom:
        size = raw.custom_data_size if raw.custom_data else 0
        return layout.decode(ctypes.string_at(raw.custom_data, size))
    require(raw.builtin_data, "it has no options")
    return layout.read(raw.builtin_data)
