"""The base of the ops whose outputs are strided views of one input.

Such an op says what it does in NumPy's terms. The strides of the view that NumPy returns then give
its shape rule and its kernel too.
"""

from typing import Any

import numpy as np

from delegate.graph import Array, Node, Shape
from delegate.graph.walk import Walk
from delegate.kernels.copies import copy_view
from delegate.lowering.context import Lowering
from delegate.ops.base import ANY, Movement, Signature


class Strided(Movement):
    signature = Signature(ANY)
    source_position = 0

    def views(self, node: Node, x: Array) -> list[Array]:
        """Gives for each output a view of `x` (never a copy) that has its elements in order."""
        raise NotImplementedError

    def shapes(self, node: Node) -> list[Shape]:
        return [view.shape for view in self.views(node, self._probe(node))]

    def reference(self, node: Node, *values: Any) -> list[Array]:
        return self.views(node, np.asarray(values[self.source_position]))

    def walks(self, node: Node) -> list[Walk]:
        """Finds where each output's elements lie in the source."""
        probe, walks = self._probe(node), []
        for view in self.views(node, probe):
            assert np.may_share_memory(view, probe) or not view.size, f"{node.op} made a copy"
            walks.append(
                Walk.strided(view.shape, view.strides, view.ctypes.data - probe.ctypes.data)
            )
        return walks

    def lower(self, node: Node, lowering: Lowering) -> None:
        for output, walk in zip(node.outputs, self.walks(node), strict=True):
            if output.size:
                copy_view(lowering, node.input(self.source_position), output, walk)

    def _probe(self, node: Node) -> Array:
        """Makes an array of the source's shape, to take views of.

        It has one byte an element, so strides count elements. Its pages are never touched.
        """
        return np.empty(node.input(self.source_position).shape, np.uint8)
