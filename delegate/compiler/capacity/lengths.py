"""Compares one graph at several shapes, to learn which extents vary, and which vary together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from delegate.errors import ModelError, require
from delegate.graph import Graph, Node, Shape, Tensor
from delegate.process import interrupts

Lengths = tuple[int | None, ...]  # for each axis, the number of its length, if that varies

OTHER_NODES = "its nodes depend on its shapes"


@dataclass(frozen=True)
class Actual:
    """The graph at some shapes, looked up by the bucket's nodes and tensors."""

    nodes: Mapping[Node, Node]
    tensors: Mapping[Tensor, Tensor]
    values: Sequence[int]  # of each length
    lengths: Mapping[Tensor, Lengths]

    def shape(self, tensor: Tensor) -> Shape:
        pairs = zip(tensor.shape, self.lengths[tensor], strict=True)
        return tuple(extent if number is None else self.values[number] for extent, number in pairs)


def _paired(bucket: Graph, other: Graph) -> tuple[dict[Node, Node], dict[Tensor, Tensor]]:
    require(len(bucket.nodes) == len(other.nodes), OTHER_NODES)
    nodes = dict(zip(bucket.nodes, other.nodes, strict=True))
    own: list[Tensor | None] = [*bucket.inputs, *bucket.outputs]
    others: list[Tensor | None] = [*other.inputs, *other.outputs]
    for a, b in nodes.items():
        own += a.inputs + a.outputs
        others += b.inputs + b.outputs
        alike = (a.op, a.params, a.activation) == (b.op, b.params, b.activation)
        require(alike and len(own) == len(others), OTHER_NODES)
        require(not a.bodies, "it has a loop or a branch")
    tensors: dict[Any, Any] = dict(zip(own, others, strict=True))
    require([tensors[each] for each in own] == others and not tensors.pop(None, None), OTHER_NODES)
    alike = all(x is y or (y and _kind(x) == _kind(y)) for x, y in tensors.items())
    require(alike, OTHER_NODES)
    return nodes, tensors


def _kind(tensor: Tensor) -> tuple[object, ...]:
    """What a tensor has in common at all shapes of one plan.

    So a length that varies is never zero.
    """
    empty_axes = [not extent for extent in tensor.shape]
    return tensor.dtype, empty_axes, tensor.quantization, tensor.data is None


class Variation:
    """Which axes of a bucket's tensors vary, and which share a length."""

    def __init__(self, bucket: Graph, examples: Sequence[Graph]) -> None:
        """Compares the examples with the bucket.

        An example that is unlike the bucket, as one of length 1 may be, is left out.
        """
        self._bucket, pairings = bucket, [_paired(bucket, bucket)]
        for example in examples:
            with interrupts.suppress(ModelError):
                pairings.append(_paired(bucket, example))
        numbers: dict[tuple[int, ...], int] = {}  # of each length, by its values
        self.lengths: dict[Tensor, Lengths] = {}
        for tensor in pairings[0][1]:
            by_axis = zip(*(tensors[tensor].shape for _, tensors in pairings), strict=True)
            self.lengths[tensor] = tuple(
                numbers.setdefault(x, len(numbers)) if min(x) < max(x) else None for x in by_axis
            )
        self.full, *self.examples = (
            Actual(*pairing, [values[at] for values in numbers], self.lengths)
            for at, pairing in enumerate(pairings)
        )

    def fits_bucket(self, actual: Actual) -> bool:
        return all(map(int.__le__, actual.values, self.full.values))

    def actual(self, graph: Graph) -> Actual:
        """Pairs a graph at new shapes with the bucket.

        Raises ModelError unless the graph varies as the examples did, within the bucket.
        """
        (nodes, tensors), values = _paired(self._bucket, graph), dict[int, int]()
        for shapes in {(x.shape, own.shape, self.lengths[x]) for x, own in tensors.items()}:
            for most, extent, number in zip(*shapes, strict=True):
                expected = most if number is None else values.setdefault(number, extent)
                require(extent == expected <= most, "its shapes do not fit")
        return Actual(nodes, tensors, [values[at] for at in range(len(values))], self.lengths)
