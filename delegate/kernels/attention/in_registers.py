"""Flash attention on a GPU, for heads so small that a thread holds whole queries and results."""

import math
from collections.abc import Sequence
from functools import reduce

from delegate.codegen import maths
from delegate.codegen.index import Index, block_start
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.split_k import MANY_THREADS
from delegate.codegen.values import Value, Variable, literal
from delegate.graph import Tensor
from delegate.graph.fused import AttentionParams
from delegate.kernels.attention.base import LOWEST, any_seen
from delegate.kernels.attention.split_keys import SplitKeys, is_unbroken, lanes_of
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div
from delegate.symbolic import fitting, greater, lesser, surely_less
from delegate.targets.target import Target

MOST_QUERIES, MOST_KEYS = 2, 8  # that a thread has at a time
FEWEST_STEPS = 2  # in a part


def _fitting_queries(target: Target, params: AttentionParams) -> int:
    """Counts the queries that fit in a thread's registers.

    Each also needs a vector of scores, and they share one of inputs.
    """
    schedule = target.schedule
    return (schedule.registers - 1) // (ceil_div(sum(params.sizes[3:]), schedule.lanes) + 1)


class InRegisters(SplitKeys):
    @classmethod
    def suits(cls, target: Target, params: AttentionParams) -> bool:
        return (
            is_unbroken(params)
            and target.schedule.split_k > 1
            and _fitting_queries(target, params) > 0
        )

    def choose_parts(self) -> int:
        target = self.lowering.target
        self._height = fitting(self.rows, min(_fitting_queries(target, self.params), MOST_QUERIES))
        self._step = MOST_KEYS if self._height > 1 else MOST_KEYS // 2
        self._steps = ceil_div(self.keys, self._step)
        self.lowering.remark = f"{self._height} queries by {self._step} keys"
        threads = max(target.schedule.workers, MANY_THREADS)
        wanted = self.parts_wanted(
            lambda groups, rows: ceil_div(threads, groups * ceil_div(rows, self._height))
        )
        return greater(lesser(wanted, self._steps // FEWEST_STEPS), 1)

    def attend(self, k: TensorKernel, partial_results: Tensor | None) -> None:
        params, height, step = self.params, self._height, self._step
        lanes, turns = lanes_of(self.lowering.target, params), ceil_div(self._steps, self.parts)
        columns = [*map(Index, range(0, self.value_depth, lanes))]
        with k.grid(self.groups, self.parts, ceil_div(self.rows, height)) as (group, part, tile):
            first_row = block_start(tile, height, self.rows)
            rows = [first_row + number for number in range(height)]
            queries = [
                [
                    k.variable(self.load(k, params.queries, (group, row, at), lanes) * params.scale)
                    for at in map(Index, range(0, self.depth, lanes))
                ]
                for row in rows
            ]
            peaks, totals = ([k.variable(literal(x, FLOAT32)) for _ in rows] for x in (LOWEST, 0))
            results = [[k.variable(literal(0, FLOAT32, lanes)) for _ in columns] for _ in rows]
            with k.loop(turns) as turn, k.when(part * turns + turn < self._steps):
                number = (part * turns + turn).known_within(self._steps)
                key = self.step_start(number, step)
                masks = [self._masks(k, group, row, key) for row in rows]
                offsets = ([*map(self.offset, own)] for own in masks)
                with k.when(not params.masks or any_seen(zip(offsets, peaks, strict=True))):
                    scores = self._scores(k, queries, masks, (group, key), number * step - key)
                    weights = [
                        self._weigh(k, *own)
                        for own in zip(scores, peaks, totals, results, strict=True)
                    ]
                    for offset in range(step):
                        for vector, column in enumerate(columns):
                            value = self.load_by_key(
                                k, params.values, (group, key + offset, column), lanes
                            )
                            for own, sums in zip(weights, results, strict=True):
                                added = maths.multiply_add(value, own[offset], sums[vector])
                                k.assign(sums[vector], added)
            for row, sums, peak, total in zip(rows, results, peaks, totals, strict=True):
                by_column = dict(zip(columns, sums, strict=True))
                self.finish(k, partial_results, (group, row, part), by_column, (peak, total))

    def _masks(self, k: TensorKernel, group: Index, row: Index, key: Index) -> list[list[Value]]:
        """The stages' values for each of a step's keys."""
        lanes = k.schedule.lanes
        vectors = [
            [*map(k.variable, self.masks(k, (group, row, key + at), lanes))]
            for at in range(0, self._step, lanes)
        ]
        return [[x.part(lane) for x in stages] for stages in vectors for lane in range(lanes)]

    def _scores(
        self,
        k: TensorKernel,
        queries: Sequence[Sequence[Value]],
        masks: Sequence[Sequence[Sequence[Value]]],
        place: tuple[Index, Index],
        repeated: Index,
    ) -> list[list[Variable]]:
        """Scores a step's keys, by query and key.

        The last step moves back, and keys that it repeats do not count. Nor do any past the end.
        """
        (group, key), lanes = place, queries[0][0].lanes
        scores: list[list[Variable]] = [[] for _ in queries]
        for offset in range(self._step):
            sums = [k.variable(literal(0, FLOAT32)) for _ in queries]
            for vector in range(len(queries[0])):
                at = group, key + offset, Index(vector * lanes)
                own = self.load_by_key(k, self.params.keys, at, lanes)
                for query, total in zip(queries, sums, strict=True):
                    for lane in range(lanes):
                        factors = query[vector].part(lane), own.part(lane)
                        k.assign(total, maths.multiply_add(*factors, total))
            is_new = surely_less(-self.keys % self._step, offset + 1) or repeated < offset + 1
            counts = is_new & (Index(self.keys) >= offset + 1)
            for row, total, mask in zip(scores, sums, masks, strict=True):
                score = self.score(total, mask[offset])
                row.append(k.variable(maths.where(counts, score, -math.inf)))
        return scores

    def _weigh(
        self,
        k: TensorKernel,
        scores: Sequence[Value],
        peak: Variable,
        total: Variable,
        results: Sequence[Variable],
    ) -> list[Variable]:
        """Takes one step of a query's online softmax, and gives the weights of the step's keys.

        The sums so far are brought to the new peak.
        """
        earlier = k.variable(peak)
        k.assign(peak, reduce(maths.larger, scores, peak))
        factor, *weights = (k.variable(maths.exp(each - peak)) for each in (earlier, *scores))
        k.assign(total, sum(weights, total * factor))
        for result in results:
            k.assign(result, result * factor)
        return weights
