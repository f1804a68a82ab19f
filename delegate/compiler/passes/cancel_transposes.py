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
from delegate.symbolic import typical

Order = tuple[int, ...]


@dataclass(frozen=True)
class _Deferred:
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
        rewriter.materialise(tensor, keep_tensor=True)
    rewritten = replace(graph, nodes=tuple(rewriter.nodes))
    return rewritten if _moved_elements(rewritten) < before else graph


def _moved_elements(graph: Graph) -> int:
    moves = [node for node in graph.nodes if node.op == "TRANSPOSE"]
    return sum(typical(x.output.size) for x in moves if x.integers(1) != sorted(x.integers(1)))


class _Rewriter:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._deferred: dict[Tensor, _Deferred] = {}
        self._materialised: set[Tensor] = set()

    def visit(self, node: Node) -> None:
        source = node.present_inputs[0]
        scales = {numerics.quantization_of(each) for each in (source, node.output)}
        if node.op == "TRANSPOSE" and len(scales) == 1:
            deferred = self._deferred.get(
                source, _Deferred(source, tuple(range(source.rank)), node.index)
            )
            order = tuple(deferred.order[axis] for axis in node.integers(1))
            self._deferred[node.output] = _Deferred(deferred.base, order, node.index)
        elif shared := self._shared_order(node):
            self._run_on_bases(node, shared)
        else:
            self.nodes.append(node.reading({x: self.materialise(x) for x in node.present_inputs}))

    def materialise(self, tensor: Tensor, keep_tensor: bool = False) -> Tensor:
        """Gives a computed tensor that has this one's value, adding its transpose if need be."""
        deferred = self._deferred.get(tensor)
        if deferred and not keep_tensor and list(deferred.order) == sorted(deferred.order):
            return deferred.base
        if deferred and tensor not in self._materialised:
            self._materialised.add(tensor)
            order = Tensor.constant(np.array(deferred.order, np.int32))
            self.nodes.append(
                Node(deferred.node_index, "TRANSPOSE", (deferred.base, order), (tensor,))
            )
        return tensor

    def _shared_order(self, node: Node) -> _Deferred | None:
        """The transpose that all the node's inputs are waiting for, if it can run without."""
        op = ops.lookup(node)
        if not isinstance(op, ops.Elementwise) and node.op not in ("PAD", "PADV2", "CONCATENATION"):
            return None
        varying = [x for x in op.data_inputs(node) if x.data is None and x.size != 1]
        deferred = [
            self._deferred[x] for x in varying if x in self._deferred and x.rank == node.output.rank
        ]
        orders = {each.order for each in deferred}
        if len(deferred) < len(varying) or len(orders) != 1:
            return None
        return None if list(deferred[0].order) == sorted(deferred[0].order) else deferred[0]

    def _run_on_bases(self, node: Node, deferred: _Deferred) -> None:
        rank, inverse, params = node.output.rank, np.argsort(deferred.order), node.params

        def restored(tensor: Tensor) -> Tensor:
            shape = (1,) * (rank - tensor.rank) + tensor.shape
            data = None if tensor.data is None else tensor.data.reshape(shape).transpose(inverse)
            return replace(tensor, shape=tuple(shape[axis] for axis in inverse), data=data)

        def operand(tensor: Tensor) -> Tensor:
            if tensor.size == 1:
                return self.materialise(tensor)
            return self._deferred[tensor].base if tensor.data is None else restored(tensor)

        inputs = {tensor: operand(tensor) for tensor in ops.lookup(node).data_inputs(node)}
        if node.op == "CONCATENATION":
            params = AxisParams(deferred.order[node.params_as(AxisParams).axis])
        elif node.op in ("PAD", "PADV2"):
            margins = np.reshape(node.integers(1), (-1, 2))[inverse]
            inputs[node.input(1)] = Tensor(node.input(1).dtype, margins.shape, data=margins)
        output = restored(node.output)
        self.nodes.append(replace(node.reading(inputs), outputs=(output,), params=params))
        self._deferred[node.output] = replace(deferred, base=output)
