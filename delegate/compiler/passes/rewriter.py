"""Follows tensors through the views that make and read them, for passes that replace nodes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from delegate import ops
from delegate.graph import Graph, Node, Tensor, consumers_of
from delegate.graph.params import Activation
from delegate.graph.walk import Walk, strides_of
from delegate.ops.movement.base import Strided

RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")


class Seen(NamedTuple):
    """A tensor through a view, times a number, and the nodes that need not run for that."""

    tensor: Tensor
    walk: Walk
    scale: float = 1.0
    passed: tuple[Node, ...] = ()


def scalar_of(tensor: Tensor) -> float | None:
    return float(tensor.data.item()) if tensor.data is not None and tensor.size == 1 else None


def is_plain(node: Node) -> bool:
    return node.activation is Activation.NONE and node.output.dtype == "float32"


def scaling(node: Node) -> tuple[Tensor, float] | None:
    """The tensor that a node multiplies by an ordinary constant, and that constant."""
    if node.op not in ("MUL", "DIV") or not is_plain(node):
        return None
    for tensor, other in (node.present_inputs, node.present_inputs[::-1])[: 1 + (node.op == "MUL")]:
        if (number := scalar_of(other)) and 1e-6 < abs(number) < 1e6:
            return tensor, number if node.op == "MUL" else 1 / number
    return None


class Rewriter:
    """Replaces groups of a graph's nodes, and drops the views that nothing reads any more."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.consumers = graph, consumers_of(graph.nodes)
        self.makers = {tensor: node for node in graph.nodes for tensor in node.outputs}
        self.outputs = set(graph.outputs)
        self.replaced: dict[Node, Node | None] = {}
        self._passed: set[Node] = set()

    def only_reader(self, tensor: Tensor) -> Node | None:
        readers = self.consumers[tensor]
        alone = len(readers) == 1 and tensor not in self.outputs
        return readers[0] if alone and readers[0] not in self.replaced else None

    def private_maker(self, tensor: Tensor) -> Node | None:
        """The node that makes a tensor for one reader alone."""
        maker = self.makers.get(tensor) if self.only_reader(tensor) else None
        return None if maker in self.replaced else maker

    def source(
        self, seen: Seen, suits: Callable[[Walk], bool], scales: bool = False
    ) -> Seen | None:
        """The earliest tensor that has the same elements, in a layout that suits."""
        best = seen if suits(seen.walk) else None
        while (maker := self.makers.get(seen.tensor)) and maker not in self.replaced:
            op, passed = ops.lookup(maker), (*seen.passed, maker)
            if scales and (scaled := scaling(maker)):
                seen = Seen(scaled[0], seen.walk, seen.scale * scaled[1], passed)
            elif isinstance(op, Strided) and (
                walk := seen.walk.through(op.walks(maker)[maker.outputs.index(seen.tensor)])
            ):
                seen = Seen(maker.input(op.source_position), walk, seen.scale, passed)
            else:
                break
            best = seen if suits(seen.walk) else best
        return best

    def sink(self, tensor: Tensor, walks: list[Walk]) -> tuple[Tensor, list[Walk], list[Node]]:
        """The last tensor that just reorders this one, in which the walks' rows stay unbroken."""
        best, passed = (tensor, walks, list[Node]()), list[Node]()
        while (reader := self.only_reader(tensor)) and reader.op in (*RESHAPES, "TRANSPOSE"):
            op = ops.lookup(reader)
            assert isinstance(op, Strided)
            inverse = _inverse(op.walks(reader)[0])
            walks = [x for x in (walk.through(inverse) for walk in walks) if x]
            if len(walks) < len(best[1]):
                break
            tensor, passed = reader.output, [*passed, reader]
            if all(walk.stride(-1) == 1 for walk in walks):
                best = tensor, walks, passed
        return best

    def put(self, node: Node, old: Sequence[Node], passed: Iterable[Node] = ()) -> None:
        """Puts a node in place of the old ones, to run where the last of them did.

        The passed nodes go too, unless something reads them.
        """
        self.replaced |= dict.fromkeys(old) | {old[-1]: node}
        self._passed.update(passed)

    def result(self) -> Graph:
        kept, needed = [], set(self.outputs)
        for node in filter(None, (self.replaced.get(x, x) for x in reversed(self.graph.nodes))):
            if node not in self._passed or not needed.isdisjoint(node.outputs):
                kept.append(node)
                needed.update(node.present_inputs)
        return replace(self.graph, nodes=tuple(reversed(kept)))


def _inverse(order: Walk) -> Walk:
    """Inverts a reordering: its walk over its input becomes the input's walk over its output."""
    places = strides_of([extent for extent, _ in order.digits])
    # The strides are products of ever more of the extents, whatever values those have.
    waiting, unit = list(zip(order.digits, places, strict=True)), 1
    pairs: list[tuple[tuple[int, int], int]] = []
    while waiting:
        pairs.insert(0, min(waiting, key=lambda pair: pair[0][1] != unit))
        waiting.remove(pairs[0])
        unit *= pairs[0][0][0]
    return Walk.strided([extent for (extent, _), _ in pairs], [place for _, place in pairs])


def bindings_of(node: Node) -> int:
    """How many bindings a node that a pass has made takes.

    All constants share one, but scalars need none.
    """
    inputs = set(node.present_inputs)
    constants = any(each.data is not None and each.size > 1 for each in inputs)
    return sum(each.data is None for each in inputs) + constants + len(node.outputs)
