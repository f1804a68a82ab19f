"""Flash attention on a processor, with a query in each lane.

The softmax then needs no sums across lanes. Keys and values are loaded one element at a time, so
they are read where they lie, in any layout.
"""

import math
from collections.abc import Callable
from functools import partial

from delegate.codegen import maths
from delegate.codegen.index import Index, block_start
from delegate.codegen.kernel import Space, Storage, View
from delegate.codegen.permutations import interleave, transpose_squares
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.values import Value, Variable, literal
from delegate.graph.fused import AttentionParams
from delegate.kernels.attention.base import LOWEST, FlashAttention, MaskStage
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div
from delegate.symbolic import greater, is_fixed, lesser, typical
from delegate.targets.target import Target

SQUARE = 4  # elements a side, in which queries, masks and results are transposed
BLOCKS = range(16, 65, 8)  # of keys. The scores of a longer one would leave the first cache.
BLOCK_COST = 4  # in keys, to rescale the results
VECTOR_COSTS = {1: 1.6, 2: 1.08, 3: 1.0}  # for each query, by the vectors in a tile
FREE_VECTORS = 2  # in a tile of free rows: nearly the quickest, and less is wasted on the last


def _fitting_vectors(target: Target, params: AttentionParams) -> list[int]:
    blocks = max(sum(mask.operand.walk.stride(1) != 0 for mask in params.masks), 1)  # at most
    floats = (sum(params.sizes[3:]) + blocks * BLOCKS[-1]) * target.schedule.lanes
    fitting = target.limits.private_bytes // Storage.FLOAT32.itemsize
    return [count for count in VECTOR_COSTS if count * floats <= fitting]


