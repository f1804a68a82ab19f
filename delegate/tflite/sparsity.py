"""Expands TFLite's sparse tensor format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from delegate.errors import require
from delegate.graph import Array, Shape


@dataclass(frozen=True)
class Level:
    """One axis in traversal order: dense, or compressed as in a CSR matrix."""

    dense_size: int
    segments: Sequence[int] | None = None
    indices: Sequence[int] = ()


def densify(
    values: Array,
    shape: Shape,
    order: Sequence[int],
    block_map: Sequence[int],
    levels: Sequence[Level],
) -> Array:
    """`order` lists the axes as stored: the tensor's own, then one for each blocked axis."""
    rank = len(shape)
    require(
        sorted(order) == list(range(rank + len(block_map)))
        and len(levels) == len(order)
        and len(set(block_map)) == len(block_map)
        and all(0 <= axis < rank for axis in block_map),
        "its sparsity does not describe its axes",
    )
    extents = list(shape)
    steps = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for number, axis in enumerate(block_map):
        block = levels[order.index(rank + number)].dense_size
        require(block > 0 and shape[axis] % block == 0, "its sparse blocks do not tile it")
        extents.append(block)
        steps.append(steps[axis])
        extents[axis], steps[axis] = shape[axis] // block, steps[axis] * block

    # Each position so far has a value or a segment, so a file cannot ask for more than it holds.
    most = max([len(values), *(len(level.segments or ()) for level in levels)])
    positions: Array = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.segments is None:
            require(level.dense_size == extents[axis], "its sparsity does not match its shape")
            require(len(positions) * extents[axis] <= most, "its sparse data is too short")
            positions = np.add.outer(positions, np.arange(extents[axis]) * steps[axis]).ravel()
            continue
        segments, indices = np.array(level.segments, np.int64), np.array(level.indices, np.int64)
        require(
            len(segments) == len(positions) + 1
            and (segments[0], segments[-1]) == (0, len(indices))
            and (np.diff(segments) >= 0).all()
            and ((indices >= 0) & (indices < extents[axis])).all(),
            "its sparse indices are out of range",
        )
        positions = np.repeat(positions, np.diff(segments)) + indices * steps[axis]
    require(len(positions) <= len(values), "it has fewer values than sparse indices")
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[positions] = values[: len(positions)]
    return dense.reshape(shape)
