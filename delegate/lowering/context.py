"""What an op's lowering works with."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import replace

from delegate.codegen.index import Index
from delegate.codegen.kernel import Kernel, Storage
from delegate.codegen.sharing import digest_of
from delegate.codegen.target import IntegerProducts, Schedule, Target
from delegate.codegen.values import Value
from delegate.errors import require
from delegate.graph import Array, Graph, Node, Shape, Tensor
from delegate.graph.limits import MAX_LAUNCHES, check_tensor
from delegate.lowering import float16
from delegate.lowering.pieces import cut, piece_bytes
from delegate.lowering.plan import Allocation, Launch, Plan
from delegate.lowering.storage import STORAGE
from delegate.lowering.tensor_kernel import TensorKernel


class Lowering(ABC):
    """Collects the launches of one plan."""

    def __init__(self, target: Target, keep_float32: Set[int] | None) -> None:
        self.target = target
        self.plan = Plan()
        self.node: Node  # the one being lowered
        self.halved: set[Tensor] = set()  # float32 tensors that are stored as float16
        self.exposed: set[Tensor] = set()  # the interpreter reads or writes these
        self.remark = ""  # on how the present node is scheduled
        self.piece_bytes = piece_bytes(target.limits)
        self._keep_float32 = keep_float32
        self._pieces: dict[Allocation, list[Allocation]] = {}
        self._allocations: dict[Tensor, Allocation] = {}
        self._constants: dict[bytes, Allocation] = {}
        self._kernels: dict[bytes, Kernel] = {}

    @property
    def schedule(self) -> Schedule:
        return self.target.schedule

    @abstractmethod
    def lower(self, graph: Graph) -> None:
        """Adds a graph's launches, for an op that is made of other ops."""

    @abstractmethod
    def in_epilogue(
        self,
        k: TensorKernel,
        node: Node,
        position: Index,
        lanes: int,
        known: Mapping[Tensor, Value],
    ) -> Value:
        """See Op.in_epilogue."""

    def allocation(self, tensor: Tensor) -> Allocation:
        if tensor not in self._allocations:
            check_tensor(tensor.dtype, tensor.shape)  # an op's own scratch tensors too
            storage = self._preferred_storage(tensor)
            self._allocations[tensor] = Allocation(tensor.size * storage.itemsize, storage)
        return self._allocations[tensor]

    def pieces(self, whole: Allocation) -> list[Allocation]:
        """Just the allocation itself, unless it is past the device's limit."""
        if whole not in self._pieces:
            self._pieces[whole] = cut(whole, self.piece_bytes)
        return self._pieces[whole]

    def _preferred_storage(self, tensor: Tensor) -> Storage:
        products = self.target.limits.integer_products
        wants_unsigned = products in (IntegerProducts.PAIRS, IntegerProducts.MIXED_QUADS)
        if tensor.dtype == "int8" and wants_unsigned and tensor not in self.exposed:
            return Storage.UINT8  # with 128 added
        return Storage.FLOAT16 if tensor in self.halved else STORAGE[tensor.dtype]

    def scratch(self, shape: Shape, dtype: str = "float32") -> Tensor:
        """A tensor that passes between one node's kernels."""
        return Tensor(dtype, shape)

    def weights(self, source: Tensor, data: Array, channel_axes: tuple[int, ...]) -> Tensor:
        """A constant for the source's weights, in float16 where that is allowed and harmless."""
        exact = self._keep_float32 is None or source.index in self._keep_float32
        return Tensor.constant(data if exact else float16.weights(data, channel_axes))

    def constant(self, content: bytes) -> Allocation:
        return self._constants.setdefault(content, Allocation(len(content), constant=content))

    def alias(self, output: Tensor, source: Tensor) -> bool:
        """Lets a tensor share the memory of one with the same elements, if it can."""
        if self.node.epilogue or self.node.destination or source.data is not None:
            return False
        shared = self.allocation(source)
        if shared.storage not in (STORAGE[output.dtype], self._preferred_storage(output)):
            return False
        self._allocations[output] = shared
        return True

    @contextmanager
    def kernel(self, *arguments: int) -> Iterator[TensorKernel]:
        """Builds a kernel and launches it, with a number for each `argument` that it declares."""
        k = TensorKernel(self)
        yield k
        k.report_magnitudes()
        built = k.finish()
        kernel = self._kernels.setdefault(digest_of(built), built)
        self.plan.launches.append(Launch(kernel, k.allocations(), (*arguments, *k.own_arguments)))

    @contextmanager
    def repeat(self, count: int) -> Iterator[list[Launch]]:
        """Repeats the launches made inside. Those added to the list get the turn as argument 0."""
        start, launches = len(self.plan.launches), self.plan.launches
        counting: list[Launch] = []
        yield counting
        body, launches[start:] = launches[start:], []
        require(
            start + count * len(body) <= MAX_LAUNCHES,
            f"{self.node} has {count:,} steps, past our limit of {MAX_LAUNCHES:,} launches",
        )
        for turn in range(count):
            launches += [
                replace(each, arguments=(turn, *each.arguments[1:])) if each in counting else each
                for each in body
            ]
