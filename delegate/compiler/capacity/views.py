"""Pads reshapes, slices and transposes. One that would move the corner becomes a gather of rows."""

import math
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from delegate.compiler.capacity.lengths import Actual
from delegate.compiler.capacity.padder import Padder, ValidPart
from delegate.compiler.specialise import NO_SHAPE
from delegate.graph import Array, Node, Shape, Tensor
from delegate.graph.walk import Walk, strides_of
from delegate.ops.movement.base import Strided

Side = tuple[Walk, Shape, Shape]  # a view's walk, and the shapes of its source and of itself


@lru_cache(maxsize=256)  # a model's blocks all ask the same
def _keeps_corner(true: Side, full: Side) -> bool:
    (walk, source, output), (full_walk, full_source, full_output) = true, full
    want = walk.through(Walk.strided(source, strides_of(full_source)))
    got = Walk.strided(output, strides_of(full_output)).through(full_walk)
    return bool(want and got and (want.digits, want.offset) == (got.digits, got.offset))


def _in_corner(positions: Array, shape: Shape, full: Shape) -> Array:
    return np.asarray(np.ravel_multi_index(np.unravel_index(positions, shape or 1), full or 1))


class PaddedView:
    """A view of a padded tensor, which either keeps the true corner in place or needs a gather."""

    def __init__(
        self, padder: Padder, source: Tensor, output: Tensor, walk: Callable[[Actual], Walk]
    ) -> None:
        self._padder, self._source, self._output, self._walk = padder, source, output, walk
        self._full = self._side(padder.full)

    def keeps_corner(self, actual: Actual) -> bool:
        return not self._output.size or _keeps_corner(self._side(actual), self._full)

    def add_as_gather(self, at: Node) -> None:
        padder, source, output = self._padder, self._source, self._output
        row = math.gcd(*map(self._longest_row, [padder.full, *padder.examples]))
        padder.always(lambda actual: self._longest_row(actual) % row == 0)

        def table(actual: Actual) -> Array:
            walk, source_shape, shape = self._side(actual)
            starts, rows = np.arange(0, math.prod(shape), row), np.zeros(output.size // row, int)
            origins = Walk((walk.digits,), walk.offset).at(starts)
            places = _in_corner(starts, shape, output.shape) // row
            rows[places] = _in_corner(origins, source_shape, source.shape) // row
            return rows

        before, after = (
            padder.tensor(x, (None, None), shape=(x.size // row, row)) for x in (source, output)
        )
        if output.shape[:1] == after.shape[:1]:
            padder.lengths[after] = padder.lengths[output][0], None
            padder.set_valid_part(after, ValidPart(0))
        self._reshape(at, source, before)
        self._reshape(at, padder.gather(at, before, 0, table, after), output)

    def _reshape(self, at: Node, source: Tensor, output: Tensor) -> None:
        shape = Tensor.constant(np.array(output.shape, np.int32))
        self._padder.insert(at, "RESHAPE", (source, shape), output, NO_SHAPE)

    def _side(self, actual: Actual) -> Side:
        return self._walk(actual), actual.shape(self._source), actual.shape(self._output)

    def _longest_row(self, actual: Actual) -> int:
        """The longest row that lies unbroken in both tensors, true or padded."""
        walk = self._walk(actual)
        *outer, (extent, stride) = walk.digits or [(1, 1)]
        tails = (
            math.prod(x.shape[max(self._padder.axes(x), default=-1) + 1 :])
            for x in (self._source, self._output)
        )
        return math.gcd(*tails, extent if stride == 1 else 1, walk.offset, *(x for _, x in outer))


def add_strided(padder: Padder, node: Node, op: Strided) -> None:
    def walk(number: int, actual: Actual) -> Walk:
        return op.walks(actual.nodes[node])[number]

    source = node.input(op.source_position)
    outputs = [(at, x) for at, x in enumerate(node.outputs) if x.size]
    views = [PaddedView(padder, source, x, partial(walk, at)) for at, x in outputs]
    if padder.always(lambda actual: all(view.keeps_corner(actual) for view in views)):
        padder.add(node)
        same_rows = node.op == "RESHAPE" and source.shape[-1:] == node.output.shape[-1:]
        if same_rows and source in padder.zeroed:
            padder.zeroed.add(node.output)
        return
    for view in views:
        view.add_as_gather(node)
