"""The context in which an op lowers its node: it builds kernels, and collects their launches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from delegate.codegen.index import Index
from delegate.codegen.kernel import Kernel, digest_of
from delegate.codegen.values import Value
from delegate.executable.weights import WeightStore
from delegate.graph import Array, Graph, Node, Shape, Tensor, ValidLength
from delegate.lowering.allocator import Allocator
from delegate.lowering.float16.policy import Precision
from delegate.lowering.plan import Launch, Plan
from delegate.lowering.templates import Template, describe
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.targets.target import Schedule, Target


class Lowering(ABC):
    """Collects the launches of one plan."""

    def __init__(self, target: Target, precision: Precision, store: WeightStore | None) -> None:
        self.target, self.precision = target, precision
        self.plan, self.allocator = Plan(), Allocator(target.limits, store)
        self.node = Node(0, "kernels", (), ())  # the one being lowered
        self.constant_bytes = 0  # of the whole graph
        self.remark = ""  # on how the present node is scheduled
        self.turn = 0  # how often the present node has called `launch`
        self.derived: dict[Hashable, Any] = {}  # scratch that later nodes of one graph may reuse
        self.valid_lengths: dict[Tensor, ValidLength] = {}
        self.on_kernel: Callable[[Kernel], None] = lambda kernel: None
        self._kernels: dict[bytes, Kernel] = {}
        self._templates: dict[Hashable, Template | None] = {}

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
        """Computes a fused node's stored results inside another's kernel. See Op.in_epilogue."""

    def scratch(self, shape: Shape, dtype: str = "float32") -> Tensor:
        """A tensor that passes between one node's kernels."""
        return Tensor(dtype, shape)

    def derive_valid_length(self, scratch: Tensor, source: Tensor, run: int) -> None:
        """Gives a scratch tensor the valid length that follows from its source's.

        The scratch has a part, in order, for each run of that many source elements.
        """
        if (valid := self.valid_lengths.get(source)) and valid.unit % run == 0:
            unit, period = (x * scratch.size // source.size for x in (valid.unit, valid.period))
            self.valid_lengths[scratch] = valid._replace(unit=unit, period=period)

    def weights(self, source: Tensor, data: Array, channel_axes: tuple[int, ...]) -> Tensor:
        """A constant for the source's weights, in float16 where that is allowed and harmless."""
        return Tensor.constant(self.precision.weights(source, data, channel_axes))

    def alias(self, output: Tensor, source: Tensor) -> bool:
        """Lets a tensor share the memory of one with the same elements, if it can."""
        if self.node.epilogue or self.node.destination or source.data is not None:
            return False
        return self.allocator.share(output, source)

    @contextmanager
    def kernel(self, *arguments: int) -> Iterator[TensorKernel]:
        """Builds a kernel and launches it, with a number for each `argument` that it declares."""
        k = TensorKernel(
            self.target, self.node, self.allocator, self.plan, self.in_epilogue, self.valid_lengths
        )
        yield k
        arguments += tuple(k.range_check.report())
        kernel = k.finish()
        if digest := digest_of(kernel):
            kernel = self._kernels.setdefault(digest, kernel)
        self.on_kernel(kernel)
        self.plan.launches.append(Launch(kernel, k.memory.allocations(), arguments))

    def launch(
        self,
        build: Callable[[TensorKernel], None],
        *own: Tensor,
        detail: Hashable = None,
        arguments: tuple[int, ...] = (),
    ) -> None:
        """Builds and launches a kernel, or launches again the one that an identical layer built.

        The node, the kernel's `own` further tensors and the `detail` must decide all its code.
        """
        layer = describe(self.node, own, self.allocator, self.valid_lengths)
        self.turn += 1
        key = layer.key, self.turn, detail, self.schedule
        if template := self._templates.get(key):
            self.plan.launches.append(template.launch(layer, self.allocator, arguments))
            return
        with self.kernel(*arguments) as k:
            build(k)
        launch = self.plan.launches[-1]
        self._templates[key] = Template.of(launch, k.memory.constants, layer, self.allocator)

    @contextmanager
    def repeat(self, count: int) -> Iterator[list[Launch]]:
        """Repeats the launches made inside. Those added to the list get the turn as argument 0.

        An op whose model chooses the count declares it in `Op.unrolled_launches`.
        """
        start, launches = len(self.plan.launches), self.plan.launches
        counting: list[Launch] = []
        yield counting
        body, launches[start:] = launches[start:], []
        for turn in range(count):
            launches += [
                replace(each, arguments=(turn, *each.arguments[1:])) if each in counting else each
                for each in body
            ]
