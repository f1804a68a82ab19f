"""Flash decoding: split-K over the keys, where too few queries would leave a device idle.

The keys are divided into parts, and a second launch combines the parts' results.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping

from delegate.codegen import maths
from delegate.codegen.index import Index, flatten
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.values import Value, literal
from delegate.graph import Tensor
from delegate.graph.fused import AttentionParams
from delegate.kernels.attention.base import LOWEST, FlashAttention
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.symbolic import assume_at_least, greater, lesser, typical
from delegate.targets.target import Target

MOST_PARTS = 32  # one thread combines them


def lanes_of(target: Target, params: AttentionParams) -> int:
    return math.gcd(target.schedule.lanes, *params.sizes[3:])


def is_unbroken(params: AttentionParams) -> bool:
    return params.keys.walk.stride(2) == params.values.walk.stride(2) == 1


class SplitKeys(FlashAttention):
    """A flash attention that can split its keys into parts. Its vectors run along the depth."""

    @abstractmethod
    def choose_parts(self) -> int:
        """How many parts to make, which may follow the free sizes."""

    @abstractmethod
    def attend(self, k: TensorKernel, partial_results: Tensor | None) -> None: ...

    def parts_wanted(self, for_queries: Callable[[int, int], int]) -> int:
        """The parts that would fill the device, from a function of the groups and the rows.

        Free sizes that usually fill it as they are get one part, which spares the second launch.
        """
        usual_rows = typical(self.rows) if assume_at_least(self.rows, 2) else 1
        is_full = for_queries(typical(self.groups), usual_rows) <= 1
        return 1 if is_full else for_queries(greater(self.groups, 1), greater(self.rows, 1))

    def lower(self) -> None:
        lowering, self.lanes = self.lowering, lanes_of(self.lowering.target, self.params)
        self.parts = lesser(self.choose_parts(), MOST_PARTS)
        if self.parts == 1:
            lowering.launch(lambda k: self.attend(k, None))
            return
        # After each part's result come its peak and its total.
        shape = self.groups, self.rows, self.parts, self.value_depth + 2 * self.lanes
        partial = lowering.scratch(shape)
        lowering.launch(lambda k: self.attend(k, partial), partial)
        lowering.launch(lambda k: self._combine(k, partial), partial)

    def finish(
        self,
        k: TensorKernel,
        partial: Tensor | None,
        place: tuple[Index, Index, Index],
        results: Mapping[Index, Value],
        sums: tuple[Value, Value],
    ) -> None:
        """Stores some results of a group, row and part, given by column.

        `sums` has the part's peak and its total.
        """
        if partial is None:
            for column, result in results.items():
                at = self.params.result.at(*place[:2], column)
                k.write(self.node.output, at, result / sums[1])
            return
        ends = {Index(self.value_depth + i * self.lanes): each for i, each in enumerate(sums)}
        for column, each in {**results, **ends}.items():
            k.write(partial, flatten([*place, column], partial.shape), each.splat(self.lanes))

    def _combine(self, k: TensorKernel, partial: Tensor) -> None:
        lanes, depth = self.lanes, self.value_depth
        with k.grid(self.groups, self.rows, depth // lanes) as (group, row, vector):

            def load(part: Index, column: Index | int, width: int = 1) -> Value:
                return k.load(partial, flatten([group, row, part, column], partial.shape), width)

            peak, total = k.variable(literal(LOWEST, FLOAT32)), k.variable(literal(0, FLOAT32))
            result = k.variable(literal(0, FLOAT32, lanes))
            with k.loop(self.parts) as part:
                k.assign(peak, maths.maximum(peak, load(part, depth)))
            with k.loop(self.parts) as part:
                factor = k.variable(maths.exp(load(part, depth) - peak))
                k.assign(total, total + factor * load(part, depth + lanes))
                k.assign(result, result + load(part, vector * lanes, lanes) * factor)
            at = self.params.result.at(group, row, vector * lanes)
            k.write(self.node.output, at, result / total)
