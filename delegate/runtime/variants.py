"""A partition for each set of input shapes that it has had lately."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from delegate.compiler.specialise import specialise
from delegate.graph import Array, Graph, Shape
from delegate.runtime.executors import Executor
from delegate.runtime.executors.padded import PaddedExecutor

MAX_PLANS = 8
MAX_PADDED = 256  # older variants that borrow a bucket's plan, and so hold little


class Variant:
    def __init__(self, whole: Graph, shapes: Sequence[Shape], fixed: dict[int, Array]) -> None:
        """Specialises a partition. `fixed` has the inputs whose values count too, by position."""
        self._whole, self.shapes, self.fixed = whole, tuple(shapes), fixed
        self.executor: Executor | None = None
        self.calls = 0
        self._graph: Graph | None = self._specialise()

    @property
    def graph(self) -> Graph:
        """The specialised graph, without the inputs and outputs whose values are fixed."""
        self._graph = self._graph or self._specialise()
        return self._graph

    def forget_graph(self) -> None:
        self._graph = None

    def release(self) -> None:
        if self.executor:
            self.executor.release()
        self.executor = None

    def _specialise(self) -> Graph:
        pairs = enumerate(zip(self._whole.inputs, self.shapes, strict=True))
        inputs = {x: replace(x, shape=shape, data=self.fixed.get(at)) for at, (x, shape) in pairs}
        graph = specialise(self._whole, inputs)
        read = {tensor for node in graph.nodes for tensor in node.present_inputs}
        self.outputs = graph.outputs
        self.input_positions = [
            position for position, x in enumerate(graph.inputs) if x.data is None and x in read
        ]
        return Graph(
            graph.nodes,
            tuple(graph.inputs[position] for position in self.input_positions),
            tuple(tensor for tensor in graph.outputs if tensor.data is None),
        )


class Variants:
    def __init__(self) -> None:
        self._recent: OrderedDict[Hashable, Variant] = OrderedDict()
        self._padded: OrderedDict[Hashable, Variant] = OrderedDict()

    def __iter__(self) -> Iterator[Variant]:
        return iter([*self._recent.values(), *self._padded.values()])

    def is_latest(self, key: Hashable) -> bool:
        return next(reversed(self._recent), None) == key

    def take(self, key: Hashable) -> Variant | None:
        return self._recent.pop(key, None) or self._padded.pop(key, None)

    def put(self, key: Hashable, variant: Variant) -> None:
        self._recent[key] = variant
        if len(self._recent) > MAX_PLANS:
            key, oldest = self._recent.popitem(last=False)
            if isinstance(oldest.executor, PaddedExecutor) and oldest.executor.is_small:
                oldest.forget_graph()
                self._padded[key] = oldest
            else:
                oldest.release()
        if len(self._padded) > MAX_PADDED:
            self._padded.popitem(last=False)
