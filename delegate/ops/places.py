"""Where a window of fixed size starts in a node's first input, for kernels and references."""

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.maths import Number
from delegate.errors import require
from delegate.graph import Array, Node, Tensor
from delegate.graph.control import WindowAtParams, WindowStart
from delegate.lowering.tensor_kernel import TensorKernel


def check_elements(node: Node, start: Tensor) -> None:
    count = node.params_as(WindowAtParams).elements
    require(start.size == count, f"its place must have {count} elements")


def load(k: TensorKernel, node: Node, start: Tensor, place: WindowStart, size: int) -> Index:
    """A window that does not fit fails the call, unfollowed."""
    first, room = _unwrapped(node, k.load(start, Index(place.element)), place, size)
    k.status.fail_when((first < 0) | (first > room), _misfit(node))
    return Index.from_data(first, room + 1)


def value(node: Node, start: Array, place: WindowStart, size: int) -> int:
    first, room = _unwrapped(node, start.item(place.element), place, size)
    require(0 <= first <= room, _misfit(node))
    return int(first)


def _unwrapped(node: Node, element: Number, place: WindowStart, size: int) -> tuple[Number, int]:
    """The start, and the most that it may be."""
    extent, first = node.input(0).shape[place.axis], element + place.offset
    if place.wraps_below is not None:
        first = maths.where(first < place.wraps_below, first + extent, first)
    return first, extent - size


def _misfit(node: Node) -> str:
    return f"node {node.index} takes a slice that does not fit in its input"
