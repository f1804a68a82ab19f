"""Flash attention with one query for each thread, as suits a processor that decodes one token.

A cache may hold its keys or its values transposed. The vectors of that product then run across a
step's keys, and not along the depth.
"""

import math
import operator
from functools import reduce

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.kernel import Space, Storage, View
from delegate.codegen.permutations import across_lanes
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.values import Value, Variable, lane_numbers, literal, stack
from delegate.graph import Tensor
from delegate.graph.fused import AttentionParams, Operand
from delegate.kernels.attention.base import LOWEST
from delegate.kernels.attention.split_keys import SplitKeys, is_unbroken, lanes_of
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div
from delegate.symbolic import greater, lesser
from delegate.targets.target import Target

MOST_VECTORS = 64  # that hold a query and its result
MOST_KEYS = 8  # in a step, each of which has code of its own
FEWEST_STEPS = 4  # for each thread that shares a query
CHAINS = 4  # of sums that do not wait for each other

Keys = tuple[Index, Index]  # a group, and the first key of a step


class AlongDepth(SplitKeys):
    @classmethod
    def suits(cls, target: Target, params: AttentionParams) -> bool:
        fits = sum(params.sizes[3:]) <= MOST_VECTORS * lanes_of(target, params)
        loads = all(1 in (x.walk.stride(1), x.walk.stride(2)) for x in (params.keys, params.values))
        readable = is_unbroken(params) or (loads and target.limits.shuffles)
        return readable and fits and target.schedule.split_k == 1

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
            by_key = self._sums_by_key(k)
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
                    if by_key:
                        self._add_transposed_values(k, by_key, (group, key), factor, weights)
                    else:
                        self._add_values(k, results, (group, key), factor, weights)
            if by_key:
                self._add_up(k, by_key, results)
            total = k.variable(across_lanes(operator.add, totals))
            by_column = dict(zip(map(Index, columns), results, strict=True))
            self.finish(k, partial_results, (group, row, part), by_column, (peak, total))

    def _add_values(
        self, k: TensorKernel, results: list[Variable], at: Keys, factor: Value, weights: Value
    ) -> None:
        for number, result in enumerate(results):
            value, column = result * factor, Index(number * self.lanes)
            for lane in range(self._step):
                place = at[0], at[1] + lane, column
                own = self.load_by_key(k, self.params.values, place, self.lanes)
                value = maths.multiply_add(own, weights.part(lane), value)
            k.assign(result, value)

    def _sums_by_key(self, k: TensorKernel) -> View | None:
        """For transposed values, an array with each column's sum for each key of a step."""
        if self.params.values.walk.stride(2) == 1:
            return None
        sums = k.array(Space.PRIVATE, Storage.FLOAT32, self.value_depth * self._step)
        with k.loop(self.value_depth) as column:
            k.store(sums, column * self._step, literal(0, FLOAT32, self._step))
        return sums

    def _add_transposed_values(
        self, k: TensorKernel, sums: View, at: Keys, factor: Value, weights: Value
    ) -> None:
        with k.loop(self.value_depth, unroll=min(self.lanes, 4)) as column:
            earlier = sums.load(column * self._step, self._step) * factor
            own = self._across_keys(k, self.params.values, at, column)
            k.store(sums, column * self._step, maths.multiply_add(own, weights, earlier))

    def _add_up(self, k: TensorKernel, sums: View, results: list[Variable]) -> None:
        with k.loop(self.value_depth) as column:
            parts = sums.load(column * self._step, self._step)
            k.store(sums, column, across_lanes(operator.add, parts))
        for number, result in enumerate(results):
            k.assign(result, sums.load(Index(number * self.lanes), self.lanes))

    def _across_keys(self, k: TensorKernel, operand: Operand, at: Keys, column: Index) -> Value:
        """Loads one column of each key of a step, from a transposed operand."""
        if self.has_enough_keys():
            return self.load(k, operand, (*at, column), self._step)
        places = ((at[0], at[1] + lane, column) for lane in range(self._step))
        return stack([self.load_by_key(k, operand, each, 1) for each in places])

    def _transposed_products(self, k: TensorKernel, query: list[Variable], at: Keys) -> Value:
        sums = [literal(0, FLOAT32, self._step)] * CHAINS
        for column in range(self.depth):
            own = self._across_keys(k, self.params.keys, at, Index(column))
            element = query[column // self.lanes].part(column % self.lanes)
            sums[column % CHAINS] = maths.multiply_add(own, element, sums[column % CHAINS])
        return reduce(operator.add, sums)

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

        if self.params.keys.walk.stride(2) == 1:
            products = stack([product(key + lane) for lane in range(step)])
        else:
            products = self._transposed_products(k, query, (group, key))
        scores = self.score(products, self.masks(k, at, step))
        if self.keys % step:
            scores = maths.where(
                lane_numbers(step) < (number * step - key).value, -math.inf, scores
            )
        if not self.has_enough_keys():
            scores = maths.where(lane_numbers(step) < self.keys, scores, -math.inf)
        return k.variable(scores)
