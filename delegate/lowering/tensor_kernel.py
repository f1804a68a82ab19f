"""The kernel builder that ops use, and the epilogue that runs on each result that it writes.

A `TensorKernel` reads and writes whole tensors. It applies the node's activation and its fused
elementwise nodes before each store, and sends the result to the node's destination.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from delegate.codegen import maths
from delegate.codegen.builder import KernelBuilder
from delegate.codegen.index import Index
from delegate.codegen.kernel import Storage
from delegate.codegen.values import Condition, Value
from delegate.graph import Node, Shape, Tensor
from delegate.lowering import numerics
from delegate.lowering.addressing import Addressing, StatusWriter
from delegate.lowering.allocator import Allocator
from delegate.lowering.broadcasting import load_broadcast
from delegate.lowering.float16.range_check import RangeCheck
from delegate.lowering.plan import Plan
from delegate.targets.target import Target

# A fused node's stored results at a position, in some lanes, given the tensors computed so far.
FusedOp = Callable[[Node, Index, int, Mapping[Tensor, Value]], Value]


def run_epilogue(
    node: Node, compute: FusedOp, tensor: Tensor, position: Index, stored: Value
) -> tuple[Tensor, Index, Value]:
    """Runs a node's epilogue on one of its results, and gives what is stored and where."""
    computed = {tensor: stored}
    for fused in node.epilogue:
        tensor = fused.output
        computed[tensor] = compute(fused, position, stored.lanes, computed)
    if not (within := node.destination):
        return tensor, position, computed[tensor]
    row, column = divmod(position, within.run) if within.run != tensor.size else (0, position)
    return within.tensor, column + row * within.stride + within.offset, computed[tensor]


InEpilogue = Callable[["TensorKernel", Node, Index, int, Mapping[Tensor, Value]], Value]


class TensorKernel(KernelBuilder):
    """A kernel builder that reads and writes tensors.

    Positions are row-major and count elements.
    """

    def __init__(
        self,
        target: Target,
        node: Node,
        allocator: Allocator,
        plan: Plan,
        in_epilogue: InEpilogue,
    ) -> None:
        super().__init__(target, is_resizable=plan.constraints is not None)
        self.node = node  # the one whose results are being written
        self.memory = Addressing(self, allocator)
        self.status = StatusWriter(self, self.memory, plan)
        self.range_check = RangeCheck(self, self.status)
        self._in_epilogue = in_epilogue

    @contextmanager
    def building(self, node: Node) -> Iterator[None]:
        outer, self.node = self.node, node
        yield
        self.node = outer

    def load(self, tensor: Tensor, position: Index, lanes: int = 1) -> Value:
        """Loads stored elements, without dequantizing them."""
        return self.memory.load(tensor, position, lanes)

    def load_real(self, tensor: Tensor, position: Index, lanes: int = 1) -> Value:
        value: Value = numerics.decode(tensor, self.load(tensor, position, lanes))
        return value

    def load_or(
        self, tensor: Tensor, position: Index, lanes: int, valid: Condition, fill: Value | float
    ) -> Value:
        """Loads stored elements where the position is valid, and gives `fill` elsewhere."""
        value: Value = maths.where(valid, self.load(tensor, position.or_zero(valid), lanes), fill)
        return value

    def load_broadcast(self, tensor: Tensor, position: Index, lanes: int, shape: Shape) -> Value:
        """Loads the stored elements at a position of `shape`, to which the tensor is broadcast."""
        return load_broadcast(
            self.limits, partial(self.load, tensor), tensor.shape, shape, position, lanes
        )

    def load_int32(self, tensor: Tensor, position: Index, lanes: int = 1) -> Value:
        """Loads integers. An int64 saturates, so an index that is out of range stays so."""
        value = self.load(tensor, position, lanes)
        if tensor.dtype == "int64":
            value = maths.to_int(maths.clamp(value, -(2**31), 2**31 - 1))
        return value

    def load_index(self, tensor: Tensor, position: Index, extent: int) -> Index:
        """Loads an index from run-time data.

        One outside `range(extent)` fails the call, and is not followed.
        """
        value = self.load_int32(tensor, position)
        message = f"{self.node} has an index that is out of range"
        self.status.fail_when((value < 0) | (value >= extent), message)
        return Index.from_data(value, extent)

    def write(self, tensor: Tensor, position: Index, value: Value) -> None:
        """Stores a result. For the node's own output, its activation and epilogue apply first."""
        node = self.node
        if tensor in node.outputs:
            value = numerics.finish(node, value, node.outputs.index(tensor))
            self.write_finished(tensor, position, value)
        else:
            self._store(tensor, position, numerics.encode(tensor, value))

    def write_finished(self, tensor: Tensor, position: Index, stored: Value) -> None:
        """Stores an output that has had its activation and is encoded, after its epilogue."""
        fused_op = partial(self._in_epilogue, self)
        self._store(*run_epilogue(self.node, fused_op, tensor, position, stored))

    def _store(self, tensor: Tensor, position: Index, value: Value) -> None:
        storage = self.memory.store(tensor, position, value)
        if storage is Storage.FLOAT16 and tensor.dtype == "float32":
            self.range_check.observe(tensor, value)
