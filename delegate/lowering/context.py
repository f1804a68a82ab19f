"""What an op's lowering works with: kernels that read and write tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from delegate import numerics
from delegate.codegen import maths
from delegate.codegen.builder import KernelBuilder
from delegate.codegen.index import Index, broadcast_position
from delegate.codegen.kernel import WIDE_BYTES, Binding, Storage, View
from delegate.codegen.target import Target
from delegate.codegen.values import Condition, Value, literal, stack
from delegate.graph import Array, Node, Shape, Tensor
from delegate.lowering.plan import Allocation, Launch, Plan

# Devices have no 64-bit integers; the only int64 tensors that we take hold indices or shapes.
STORAGE = {storage.value: storage for storage in Storage} | {
    "bool": Storage.UINT8,
    "int64": Storage.INT32,
}

Formula = Callable[[Node, Sequence[Value]], Value]  # an elementwise node, on stored elements


def to_storage(data: Array) -> Array:
    """Saturates int64, so that an index that is out of range stays out of range."""
    if data.dtype == np.int64:
        data = np.clip(data, -(2**31), 2**31 - 1)
    return np.asarray(data).astype(STORAGE[data.dtype.name].value, copy=False)


def uniform_run(shape: Shape, source: Shape) -> int:
    """How many trailing elements of `shape` read `source` either all in order or all the same."""
    padded = (1,) * (len(shape) - len(source)) + source
    axes = [
        (extent, own == extent) for extent, own in zip(shape, padded, strict=True) if extent > 1
    ]
    run = 1
    for extent, kept in reversed(axes):
        if kept != axes[-1][1]:
            break
        run *= extent
    return run


class Lowering:
    """Collects the launches of one plan."""

    def __init__(self, target: Target, formula: Formula) -> None:
        self.target, self.schedule, self.formula = target, target.schedule, formula
        self.plan = Plan()
        self.node: Node  # the one being lowered
        self._allocations: dict[Tensor, Allocation] = {}
        self._constants: dict[bytes, Allocation] = {}

    def allocation(self, tensor: Tensor) -> Allocation:
        if tensor not in self._allocations:
            storage = STORAGE[tensor.dtype]
            self._allocations[tensor] = Allocation(tensor.size * storage.itemsize, storage)
        return self._allocations[tensor]

    def scratch(self, shape: Shape, dtype: str = "float32") -> Tensor:
        """A tensor that passes between one node's kernels."""
        return Tensor(dtype, shape)

    def weights(self, data: Array) -> Tensor:
        """A constant for weights whose last axis runs over output channels."""
        return Tensor.constant(data)

    def constant(self, content: bytes) -> Allocation:
        return self._constants.setdefault(content, Allocation(len(content), constant=content))

    def alias(self, output: Tensor, source: Tensor) -> bool:
        """Lets a tensor share the memory of one with the same elements, if it can."""
        if self.node.tail or source.data is not None:
            return False
        self._allocations[output] = self.allocation(source)
        return True

    @contextmanager
    def kernel(self, launches: Sequence[tuple[int, ...]] = ((),)) -> Iterator[TensorKernel]:
        """Builds a kernel, and launches it once with each tuple of arguments."""
        builder = TensorKernel(self)
        yield builder
        allocations, kernel = builder.allocations(), builder.finish()
        for arguments in launches:
            self.plan.launches.append(Launch(kernel, allocations, arguments, str(self.node)))


class TensorKernel(KernelBuilder):
    """Positions are row-major and count elements. A kernel's constants share one binding."""

    def __init__(self, lowering: Lowering) -> None:
        super().__init__(lowering.target)
        self._lowering = lowering
        self._views: dict[Allocation | Tensor, View] = {}
        self._constants = bytearray()
        self._constants_binding: Binding | None = None

    def load(self, tensor: Tensor, position: Index, lanes: int = 1) -> Value:
        """Stored elements, without dequantizing."""
        if tensor.size == 0 or (tensor.data is not None and tensor.size == 1):
            only = to_storage(tensor.data).item() if tensor.size and tensor.data is not None else 0
            return literal(only, STORAGE[tensor.dtype].kind, lanes)
        return self._view(tensor, writable=False).load(position, lanes)

    def load_real(self, tensor: Tensor, position: Index, lanes: int = 1) -> Value:
        value: Value = numerics.decode(tensor, self.load(tensor, position, lanes))
        return value

    def load_or(
        self, tensor: Tensor, position: Index, lanes: int, valid: Condition, fill: Value | float
    ) -> Value:
        """Stored elements where the position is valid, and `fill` elsewhere."""
        value: Value = maths.where(valid, self.load(tensor, position.or_zero(valid), lanes), fill)
        return value

    def load_broadcast(self, tensor: Tensor, position: Index, lanes: int, shape: Shape) -> Value:
        """The stored elements at a position of `shape`, to which the tensor is broadcast."""

        def source(at: Index) -> Index:
            return broadcast_position(at, shape, tensor.shape)

        run = uniform_run(shape, tensor.shape)
        in_one_run = (
            run == math.prod(shape)
            or (run % lanes == 0 and position.is_multiple_of(lanes))
            or any((position % span).high + lanes <= span for span in (run, shape[-1]))
        )
        if not in_one_run:
            return stack([self.load(tensor, source(position + lane)) for lane in range(lanes)])
        if source(Index(run - 1)).offset == 0:
            return self.load(tensor, source(position)).splat(lanes)
        return self.load(tensor, source(position), lanes)

    def write(self, tensor: Tensor, position: Index, value: Value) -> None:
        """Stores a result. For the node's own output, its activation and its tail apply first."""
        node = self._lowering.node
        if tensor in node.outputs:
            value = numerics.finish(node, value, node.outputs.index(tensor))
            self.write_finished(tensor, position, value)
        else:
            self.store(self._view(tensor, writable=True), position, numerics.encode(tensor, value))

    def write_finished(self, tensor: Tensor, position: Index, stored: Value) -> None:
        computed = {tensor: stored}
        for link in self._lowering.node.tail:
            operands = [
                computed[each]
                if each in computed
                else self.load_broadcast(each, position, stored.lanes, tensor.shape)
                for each in link.present_inputs
            ]
            tensor = link.output
            computed[tensor] = self._lowering.formula(link, operands)
        self.store(self._view(tensor, writable=True), position, computed[tensor])

    def allocations(self) -> tuple[Allocation, ...]:
        by_slot = {
            view.binding.slot: key
            for key, view in self._views.items()
            if isinstance(key, Allocation)
        }
        if self._constants_binding:
            by_slot[self._constants_binding.slot] = self._lowering.constant(bytes(self._constants))
        return tuple(by_slot[slot] for slot in range(len(by_slot)))

    def _view(self, tensor: Tensor, writable: bool) -> View:
        if tensor.data is None:
            allocation = self._lowering.allocation(tensor)
            if allocation not in self._views:
                self._views[allocation] = View(self.bind(writable), allocation.storage)
            return self._views[allocation]
        if tensor not in self._views:
            self._constants_binding = self._constants_binding or self.bind(writable=False)
            start = len(self._constants)
            self._views[tensor] = View(self._constants_binding, STORAGE[tensor.dtype], start)
            self._constants += to_storage(tensor.data).tobytes()
            self._constants += bytes(-len(self._constants) % WIDE_BYTES)
        return self._views[tensor]
