"""A kernel builder that reads and writes whole tensors, and runs a node's fused epilogue."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import TYPE_CHECKING

from delegate.codegen import maths
from delegate.codegen.builder import THREAD, KernelBuilder
from delegate.codegen.index import Index, broadcast_position
from delegate.codegen.kernel import Binding, Space, Storage, View
from delegate.codegen.scalars import FLOAT32, INT32
from delegate.codegen.values import Condition, Value, Variable, literal, stack
from delegate.graph import Array, Node, Shape, Tensor
from delegate.lowering import float16, numerics
from delegate.lowering.pieces import PiecedView
from delegate.lowering.plan import Allocation
from delegate.lowering.storage import STORAGE, to_storage

if TYPE_CHECKING:
    from delegate.lowering.context import Lowering

CONSTANT_ALIGNMENT = 64  # bytes, the widest vector
HEALTH_SAMPLES = 61  # how many of a launch's threads vouch for a float16 tensor's magnitude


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


def _is_shifted(tensor: Tensor, view: View | PiecedView) -> bool:
    return tensor.dtype == "int8" and view.storage is Storage.UINT8


class TensorKernel(KernelBuilder):
    """Positions are row-major and count elements. A kernel's constants share one binding."""

    def __init__(self, lowering: Lowering) -> None:
        super().__init__(lowering.target)
        self.node = lowering.node  # the one whose results are being written
        self._lowering = lowering
        self._private: dict[Tensor, tuple[View, Index]] = {}  # and the position that it starts at
        self._bound: dict[Allocation, Binding] = {}
        self._constant_views: dict[Tensor, View | PiecedView] = {}
        self._constants = bytearray()
        self._constants_binding: Binding | None = None
        self._largest: dict[Tensor, Variable] = {}  # this thread's magnitudes, by float16 tensor
        self.own_arguments: list[int] = []  # follow the op's, in every launch

    def load(self, tensor: Tensor, position: Index, lanes: int = 1) -> Value:
        """Stored elements, without dequantizing."""
        if tensor.size == 0 or (tensor.data is not None and tensor.size == 1):
            only = to_storage(tensor.data).item() if tensor.size and tensor.data is not None else 0
            return literal(only, STORAGE[tensor.dtype].arithmetic, lanes)
        view, index = self._locate(tensor, position, writable=False)
        value = view.load(index, lanes)
        return value - 128 if _is_shifted(tensor, view) else value

    def load_word(self, tensor: Tensor, position: Index) -> Value:
        """Four 8-bit elements, as they lie in the tensor's allocation."""
        view, index = self._locate(tensor, position, writable=False)
        return view.load_word(index)

    def allow_overread(self, tensor: Tensor, elements: int) -> None:
        allocation = self._lowering.allocation(tensor)
        allocation.slack = max(allocation.slack, elements * allocation.storage.itemsize)

    def keep_private(self, tensor: Tensor, start: Index, size: int) -> None:
        """From here on, the thread holds this part of the tensor itself."""
        storage = self._lowering.allocation(tensor).storage
        self._private[tensor] = self.array(Space.PRIVATE, storage, size), start

    @contextmanager
    def building(self, node: Node) -> Iterator[None]:
        outer, self.node = self.node, node
        yield
        self.node = outer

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
        """Stores a result. For the node's own output, its activation and its epilogue apply first."""
        node = self.node
        if tensor in node.outputs:
            value = numerics.finish(node, value, node.outputs.index(tensor))
            self.write_finished(tensor, position, value)
        else:
            self._store(tensor, position, numerics.encode(tensor, value))

    def write_finished(self, tensor: Tensor, position: Index, stored: Value) -> None:
        computed = {tensor: stored}
        for link in self.node.epilogue:
            tensor = link.output
            computed[tensor] = self._lowering.in_epilogue(
                self, link, position, stored.lanes, computed
            )
        value = computed[tensor]
        if within := self.node.destination:
            row, column = (
                divmod(position, within.run) if within.run < tensor.size else (0, position)
            )
            tensor, position = within.tensor, column + row * within.stride + within.offset
        self._store(tensor, position, value)

    def load_index(self, tensor: Tensor, position: Index, extent: int) -> Index:
        """An index from run-time data. One outside `range(extent)` fails the call, unfollowed."""
        value = self.load(tensor, position)
        message = f"{self.node} has an index that is out of range"
        self.fail_when((value < 0) | (value >= extent), message)
        return Index.from_data(value, extent)

    def fail_when(self, condition: Value, message: str) -> None:
        self._flag_when(condition, Index(self._lowering.plan.add_failure(message)))

    def report_magnitudes(self) -> None:
        """Ends the kernel by saying how what it wrote fits float16. See float16.Flag."""
        for tensor, magnitudes in self._largest.items():
            self.own_arguments.append(self._lowering.plan.watch(tensor.index))
            flags = self.argument(2**30)
            largest = reduce(maths.maximum, map(magnitudes.part, range(magnitudes.lanes)))
            # If every thread stored this flag they would all fight over one cache line.
            stride = self.threads // HEALTH_SAMPLES | 1
            sampled = Index.bounded(THREAD, 0, self.threads - 1) % stride < 1
            healthy = largest >= float16.SMALLEST_HEALTHY
            self._flag_when(largest > float16.LARGEST, flags + float16.Flag.OVERFLOWED)
            self._flag_when(~healthy & (largest > 0), flags + float16.Flag.TINY)
            self._flag_when(healthy & sampled, flags + float16.Flag.HEALTHY)

    def _flag_when(self, condition: Value, word: Index) -> None:
        view = View(self._binding(self._lowering.plan.status, writable=True), Storage.INT32)
        with self.when(condition):
            self.store(view, word, literal(1, INT32))

    def _store(self, tensor: Tensor, position: Index, value: Value) -> None:
        view, index = self._locate(tensor, position, writable=True)
        stored = value + 128 if _is_shifted(tensor, view) else value
        if isinstance(view, PiecedView):
            view.store(self, index, stored)
        else:
            self.store(view, index, stored)
        if view.storage is Storage.FLOAT16 and tensor.dtype == "float32":
            if tensor not in self._largest:
                self._largest[tensor] = self.thread_variable(literal(0, FLOAT32, value.lanes))
            largest, magnitude = self._largest[tensor], abs(value)
            if magnitude.lanes != largest.lanes:
                magnitude = reduce(maths.maximum, map(magnitude.part, range(magnitude.lanes)))
            self.assign(largest, maths.maximum(largest, magnitude))

    def allocations(self) -> tuple[Allocation, ...]:
        by_slot = {binding.slot: allocation for allocation, binding in self._bound.items()}
        if self._constants_binding:
            by_slot[self._constants_binding.slot] = self._lowering.constant(bytes(self._constants))
        return tuple(by_slot[slot] for slot in range(len(by_slot)))

    def _binding(self, allocation: Allocation, writable: bool) -> Binding:
        if allocation not in self._bound:
            self._bound[allocation] = self.bind(writable, allocation.constant is not None)
        return self._bound[allocation]

    def _locate(
        self, tensor: Tensor, position: Index, writable: bool
    ) -> tuple[View | PiecedView, Index]:
        if tensor in self._private:
            view, start = self._private[tensor]
            return view, position - start
        if tensor.data is None:
            allocation = self._lowering.allocation(tensor)
            return self._view(allocation, allocation.storage, writable), position
        if tensor not in self._constant_views:
            self._constant_views[tensor] = self._add_constant(tensor.data, STORAGE[tensor.dtype])
        return self._constant_views[tensor], position

    def _view(self, whole: Allocation, storage: Storage, writable: bool) -> View | PiecedView:
        pieces = self._lowering.pieces(whole)

        def view_of(number: int) -> View:
            return View(self._binding(pieces[number], writable), storage)

        if len(pieces) == 1:
            return view_of(0)
        return PiecedView(view_of, len(pieces), self._lowering.piece_bytes, storage)

    def _add_constant(self, data: Array, storage: Storage) -> View | PiecedView:
        content, start = to_storage(data).tobytes(), len(self._constants)
        content += bytes(-len(content) % CONSTANT_ALIGNMENT)
        if start + len(content) > self._lowering.piece_bytes:
            return self._view(self._lowering.constant(content), storage, writable=False)
        self._constants_binding = self._constants_binding or self.bind(False, constant=True)
        self._constants += content
        return View(self._constants_binding, storage, start)
