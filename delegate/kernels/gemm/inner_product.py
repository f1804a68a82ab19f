"""A microkernel whose vectors run along the depth, and whose lanes are added up at the end.

It fills its lanes however few the columns are, and it reads a transposed matrix where that lies.
"""

import math
import operator

from delegate.codegen import maths
from delegate.codegen.index import Index, block_start, flatten
from delegate.codegen.integer_products import multiply_add_small
from delegate.codegen.permutations import across_lanes
from delegate.codegen.values import Condition, Value, lane_numbers, literal, stack
from delegate.graph import derive
from delegate.kernels.gemm.packing import matrices_of
from delegate.kernels.gemm.problem import Gemm
from delegate.kernels.gemm.tiled import Rows, Sums, TiledGemm
from delegate.kernels.gemm.tiling import MOST_SCATTERED_ROWS, Tile, WorkItem, fitted, span_of
from delegate.kernels.window import tiles_along
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div, cover, power_of_two_within
from delegate.symbolic import fitting, typical
from delegate.targets.target import Schedule

MOST_COLUMNS = 8  # in a tile, where each is a stream of its own from memory
MOST_ROWS = 8
# In multiply-adds of whole vectors.
FOLD_COST = 2  # to halve a sum's lanes
TRANSPOSE_COST = 1.5  # to pack one weight that arrives at run time


def _lanes(schedule: Schedule, gemm: Gemm) -> int:
    return min(schedule.lanes, power_of_two_within(typical(gemm.depth)))


def _tile(schedule: Schedule, gemm: Gemm) -> Tile:
    """Chooses the cheapest tile that fits in the registers.

    It takes a sum for each row and column, and a register for each column's weights and one input.
    """
    span = span_of(gemm.rows, gemm.prologue is not None)
    most_rows = MOST_ROWS if span == gemm.rows[-1] else MOST_SCATTERED_ROWS
    columns = typical(gemm.columns)
    shapes = [
        (rows, width)
        for rows in range(1, min(typical(span), most_rows, schedule.tile_rows) + 1)
        for width in range(1, min(columns, MOST_COLUMNS) + 1)
        if (rows + 1) * width < schedule.registers - 1 or rows == width == 1
        if width == gemm.columns or width.bit_count() == 1
    ]

    def cost(shape: tuple[int, int]) -> float:
        rows, width = shape
        lines = typical(gemm.groups * math.prod(gemm.rows) // span)
        tiles = lines * tiles_along(span, rows) * tiles_along(gemm.columns, width)
        step = max(rows * width, schedule.min_accumulators) + rows + width
        return math.ceil(tiles / schedule.workers) * step

    rows, width = min(shapes, key=cost)
    return fitted(gemm, Tile(rows, width, tuple(cover(width, schedule.lanes)), span))


class InnerProductGemm(TiledGemm):
    def __init__(self, lowering: Lowering, gemm: Gemm) -> None:
        super().__init__(lowering, gemm, _tile(lowering.schedule, gemm))
        self._weights = weights = gemm.operands.weights
        if weights.data is not None:  # as [set, tap, column, depth]
            data = derive.contiguous(matrices_of(gemm).swapaxes(2, 3))
            self._weights = lowering.weights(weights, data, (0, 2))
        self.tensors.append(self._weights)

    @classmethod
    def suits(cls, lowering: Lowering, gemm: Gemm) -> bool:
        schedule, weights = lowering.schedule, gemm.operands.weights
        is_constant, lanes = weights.data is not None, _lanes(schedule, gemm)
        if lanes < 2 or gemm.source_stride != 1 or not (is_constant or gemm.weight_strides[0] == 1):
            return False
        if schedule.lockstep:  # a GPU's lanes are not its arithmetic's, so only packing counts
            return not is_constant and gemm.reuse <= MOST_ROWS // 2
        taps, depth, columns = math.prod(gemm.taps), typical(gemm.depth), typical(gemm.columns)
        along_depth = taps * ceil_div(depth, lanes) + FOLD_COST * math.log2(lanes)
        # A vector that is narrower than the processor's takes as long, and needs a load of its own.
        along_columns = taps * depth * len(cover(columns, schedule.lanes)) / columns
        packing = 0 if is_constant else taps * depth * TRANSPOSE_COST / gemm.reuse
        return 1.5 * along_depth < along_columns + packing

    def microkernel(self, k: TensorKernel, item: WorkItem, rows: Rows, bias: list[Value]) -> Sums:
        gemm, tile, operands = self.gemm, self.tile, self.gemm.operands
        lanes, products = fitting(gemm.depth, k.schedule.lanes), k.limits.integer_products
        zero = literal(0, operands.accumulator, lanes)
        sums = [[k.variable(zero) for _ in range(tile.width)] for _ in rows]
        whole, rest = divmod(gemm.depth, lanes)
        with self.taps(k, item, rows) as (tap, starts):
            columns = self._column_starts(item, tap)

            def add(depth: Index, fresh: Condition) -> None:
                stored = [k.load(self._weights, at + depth, lanes) for at in columns]
                weights = [operands.centred(operands.weights, each) for each in stored]
                for (start, exists), totals in zip(starts, sums, strict=True):
                    value = k.load(operands.source, start + depth, lanes)
                    value = maths.where(exists, operands.centred(operands.source, value), 0)
                    for total, weight in zip(totals, weights, strict=True):
                        added = multiply_add_small(products, value, weight, total)
                        k.assign(total, maths.where(fresh, added, total))

            with self.depth_loop(k, whole) as step:
                add(step * lanes, True)
            if rest:  # the last vector ends with the depth, and leaves out the lanes it meets again
                add(Index(gemm.depth - lanes), lane_numbers(lanes) >= lanes - rest)
        return [
            [
                stack([across_lanes(operator.add, x) for x in totals[offset : offset + width]])
                + initial
                for (offset, width), initial in zip(tile.vectors, bias, strict=True)
            ]
            for totals in sums
        ]

    def _column_starts(self, item: WorkItem, tap: Index) -> list[Index]:
        gemm, weight_set = self.gemm, self.gemm.weight_set_of(item.group)
        if self._weights.data is None:
            first, exists = gemm.weights_at(weight_set, tap)
            first, stride = first.or_zero(exists), gemm.weight_strides[1]
        else:
            first, stride = flatten([weight_set, tap, 0, 0], self._weights.shape), gemm.depth
        column = block_start(item.block, self.tile.width, gemm.columns)
        return [first + (column + offset) * stride for offset in range(self.tile.width)]
