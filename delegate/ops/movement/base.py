"""The base of the ops whose outputs are strided views of one input.

Such an op just describes those views, which then give its shape rule, its reference and its kernel.
"""

from functools import partial
from typing import Any

import numpy as np

from delegate.graph import Array, Node, Shape, derive
from delegate.graph.strided_view import StridedView
from delegate.graph.walk import Walk
from delegate.kernels.copies import copy_view
from delegate.lowering.context import Lowering
from delegate.ops.base import ANY, Movement, Signature


class Strided(Movement):
    signature = Signature(ANY)
    source_position = 0
    takes_empty_tensors = True

    def views(self, node: Node, x: StridedView) -> list[StridedView]:
        """Gives for each output a view of the source that has its elements in order."""
        raise NotImplementedError

    def shapes(self, node: Node) -> list[Shape]:
        return [view.shape for view in self._views(node)]

    def reference(self, node: Node, *values: Any) -> list[Array]:
        source = np.asarray(values[self.source_position])
        return [derive.rearranged(source, view.of) for view in self._views(node)]

    def walks(self, node: Node) -> list[Walk]:
        """Finds where each output's elements lie in the source."""
        return [Walk.strided(*view) for view in self._views(node)]

    def lower(self, node: Node, lowering: Lowering) -> None:
        source = node.input(self.source_position)
        for output, walk in zip(node.outputs, self.walks(node), strict=True):
            lowering.by_cases(
                partial(copy_view, lowering, source, output, walk), [output], [source]
            )

    def _views(self, node: Node) -> list[StridedView]:
        return self.views(node, StridedView.dense(node.input(self.source_position).shape))
