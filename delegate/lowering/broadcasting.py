"""Reads a tensor as if it had a larger shape, in as few loads as that allows."""

import math
from collections.abc import Callable

from delegate.codegen.index import Index, broadcast_position
from delegate.codegen.permutations import load_scattered
from delegate.codegen.values import Value
from delegate.graph import Shape
from delegate.symbolic import gcd, surely_less
from delegate.targets.target import Limits


def uniform_from(shape: Shape, source: Shape, end: int) -> int:
    """The first of the axes before `end` that read `source` either all in order or all the same."""
    padded = (1,) * (len(shape) - len(source)) + source
    kept = [(axis, padded[axis] != 1) for axis in range(end) if shape[axis] != 1]
    return max((axis + 1 for axis, own in kept if own != kept[-1][1]), default=0)


def load_broadcast(
    limits: Limits,
    load: Callable[[Index, int], Value],
    source: Shape,
    shape: Shape,
    position: Index,
    lanes: int,
) -> Value:
    """Loads the elements at a position in `shape` from a source that is broadcast to it.

    `load` takes a position in `source`, and a number of lanes.
    """

    def origin(at: Index) -> Index:
        return broadcast_position(at, shape, source)

    run = math.prod(shape[uniform_from(shape, source, len(shape)) :])
    in_one_run = (
        run == math.prod(shape)
        or (gcd(run) % lanes == 0 and position.is_multiple_of(lanes))
        or any(surely_less((position % span).high + lanes - 1, span) for span in (run, shape[-1]))
    )
    if not in_one_run:
        return load_scattered(limits, load, [origin(position + lane) for lane in range(lanes)])
    pairs = zip(reversed(shape), reversed(source), strict=False)
    if next((own for extent, own in pairs if extent != 1), 1) == 1:
        return load(origin(position), 1).splat(lanes)
    return load(origin(position), lanes)
