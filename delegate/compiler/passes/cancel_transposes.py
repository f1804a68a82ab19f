"""Removes the transposes that converters put around each convolution of a channels-first model.

A transpose is put off for as long as its readers do not care about the order of axes. It then
often meets its inverse.
"""

from dataclasses import dataclass, replace

import numpy as np

from delegate import ops
from delegate.graph import Graph, Node, Tensor
from delegate.graph.params import AxisParams
from delegate.lowering import numerics

Order = tuple[int, ...]


@dataclass(frozen=True)
class _Owed:
    """A tensor that has not been computed, and is `base.transpose(order)`."""

    base: Tensor
    order: Order
    node_index: int


def cancel_transposes(graph: Graph) -> Graph:
    if not (before := _moved_elements(graph)):
        return graph
    rewriter = _Rewriter()
    for node in graph.nodes:
        rewriter.visit(node)
    for tensor in graph.outputs:
        rewriter.settle(tensor, keep_tensor=True)
    rewritten = replace(graph, nodes=tuple(rewriter.nodes))
    return rewritten if _moved_elements(rewritten) < before else graph


def _moved_elements(graph: Graph) -> int:
    moves = [node for node in graph.nodes if node.op == "TRANSPOSE"]
    return sum(node.output.size for node in moves if node.integers(1) != sorted(node.integers(1)))


class _Rewriter:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._owed: dict[Tensor, _Owed] = {}
        self._settled: set[Tensor] = set()

    def visit(self, node: Node) -> None:
        source = node.present_inputs[0]
        scales = {numerics.quantization_of(each) for each in (source, node.output)}
        if node.op == "TRANSPOSE" and len(scales) == 1:
            owed = self._owed.get(source, _Owed(source, tuple(range(source.rank)), node.index))
            order = tuple(owed.order[axis] for axis in node.integers(1))
            self._owed[node.output] = _Owed(owed.base, order, node.index)
        elif owed_by_all := self._shared_order(node):
            self._run_on_bases(node, owed_by_all)
        else:
            self.nodes.append(node.reading({x: self.settle(x) for x in node.present_inputs}))

    def settle(self, tensor: Tensor, keep_tensor: bool = False) -> Tensor:
        """A computed tensor that has this one's value."""
        owed = self._owed.get(tensor)
        if owed and not keep_tensor and list(owed.order) == sorted(owed.order):
            return owed.base
        if owed and tensor not in self._settled:
            self._settled.add(tensor)
            order = Tensor.constant(np.array(owed.order, np.int32))
            self.nodes.append(Node(owed.node_index, "TRANSPOSE", (owed.base, order), (tensor,)))
        return tensor

    def _shared_order(self, node: Node) -> _Owed | None:
        """What the node's inputs are owed, if that is the same for all and it can run without."""
        op = ops.lookup(node)
        if not isinstance(op, ops.Elementwise) and node.op not in ("PAD", "PADV2", "CONCATENATION"):
            return None
        varying = [x for x in op.data_inputs(node) if x.data is None and x.size != 1]
        owed = [self._owed[x] for x in varying if x in self._owed and x.rank == node.output.rank]
        orders = {each.order for each in owed}
        if len(owed) < len(varying) or len(orders) != 1:
            return None
        return None if list(owed[0].order) == sorted(owed[0].order) else owed[0]

    def _run_on_bases(self, node: Node, owed: _Owed) -> None:
        rank, inverse, params = node.output.rank, np.argsort(owed.order), node.params

        def restored(tensor: Tensor) -> Tensor:
            shape = (1,) * (rank - tensor.rank) + tensor.shape
            data = None if tensor.data is None else tensor.data.reshape(shape).transpose(inverse)
            return replace(tensor, shape=tuple(shape[axis] for axis in inverse), data=data)

        def operand(tensor: Tensor) -> Tensor:
            if tensor.size == 1:
                return self.settle(tensor)
            return self._owed[tensor].base if tensor.data is None else restored(tensor)

        inputs = {tensor: operand(tensor) for tensor in ops.lookup(node).data_inputs(node)}
        if node.op == "CONCATENATION":
            params = AxisParams(owed.order[node.params_as(AxisParams).axis])
        elif node.op in ("PAD", "PADV2"):
            inputs[node.input(1)] = Tensor.constant(np.reshape(node.integers(1), (-1, 2))[inverse])
        output = restored(node.output)
        self.nodes.append(replace(node.reading(inputs), outputs=(output,), params=params))
        self._owed[node.output] = replace(owed, base=output)
