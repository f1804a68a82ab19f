"""Runs a graph on a plan that was compiled for larger shapes."""

from collections.abc import Sequence

import numpy as np

from delegate.compiler.capacity import PaddedGraph
from delegate.compiler.capacity.padder import corner
from delegate.graph import Array, Shape
from delegate.report import LayerProfile
from delegate.runtime.executors.base import Executor

SMALL_BYTES = 1 << 15


class ShapeBucket:
    """A graph compiled for a shape bucket, with arrays that stage its padded inputs and outputs."""

    def __init__(self, shapes: Sequence[Shape], padded: PaddedGraph, executor: Executor) -> None:
        self.shapes, self.padded, self.executor = tuple(shapes), padded, executor
        inputs = padded.graph.inputs[: -len(padded.feeds)]
        # The pages of an array that is never used are never touched.
        self.staging = [np.zeros(x.shape, x.dtype) for x in (*inputs, *padded.graph.outputs)]


class PaddedExecutor(Executor):
    def __init__(self, bucket: ShapeBucket, feeds: Sequence[Array]) -> None:
        self.bucket, self._feeds, self.launches = bucket, feeds, bucket.executor.launches

    @property
    def is_small(self) -> bool:
        return sum(each.nbytes for each in self._feeds) <= SMALL_BYTES

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> set[int]:
        pairs = zip((*inputs, *outputs), self.bucket.staging, strict=True)
        arrays = [own if own.shape == staged.shape else staged for own, staged in pairs]
        sources, sinks = arrays[: len(inputs)], arrays[len(inputs) :]
        for own, staged in zip(inputs, sources, strict=True):
            if staged is not own:
                staged[corner(own.shape)] = own
        damaged = self.bucket.executor.run([*sources, *self._feeds], sinks)
        for own, staged in zip(outputs, sinks, strict=True):
            if staged is not own:
                own[...] = staged[corner(own.shape)]
        return damaged

    def profile(self) -> tuple[LayerProfile, ...]:
        return self.bucket.executor.profile()

    def release(self) -> None:
        """Frees nothing, as the bucket serves other shapes too."""