class AcrossQueries(FlashAttention):
    @classmethod
    def suits(cls, target: Target, params: AttentionParams) -> bool:
        fills_lanes = typical(params.sizes[1]) >= cls.fewest_rows(target)
        shuffles = target.limits.shuffles
        return shuffles and fills_lanes and bool(_fitting_vectors(target, params))

    @classmethod
    def fewest_rows(cls, target: Target) -> int:
        return max(ceil_div(target.schedule.lanes, 2), 3)

    def lower(self) -> None:
        schedule = self.lowering.schedule
        self._lanes, self._run = schedule.lanes, schedule.registers // 4  # of sums for each vector
        self._height, self._block = self._choose_vectors() * self._lanes, self._choose_block()
        self._starts = range(0, self._height, self._lanes)
        self._room = self._block if is_fixed(self._block) else BLOCKS[-1]
        self._by_row = [stage for stage in self.stages if stage.varies_by_row]
        self.lowering.remark = f"{self._height} queries by {self._room} keys"
        self.lowering.launch(self._build)

    def _choose_vectors(self) -> int:
        schedule = self.lowering.schedule

        def cost(vectors: int) -> float:
            tiles = typical(self.groups) * ceil_div(self.rows, vectors * schedule.lanes)
            return ceil_div(tiles, schedule.workers) * vectors * VECTOR_COSTS[vectors]

        choices = _fitting_vectors(self.lowering.target, self.params)
        return min(choices, key=cost) if is_fixed(self.rows) else min(max(choices), FREE_VECTORS)

    def _choose_block(self) -> int:
        """The keys in a block. Free keys are shared evenly, so that the last block repeats few."""
        if is_fixed(self.keys):
            blocks = (each for each in BLOCKS if each <= self.keys)
            return min(blocks, key=lambda x: ceil_div(self.keys, x) * (x + BLOCK_COST))
        share = ceil_div(self.keys, greater(ceil_div(self.keys, BLOCKS[-1]), 1))
        rounded = ceil_div(share, BLOCKS.step) * BLOCKS.step
        return lesser(lesser(greater(rounded, BLOCKS[0]), BLOCKS[-1]), self.keys)

    def _build(self, k: TensorKernel) -> None:
        height, block, room, lanes = self._height, self._block, self._room, self._lanes
        self._queries, self._scores, self._results = (
            k.array(Space.PRIVATE, Storage.FLOAT32, count * height)
            for count in (self.depth, room, self.value_depth)
        )
        # A block's scores take the place of the first of these stages, as they are computed.
        self._mask_arrays = {
            stage: k.array(Space.PRIVATE, Storage.FLOAT32, room * height) if at else self._scores
            for at, stage in enumerate(self._by_row)
        }
        with k.grid(self.groups, ceil_div(self.rows, height)) as (group, tile):
            self._group, self._first = group, block_start(tile, height, greater(self.rows, height))

            def query(row: Index, column: Index) -> Value:
                at = group, row, column
                return self.load(k, self.params.queries, at, SQUARE) * self.params.scale

            self._transpose(k, self._queries, self.depth, query)
            with k.loop(self.value_depth * height // lanes) as number:
                k.store(self._results, number * lanes, literal(0, FLOAT32, lanes))
            peaks, totals = (
                [k.variable(literal(each, FLOAT32, lanes)) for _ in self._starts]
                for each in (LOWEST, 0)
            )
            rows = height if self._by_row else 1, self._row
            level = self.hiding_level(k, group, rows)
            with k.loop(ceil_div(self.keys, block)) as number:
                key = block_start(number, block, self.keys)
                with self.unless_hidden(k, level, group, rows, (key, block)):
                    earlier = list(map(k.variable, peaks))
                    self._score_block(k, key, number * block, peaks)
                    pairs = zip(earlier, peaks, strict=True)
                    factors = [k.variable(maths.exp(old - new)) for old, new in pairs]
                    self._weigh_block(k, peaks, factors, totals)
                    self._add_values(k, key, factors)
            self._write(k, totals)

    def _row(self, number: Index) -> Index:
        return (self._first + number).clamped(self.rows)

    def _transpose(
        self, k: TensorKernel, array: View, columns: int, load: Callable[[Index, Index], Value]
    ) -> None:
        """Fills an array as [column, query], from a few columns of one row at a time."""
        with k.loop(len(self._starts)) as vector, k.loop(ceil_div(columns, SQUARE)) as square:
            start = vector * self._lanes
            column = block_start(square, SQUARE, greater(columns, SQUARE))
            rows = [load(self._row(start + lane), column) for lane in range(self._lanes)]
            turned = transpose_squares(k.limits, [rows[i::SQUARE] for i in range(SQUARE)])
            for offset, value in enumerate(turned):
                k.store(array, (column + offset) * self._height + start, value)

    def _vectors(self, array: View, column: Index) -> list[Value]:
        return [array.load(column * self._height + start, self._lanes) for start in self._starts]

    def _multiply(
        self,
        k: TensorKernel,
        sums: list[list[Variable]],
        array: View,
        steps: int,
        element: Callable[[Index, int], Value],
    ) -> None:
        """Adds each of the array's columns, times an element, to each row of sums."""
        with k.loop(steps) as step:
            vectors = self._vectors(array, step)
            for number, row in enumerate(sums):
                factor = element(step, number)
                for total, vector in zip(row, vectors, strict=True):
                    k.assign(total, maths.multiply_add(vector, factor, total))

    def _score_block(
        self, k: TensorKernel, key: Index, fresh: Index, peaks: list[Variable]
    ) -> None:
        """Scores one block of keys, and raises the peaks.

        The last block moves back to end with the keys, so those before `fresh` do not count. Nor
        do those that fill up the last run of a free block.
        """
        group, zero = self._group, literal(0, FLOAT32, self._lanes)

        def mask(stage: MaskStage, row: Index, column: Index) -> Value:
            return self.mask(k, stage, (group, row, key + column), SQUARE)

        for stage, array in self._mask_arrays.items():
            self._transpose(k, array, self._block, partial(mask, stage))
        with k.loop(ceil_div(self._block, self._run)) as turn:
            first = turn * self._run

            def element(step: Index, number: int) -> Value:
                return self.load_by_key(k, self.params.keys, (group, key + first + number, step), 1)

            sums = [[k.variable(zero) for _ in self._starts] for _ in range(self._run)]
            self._multiply(k, sums, self._queries, self.depth, element)
            for number, row in enumerate(sums):
                column = first + number
                counts = self.keys % self._block == 0 or key + column - fresh >= 0
                counts &= column < self._block
                masks = self._masks_of(k, key, column)
                for start, total, masked, peak in zip(self._starts, row, masks, peaks, strict=True):
                    score = k.variable(maths.where(counts, self.score(total, masked), -math.inf))
                    k.store(self._scores, column * self._height + start, score)
                    k.assign(peak, maths.maximum(peak, score))

    def _masks_of(self, k: TensorKernel, key: Index, column: Index) -> list[list[Value]]:
        """The stages' values for one key, for each vector of queries."""
        at, count = (self._group, Index(), (key + column).clamped(self.keys)), len(self._starts)
        by_stage = [
            self._vectors(self._mask_arrays[stage], column)
            if stage.varies_by_row
            else [self.mask(k, stage, at, 1).splat(self._lanes)] * count
            for stage in self.stages
        ]
        return [[vectors[number] for vectors in by_stage] for number in range(count)]

    def _weigh_block(
        self,
        k: TensorKernel,
        peaks: list[Variable],
        factors: list[Variable],
        totals: list[Variable],
    ) -> None:
        """Turns a block's scores into weights, which is one step of the online softmax."""
        for total, factor in zip(totals, factors, strict=True):
            k.assign(total, total * factor)
        with k.loop(self._block) as column:
            scores = self._vectors(self._scores, column)
            for start, score, peak, total in zip(self._starts, scores, peaks, totals, strict=True):
                weight = k.variable(maths.exp(score - peak))
                k.store(self._scores, column * self._height + start, weight)
                k.assign(total, total + weight)

    def _add_values(self, k: TensorKernel, key: Index, factors: list[Variable]) -> None:
        def element(first: Index, step: Index, number: int) -> Value:
            return self.load(k, self.params.values, (self._group, key + step, first + number), 1)

        def add(first: Index, count: int) -> None:
            earlier = [self._vectors(self._results, first + number) for number in range(count)]
            sums = [list(map(k.variable, map(Value.__mul__, row, factors))) for row in earlier]
            self._multiply(k, sums, self._scores, self._block, partial(element, first))
            for number, row in enumerate(sums):
                for start, total in zip(self._starts, row, strict=True):
                    k.store(self._results, (first + number) * self._height + start, total)

        whole, rest = divmod(self.value_depth, self._run)
        with k.loop(whole) as turn:
            add(turn * self._run, self._run)
        if rest:
            add(Index(whole * self._run), rest)

    def _write(self, k: TensorKernel, totals: list[Variable]) -> None:
        for first, total in zip(self._starts, totals, strict=True):
            k.store(self._scores, Index(first), 1.0 / total)
        lanes, depth = self._lanes, self.value_depth
        with k.loop(len(self._starts)) as vector, k.loop(ceil_div(depth, SQUARE)) as square:
            start, column = vector * lanes, block_start(square, SQUARE, depth)
            factor = self._scores.load(start, lanes)
            places = ((column + offset) * self._height + start for offset in range(SQUARE))
            rows = interleave(k.limits, [self._results.load(at, lanes) * factor for at in places])
            for lane in range(lanes):
                number, offset = divmod(lane * SQUARE, lanes)
                at = self.params.result.at(self._group, self._row(start + lane), column)
                k.write(self.node.output, at, rows[number].part(offset, SQUARE))
