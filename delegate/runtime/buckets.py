"""Shape buckets: after a partition's first few shapes, each new one shares a larger plan."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from delegate.backends.base import KernelDevice
from delegate.compiler.capacity import Fit, PaddedGraph, pad
from delegate.errors import DeviceError, ModelError
from delegate.graph import Graph, Shape
from delegate.process import interrupts
from delegate.runtime.executors import Executor
from delegate.runtime.executors.padded import PaddedExecutor, ShapeBucket
from delegate.runtime.variants import MAX_PLANS, Variant, Variants
from delegate.sizes import ceil_div, power_of_two_from

log = logging.getLogger(__name__)

FIRST_FEW = 3  # shapes that are compiled as they are
MOST_EXAMPLES = 6
MOST_WASTE = 1.5
COPY_COST = 200  # in operations, of an element to or from a GPU, which gets the padding too
STEPS = 8  # buckets up to each power of two, for a graph that cannot skip its padding


class ShapeBuckets:
    def __init__(self, whole: Graph, variants: Variants) -> None:
        self._whole, self._variants = whole, variants
        self._examples = deque[tuple[Sequence[Shape], Graph]](maxlen=MOST_EXAMPLES)
        self._compiled: list[ShapeBucket] = []

    @property
    def executors(self) -> list[Executor]:
        return [each.executor for each in self._compiled]

    def executor_for(
        self, variant: Variant, device: KernelDevice, build: Callable[[Graph], Executor]
    ) -> Executor | None:
        """An executor on a bucket, or None if the variant should have a plan of its own."""
        if not any(x.size for node in variant.graph.nodes for x in node.outputs):
            return None  # it has no kernels to share, and shows nothing of how the others vary
        copy_cost = 0 if device.shares_host_memory else COPY_COST
        for bucket in self._compiled:
            if all(map(_is_within, variant.shapes, bucket.shapes)):
                with interrupts.suppress(ModelError):
                    feeds, waste = bucket.padded.fit(variant.graph, copy_cost)
                    if waste <= MOST_WASTE or bucket.shapes == self._nearest(variant.shapes):
                        return PaddedExecutor(bucket, feeds)
        if all(shapes != variant.shapes for shapes, _ in self._examples):
            self._examples.append((variant.shapes, variant.graph))
        if len(self._examples) <= FIRST_FEW:
            return None
        try:
            shapes, padded, fit = self._choose(variant, copy_cost)
            bucket = ShapeBucket(shapes, padded, build(padded.graph))
        except (ModelError, DeviceError) as error:
            interrupts.reraise(error)
            log.info("compiling for shapes %s alone, since %s", variant.shapes, str(error))
            return None
        self._keep(bucket)
        return PaddedExecutor(bucket, fit.feeds)

    def release(self) -> None:
        for bucket in list(self._compiled):
            self._drop(bucket)

    def _choose(self, variant: Variant, copy_cost: int) -> tuple[Sequence[Shape], PaddedGraph, Fit]:
        """Chooses the first bucket that wastes little, or else the least wasteful."""
        found, failure = [], "its ranks vary"
        examples = [graph for _, graph in self._examples]
        for shapes in dict.fromkeys(self._candidates(variant.shapes)):
            try:
                padded = pad(Variant(self._whole, shapes, {}).graph, examples)
                fit = padded.fit(variant.graph, copy_cost)
            except ModelError as error:
                interrupts.reraise(error)
                failure = str(error)  # the error itself would keep the program's frames alive
                continue
            if fit.waste <= MOST_WASTE:
                return shapes, padded, fit
            found.append((shapes, padded, fit))
        if not found:
            raise ModelError(failure)
        return min(found, key=lambda each: each[2].waste)

    def _candidates(self, shapes: Sequence[Shape]) -> Iterator[tuple[Shape, ...]]:
        """Yields buckets to try: a model may need lengths to keep a ratio, a gap or a limit."""
        yield self._resized(shapes, lambda _, most: power_of_two_from(most))
        yield self._resized(shapes, lambda own, _: power_of_two_from(own))
        yield self._nearest(shapes)
        yield self._resized(shapes, lambda own, _: 2 * own)
        axes = itertools.chain(*self._extents(shapes))
        longest = max((seen[0] for seen in axes if min(seen) < max(seen)), default=0)
        yield self._resized(shapes, lambda own, _: own + longest)
        yield self._resized(shapes, lambda _, most: most)

    def _nearest(self, shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        def rounded(extent: int, _: int) -> int:
            step = max(power_of_two_from(extent) // STEPS, 1)
            return ceil_div(extent, step) * step

        return self._resized(shapes, rounded)

    def _resized(
        self, shapes: Sequence[Shape], resize: Callable[[int, int], int]
    ) -> tuple[Shape, ...]:
        """Applies `resize` to each extent that has varied, and to the most that it has been."""
        return tuple(
            tuple(resize(seen[0], max(seen)) if min(seen) < max(seen) else seen[0] for seen in axes)
            for axes in self._extents(shapes)
        )

    def _extents(self, shapes: Sequence[Shape]) -> Iterator[list[tuple[int, ...]]]:
        """Yields each input's extents, by axis: the present one, then those in the examples."""
        for position, shape in enumerate(shapes):
            earlier = (each[position] for each, _ in self._examples)
            yield list(zip(shape, *(x for x in earlier if len(x) == len(shape)), strict=True))

    def _keep(self, bucket: ShapeBucket) -> None:
        for each in [x for x in self._compiled if x.shapes == bucket.shapes]:
            self._drop(each)
        if len(self._compiled) >= MAX_PLANS:
            self._drop(self._compiled[-1])
        self._compiled.insert(0, bucket)

    def _drop(self, bucket: ShapeBucket) -> None:
        self._compiled.remove(bucket)
        for variant in self._variants:
            if isinstance(variant.executor, PaddedExecutor) and variant.executor.bucket is bucket:
                variant.release()
        bucket.executor.release()


def _is_within(shape: Shape, bucket: Shape) -> bool:
    return len(shape) == len(bucket) and all(map(int.__le__, shape, bucket))
