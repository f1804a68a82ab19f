"""Ops that are a formula of one element of each input. The formula is kernel and reference."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from delegate.codegen.index import Index, flatten
from delegate.codegen.maths import Number
from delegate.codegen.values import Value
from delegate.graph import Array, Node, Shape, Tensor
from delegate.lowering import numerics
from delegate.lowering.broadcasting import uniform_run
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import Op
from delegate.ops.traits import Reads


class Elementwise(Op):
    @abstractmethod
    def formula(self, node: Node, *operands: Number) -> Number:
        """The result for one element of each input."""

    def shapes(self, node: Node) -> list[Shape]:
        return [np.broadcast_shapes(*(tensor.shape for tensor in node.present_inputs))]

    def reference(self, node: Node, *values: Any) -> Array:
        return np.broadcast_to(self.formula(node, *values), node.output.shape)

    def in_kernel(self, k: TensorKernel, node: Node, stored: Sequence[Value]) -> Value:
        operands = stored
        if self.reads is Reads.REAL:
            operands = list(map(numerics.decode, node.present_inputs, stored))
        result: Value = numerics.finish(node, self.formula(node, *operands))
        return result

    def in_epilogue(
        self,
        k: TensorKernel,
        node: Node,
        position: Index,
        lanes: int,
        known: Mapping[Tensor, Value],
    ) -> Value:
        stored = [
            known[x] if x in known else k.load_broadcast(x, position, lanes, node.output.shape)
            for x in node.present_inputs
        ]
        return self.in_kernel(k, node, stored)

    def lower(self, node: Node, lowering: Lowering) -> None:
        output = node.output
        operands = [tensor for member in (node, *node.epilogue) for tensor in member.present_inputs]
        run = min(uniform_run(output.shape, tensor.shape) for tensor in operands)
        runs = (output.size // run, run)
        with lowering.kernel() as k:
            for coordinates, lanes in k.sweep(runs):
                at = flatten(coordinates, runs)
                k.write_finished(output, at, self.in_epilogue(k, node, at, lanes, {}))
