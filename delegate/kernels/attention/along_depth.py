"""Flash attention with one query for each thread, as suits a processor that decodes one token."""

import math
import operator
from functools import reduce

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.permutations import across_lanes
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.values import Value, Variable, lane_numbers, literal, stack
from delegate.graph import Tensor
from delegate.graph.fused import AttentionParams
from delegate.kernels.attention.base import LOWEST
from delegate.kernels.attention.split_keys import SplitKeys, is_unbroken, lanes_of
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div
from delegate.symbolic import greater, lesser
from delegate.targets.target import Target

MOST_VECTORS = 64  # that hold a query and its result
MOST_KEYS = 8  # in a step, each of which has code of its own
FEWEST_STEPS = 4  # for each thread that shares a query


class AlongDepth(SplitKeys):
    @classmethod
    def suits(cls, target: Target, params: AttentionParams) -> bool:
        fits = sum(params.sizes[3:]) <= MOST_VECTORS * lanes_of(target, params)
        return is_unbroken(params) and fits and target.schedule.split_k == 1

    def choose_parts(self) -> int:
        schedule = self.lowering.schedule
        self._step = min(schedule.lanes, MOST_KEYS)
        self._steps = ceil_div(self.keys, self._step)
        wanted = self.parts_wanted(lambda groups, rows: schedule.workers // (groups * rows))
        return greater(lesser(wanted, self._steps // FEWEST_STEPS), 1)

    def attend(self, k: TensorKernel, partial_results: Tensor | None) -> None:
        params, lanes, turns = self.params, self.lanes, ceil_div(self._steps, self.parts)
        with k.grid(self.groups, self.parts, self.rows) as (group, part, row):
            query = [
                k.variable(self.load(k, params.queries, (group, row, at), lanes) * params.scale)
                for at in map(Index, range(0, self.depth, lanes))
            ]
            columns = range(0, self.value_depth, lanes)
            results = [k.variable(literal(0, FLOAT32, lanes)) for _ in columns]
            peak, totals = (
                k.variable(literal(LOWEST, FLOAT32)),
                k.variable(literal(0, FLOAT32, self._step)),
            )
            rows = 1, lambda _: row
            level = self.hiding_level(k, group, rows)
            with k.loop(turns) as turn, k.when(part * turns + turn < self._steps):
                number = (part * turns + turn).known_within(self._steps)
                key = self.step_start(number, self._step)
                with self.unless_hidden(k, level, group, rows, (key, self._step)):
                    scores = self._scores(k, query, (group, row, key), number)
                    earlier = k.variable(peak)
                    k.assign(peak, maths.maximum(peak, across_lanes(maths.maximum, scores)))
                    factor, weights = (k.variable(maths.exp(x - peak)) for x in (earlier, scores))
                    k.assign(totals, totals * factor + weights)
                    for column, result in zip(columns, results, strict=True):
                        value = result * factor
                        for lane in range(self._step):
                            own = self.load_by_key(
                                k, params.values, (group, key + lane, Index(column)), lanes
                            )
                            value = maths.multiply_add(own, weights.part(lane), value)
                        k.assign(result, value)
            total = k.variable(across_lanes(operator.add, totals))
            by_column = dict(zip(map(Index, columns), results, strict=True))
            self.finish(k, partial_results, (group, row, part), by_column, (peak, total))

    def _scores(
        self, k: TensorKernel, query: list[Variable], at: tuple[Index, Index, Index], number: Index
    ) -> Value:
        """Scores one step's keys.

        The last step moves back, and keys that it repeats do not count. Nor do any past the end.
        """
        (group, _, key), lanes, step = at, self.lanes, self._step

        def product(own: Index) -> Value:
            first, *others = (
                (
                    vector,
                    self.load_by_key(k, self.params.keys, (group, own, Index(i * lanes)), lanes),
                )
                for i, vector in enumerate(query)
            )
            total = reduce(
                lambda x, pair: maths.multiply_add(*pair, x), others, first[0] * first[1]
            )
            return across_lanes(operator.add, total)

        masks = self.masks(k, at, step)
        scores = self.score(stack([product(key + lane) for lane in range(step)]), masks)
        if self.keys % step:
            scores = maths.where(
                lane_numbers(step) < (number * step - key).value, -math.inf, scores
            )
        if not self.has_enough_keys():
            scores = maths.where(lane_numbers(step) < self.keys, scores, -math.inf)
        return k.variable(scores)
