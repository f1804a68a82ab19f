"""Reads a tensor as if it had a larger shape, in as few loads as that allows."""

import math
from collections.abc import Callable

from delegate.codegen.index import Index, broadcast_position
from delegate.codegen.permutations import load_scattered
from delegate.codegen.values import Value
from delegate.graph import Shape
from delegate.targets.target import Limits


def uniform_run(shape: Shape, source: Shape) -> int:
    """How many trailing elements of `shape` read `source` either all in order or all the same."""
    padded = (1,) * (len(shape) - len(source)) + source
    axes = [
        (extent, own == extent) for extent, own in zip(shape, padded, strict=True) if extent > 1
    ]
    run = 1
    for extent, kept in reversed(axes):
        if kept != axes[-1][1]:
            break
        run *= extent
    return run


def uniform_rows(shape: Shape, source: Shape, run: int) -> int:
    """As `uniform_run`, for the axes ahead of the trailing ones that hold `run` elements."""
    padded = (1,) * (len(shape) - len(source)) + source
    ahead = next(axis for axis in range(len(shape) + 1) if math.prod(shape[axis:]) == run)
    return uniform_run(shape[:ahead], padded[:ahead])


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

    run = uniform_run(shape, source)
    in_one_run = (
        run == math.prod(shape)
        or (run % lanes == 0 and position.is_multiple_of(lanes))
        or any((position % span).high + lanes <= span for span in (run, shape[-1]))
    )
    if not in_one_run:
        return load_scattered(limits, load, [origin(position + lane) for lane in range(lanes)])
    if origin(Index(run - 1)).offset == 0:
        return load(origin(position), 1).splat(lanes)
    return load(origin(position), lanes)
