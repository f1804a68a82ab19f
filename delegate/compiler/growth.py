"""Gives symbolic shapes to a loop whose tensors grow, as a list of tokens does."""

import itertools
from collections.abc import Sequence

from delegate.errors import require
from delegate.executable.formulas import Operator
from delegate.graph import Graph, Shape
from delegate.symbolic import same
from delegate.symbolic.integers import example, example_shape, loops_of, symbol

Shapes = Sequence[Sequence[int]]
TYPICAL_EXTENT = 32


def grows(graph: Graph) -> bool:
    """Whether a specialised graph has a loop whose tensors grow."""
    return any(node.grows or any(map(grows, node.bodies)) for node in graph.nodes)


def differ(before: Shapes, after: Shapes) -> bool:
    """Whether a turn changes any shape, for the shapes at hand."""
    return [*map(example_shape, before)] != [*map(example_shape, after)]


def on_any_turn(loop: int, before: Shapes, after: Shapes) -> list[Shape]:
    """The shapes of a loop's state, with a symbol for each extent that its first turn changes."""
    require([*map(len, before)] == [*map(len, after)], "a turn changes a rank")
    pairs = [[*zip(x, y, strict=True)] for x, y in zip(before, after, strict=True)]
    changes = [(example(x), example(y)) for row in pairs for x, y in row if example(x - y)]
    # An extent of 1 would be taken for one that is broadcast, so a later turn is the example.
    later, numbers = any(0 <= old < new == 1 for old, new in changes), itertools.count()

    def extent(old: int, new: int) -> int:
        if not (step := example(new - old)):
            return old
        value = example(new) + max(step, 0) * later
        return symbol(Operator.STATE, (loop, next(numbers)), value, max(value, TYPICAL_EXTENT))

    return [tuple(itertools.starmap(extent, row)) for row in pairs]


def check(first: Shapes, any_turn: Shapes, following: Shapes) -> None:
    """Raises ModelError unless just the extents that have symbols change, each from its own."""
    require([*map(len, any_turn)] == [*map(len, following)], "a turn changes a rank")
    for initial, own, new in zip(
        *map(itertools.chain.from_iterable, (first, any_turn, following)), strict=True
    ):
        if own == initial:
            require(same(own, new), "a later turn changes another extent")
        else:
            require(loops_of(own) and loops_of(own) <= loops_of(new), "an extent settles")
