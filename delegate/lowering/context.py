"""What an op's lowering works with."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from delegate import float16
from delegate.codegen.kernel import Storage
from delegate.codegen.target import Target
from delegate.codegen.values import Value
from delegate.graph import Array, Graph, Node, Shape, Tensor
from delegate.lowering.plan import Allocation, Launch, Plan
from delegate.lowering.storage import STORAGE
from delegate.lowering.tensor_kernel import TensorKernel


class Lowering(ABC):
    """Collects the launches of one plan."""

    def __init__(self, target: Target, half_weights: bool) -> None:
        self.target, self.schedule = target, target.schedule
        self.plan = Plan()
        self.node: Node  # the one being lowered
        self.halved: set[Tensor] = set()  # float32 tensors that are stored as float16
        self._half_weights = half_weights
        self._allocations: dict[Tensor, Allocation] = {}
        self._constants: dict[bytes, Allocation] = {}

    @abstractmethod
    def lower(self, graph: Graph) -> None:
        """Adds a graph's launches. An op that is made of other ops may call this too."""

    @abstractmethod
    def formula(self, k: TensorKernel, node: Node, stored: Sequence[Value]) -> Value:
        """Computes an elementwise node, from stored elements to stored elements."""

    def allocation(self, tensor: Tensor) -> Allocation:
        if tensor not in self._allocations:
            storage = Storage.FLOAT16 if tensor in self.halved else STORAGE[tensor.dtype]
            self._allocations[tensor] = Allocation(tensor.size * storage.itemsize, storage)
        return self._allocations[tensor]

    def scratch(self, shape: Shape, dtype: str = "float32") -> Tensor:
        """A tensor that passes between one node's kernels."""
        return Tensor(dtype, shape)

    def weights(self, data: Array, channel_axes: tuple[int, ...]) -> Tensor:
        """A constant for weights, in float16 where that is allowed and does them no harm."""
        return Tensor.constant(float16.weights(data, channel_axes) if self._half_weights else data)

    def constant(self, content: bytes) -> Allocation:
        return self._constants.setdefault(content, Allocation(len(content), constant=content))

    def alias(self, output: Tensor, source: Tensor) -> bool:
        """Lets a tensor share the memory of one with the same elements, if it can."""
        if self.node.tail or source.data is not None:
            return False
        shared = self.allocation(source)
        if shared.storage is not STORAGE[output.dtype] and output not in self.halved:
            return False
        self._allocations[output] = shared
        return True

    @contextmanager
    def kernel(self, *arguments: int) -> Iterator[TensorKernel]:
        """Builds a kernel and launches it, with a number for each `argument` that it declares."""
        k = TensorKernel(self)
        yield k
        k.report_magnitudes()
        launch = Launch(k.finish(), k.allocations(), (*arguments, *k.own_arguments), str(self.node))
        self.plan.launches.append(launch)

    @contextmanager
    def repeat(self, count: int) -> Iterator[list[Launch]]:
        """Repeats the launches made inside. Those added to the list get the turn as argument 0."""
        start, launches = len(self.plan.launches), self.plan.launches
        counting: list[Launch] = []
        yield counting
        body, launches[start:] = launches[start:], []
        for turn in range(count):
            launches += [
                replace(each, arguments=(turn, *each.arguments[1:])) if each in counting else each
                for each in body
            ]
