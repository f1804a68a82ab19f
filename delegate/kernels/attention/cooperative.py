"""Flash attention on a GPU, where a split-K group has a few queries and a key for each thread.

Each thread scores its own key, and passes that through shared memory. Each then sums its own vector
of the values. So no thread holds a whole query or result, for which it would lack the registers.
"""

import math
import operator
from contextlib import AbstractContextManager
from functools import partial

from delegate.codegen import maths
from delegate.codegen.index import Index, block_start
from delegate.codegen.kernel import Space, Storage, View
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.split_k import MANY_THREADS, cooperative_reduce, gathered
from delegate.codegen.values import Value, literal, stack
from delegate.graph import Tensor
from delegate.graph.fused import AttentionParams
from delegate.kernels.attention.base import LOWEST, any_seen
from delegate.kernels.attention.split_keys import SplitKeys, is_unbroken, lanes_of
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div, power_of_two_from, power_of_two_within
from delegate.symbolic import fitting, greater, lesser
from delegate.targets.target import Target

LEAST_SPLIT_K = 8  # threads
REGISTERS_A_QUERY = 3
TIGHT_UNROLL = 4


def _split_k(target: Target, params: AttentionParams) -> int:
    return max(power_of_two_from(params.sizes[4] // lanes_of(target, params)), LEAST_SPLIT_K)


def _loop(k: TensorKernel, count: int) -> AbstractContextManager[Index]:
    return k.loop(count, TIGHT_UNROLL, rolled=True) if k.schedule.is_tight else k.loop(count)


def _by_query(scores: Value, peaks: Value) -> list[tuple[list[Value], Value]]:
    return [([scores.part(lane)], peaks.part(lane)) for lane in range(peaks.lanes)]


class Cooperative(SplitKeys):
    @classmethod
    def suits(cls, target: Target, params: AttentionParams) -> bool:
        return is_unbroken(params) and _split_k(target, params) <= target.schedule.split_k

    def choose_parts(self) -> int:
        schedule, self._size = self.lowering.schedule, _split_k(self.lowering.target, self.params)
        most = power_of_two_within(min(schedule.lanes, schedule.registers // REGISTERS_A_QUERY))
        self._height, self._steps = fitting(self.rows, most), ceil_div(self.keys, self._size)
        self.lowering.remark = f"{self._height} queries by {self._size} keys"
        tiles = ceil_div(max(schedule.workers, MANY_THREADS), self._size)
        wanted = self.parts_wanted(
            lambda groups, rows: ceil_div(tiles, groups * ceil_div(rows, self._height))
        )
        if wanted == 1:
            return 1
        turns = ceil_div(self._steps, greater(lesser(wanted, self._steps), 1))
        return greater(ceil_div(self._steps, greater(turns, 1)), 1)

    def attend(self, k: TensorKernel, partial_results: Tensor | None) -> None:
        height, size, lanes = self._height, self._size, self.lanes
        turns, tiles = ceil_div(self._steps, self.parts), ceil_div(self.rows, height)
        with k.split_grid(self.groups, self.parts, tiles, size=size) as (group, part, tile):
            scores, weights = (
                k.array(Space.SHARED, Storage.FLOAT32, k.group_size * height) for _ in range(2)
            )
            row, k_lane = block_start(tile, height, self.rows), k.split_k.lane
            column = k_lane.clamped(self.value_depth // lanes) * lanes
            peak, total = (k.variable(literal(each, FLOAT32, height)) for each in (LOWEST, 0))
            results = [k.variable(literal(0, FLOAT32, lanes)) for _ in range(height)]

            def of_lane(array: View, other: Index) -> Value:
                return array.load((k.member - k_lane + other) * height, height)

            with k.loop(turns) as turn:
                first = (part * turns + turn) * size
                score = self._scores(k, group, row, first + k_lane, peak)
                k.store(scores, k.member * height, score)
                k.barrier()
                best = gathered(k, maths.larger, size, partial(of_lane, scores))
                earlier = k.variable(peak)
                k.assign(peak, maths.larger(peak, best))
                factor, weight = (k.variable(maths.exp(x - peak)) for x in (earlier, score))
                k.assign(total, total * factor + weight)
                k.store(weights, k.member * height, weight)
                k.barrier()
                with k.when(any_seen(_by_query(best, peak))):
                    for number, result in enumerate(results):
                        k.assign(result, result * factor.part(number))
                    with _loop(k, size) as other:
                        at = group, (first + other).clamped(self.keys), column
                        value, own = (
                            self.load(k, self.params.values, at, lanes),
                            of_lane(weights, other),
                        )
                        for number, result in enumerate(results):
                            k.assign(result, maths.multiply_add(value, own.part(number), result))
            totals = cooperative_reduce(k, operator.add, total)
            for number, result in enumerate(results):
                sums = peak.part(number), totals.part(number)
                self.finish(k, partial_results, (group, row + number, part), {column: result}, sums)

    def _scores(self, k: TensorKernel, group: Index, row: Index, key: Index, peak: Value) -> Value:
        """Scores one key, with a query in each lane."""
        params, lanes, own = self.params, self.lanes, key.clamped(self.keys)
        rows = [row + number for number in range(self._height)]
        sums = [k.variable(literal(0, FLOAT32)) for _ in rows]
        masks = [
            k.variable(stack([self.mask(k, stage, (group, each, own), 1) for each in rows]))
            for stage in self.stages
        ]
        with (
            k.when(not masks or any_seen(_by_query(self.offset(masks), peak))),
            _loop(k, self.depth // lanes) as step,
        ):
            keys = self.load(k, params.keys, (group, own, step * lanes), lanes)
            for each, total in zip(rows, sums, strict=True):
                query = self.load(k, params.queries, (group, each, step * lanes), lanes)
                for lane in range(lanes):
                    k.assign(total, maths.multiply_add(query.part(lane), keys.part(lane), total))
        score = self.score(stack(sums) * params.scale, masks)
        return k.variable(maths.where(key < self.keys, score, -math.inf))
