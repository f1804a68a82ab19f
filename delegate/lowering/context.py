"""The context in which an op lowers its node: it builds kernels, and collects their launches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import Any

from delegate.codegen.index import Index
from delegate.codegen.kernel import Kernel, digest_of
from delegate.codegen.values import Value
from delegate.executable.weights import WeightStore
from delegate.graph import Array, Graph, Node, Shape, Tensor
from delegate.lowering.allocator import Allocator
from delegate.lowering.float16.policy import Precision
from delegate.lowering.plan import Launch, Plan
from delegate.lowering.templates import Template, describe
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.symbolic import assume_at_least, is_fixed, lesser
from delegate.symbolic.constraints import current
from delegate.symbolic.integers import terms_of, truth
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
        self.on_kernel: Callable[[Kernel], None] = lambda kernel: None
        self._kernels: dict[bytes, Kernel] = {}
        self._templates: dict[Hashable, tuple[Template | None, list[int]]] = {}
        self._is_hopeful = True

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
        k = TensorKernel(self.target, self.node, self.allocator, self.plan, self.in_epilogue)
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
        layer, constraints = describe(self.node, own, self.allocator), current()
        case, self.turn = constraints.case, self.turn + 1
        known = case.is_hopeful, *case.prover.facts.items(), *constraints.phases
        key = layer.key, self.turn, detail, self.schedule, known
        template, assumed = self._templates.get(key, (None, []))
        if template and all(assume_at_least(each, 0) for each in assumed):
            self.plan.launches.append(template.launch(layer, self.allocator, arguments))
            return
        earlier = len(case.assumptions)
        with self.kernel(*arguments) as k:
            build(k)
        template = Template.of(self.plan.launches[-1], k.memory.constants, layer, self.allocator)
        self._templates[key] = template, case.assumptions[earlier:]

    def by_cases(
        self, add: Callable[[], object], results: Sequence[Tensor], others: Sequence[Tensor] = ()
    ) -> None:
        """Adds launches that compute some results, and that run only if one of those is not empty.

        `add` may count on every free extent of the results and the others being at least 1. If it
        makes assumptions, it is called again for the shapes at which they fail.
        """
        if not any(each.size for each in results):
            return
        if not (constraints := self.plan.constraints):
            add()
            return
        launches, derived, turn, outer = (
            self.plan.launches,
            self.derived,
            self.turn,
            self._is_hopeful,
        )

        def add_version(is_hopeful: bool) -> list[int]:
            self.turn, self._is_hopeful = turn, is_hopeful
            self.derived = dict(derived)  # what one version derives, the other lacks
            with constraints.in_case(is_hopeful) as case:
                for extent in (x for each in (*results, *others) for x in each.shape):
                    case.prover.learn(terms_of(extent - 1))
                add()
            return case.assumptions

        first = len(launches)
        if assumptions := add_version(outer):
            remark, holds, second = self.remark, truth(reduce(lesser, assumptions)), len(launches)
            self.run_only_if(holds, first)
            add_version(is_hopeful=False)
            self.run_only_if(1 - holds, second)
            self.remark = remark
        self.run_only_if(truth(sum(each.size for each in results) - 1), first)
        self.derived, self._is_hopeful = derived, outer

    def run_only_if(self, needed: int, first: int) -> None:
        """Makes the launches from number `first` on depend on a size that is either 0 or 1."""
        launches = self.plan.launches
        launches[first:] = [replace(each, needed=each.needed * needed) for each in launches[first:]]

    @contextmanager
    def repeat(self, count: int) -> Iterator[list[Launch]]:
        """Repeats the launches made inside. Those added to the list get the turn as argument 0.

        An op whose model chooses the count declares it in `Op.unrolled_launches`.
        """
        start, launches = len(self.plan.launches), self.plan.launches
        counting: list[Launch] = []
        yield counting
        body, launches[start:] = launches[start:], []
        if body and not is_fixed(count):
            first, *others = (replace(each, counts=each in counting) for each in body)
            launches += replace(first, repeat=(len(body), count)), *others
            return
        for turn in range(count if body else 0):
            launches += [
                replace(each, arguments=(turn, *each.arguments[1:])) if each in counting else each
                for each in body
            ]
