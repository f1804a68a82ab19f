"""The float microkernel for few columns that end in half a vector, such as 8, 24 or 40 of AVX-512.

Half a vector takes as long as a whole one. So each vector has two steps of the depth for eight
columns, and meets a pair of inputs that is spread over its lanes. Neighbouring lanes are added at
the end.
"""

from dataclasses import replace

from delegate.codegen import maths
from delegate.codegen.scalars import FLOAT32
from delegate.codegen.values import Shuffle, Value, literal
from delegate.graph import Tensor, derive
from delegate.kernels.gemm.packing import PANELS, Packed, in_blocks, matrices_of
from delegate.kernels.gemm.problem import Gemm
from delegate.kernels.gemm.tiled import Rows, Sums, TiledGemm
from delegate.kernels.gemm.tiling import Microkernel, WorkItem, tile_for
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import cover
from delegate.symbolic import is_fixed

LANES, HALF = 16, 8
COLUMNS = (8, 24, 40, 56)  # more would leave registers for too few rows
SHALLOWEST = 16  # that repays the adding of lanes


class FoldedGemm(TiledGemm):
    def __init__(self, lowering: Lowering, gemm: Gemm) -> None:
        halves = tile_for(replace(lowering.schedule, lanes=HALF), gemm, Microkernel())
        super().__init__(lowering, gemm, replace(halves, vectors=tuple(cover(halves.width, LANES))))
        plain = in_blocks(matrices_of(gemm), gemm, halves, PANELS)
        paired = plain.reshape(*plain.shape[:3], -1, 2, halves.width).swapaxes(4, 5)
        data = derive.contiguous(paired).reshape(*paired.shape[:4], -1)
        self._packed = Packed(Tensor.constant(data), PANELS)
        self.tensors.append(self._packed.tensor)

    @classmethod
    def suits(cls, lowering: Lowering, gemm: Gemm) -> bool:
        operands = gemm.operands
        return (
            lowering.schedule.lanes == LANES
            and lowering.target.limits.shuffles
            and operands.source.dtype == operands.weights.dtype == "float32"
            and operands.weights.data is not None
            and not lowering.precision.float16
            and gemm.source_stride == 1
            and is_fixed(gemm.depth, gemm.columns)
            and gemm.depth % 2 == 0
            and gemm.depth >= SHALLOWEST
            and gemm.columns in COLUMNS
        )

    def microkernel(self, k: TensorKernel, item: WorkItem, rows: Rows, bias: list[Value]) -> Sums:
        gemm, packed, halves = self.gemm, self._packed, range(self.tile.width // HALF)
        sums = [[k.variable(literal(0, FLOAT32, LANES)) for _ in halves] for _ in rows]
        with self.taps(k, item, rows) as (tap, starts), k.loop(gemm.depth // 2) as turn:
            at = packed.at(gemm.weight_set_of(item.group), tap, turn, item.block)
            weights = [k.load(packed.tensor, at + half * LANES, LANES) for half in halves]
            for (start, exists), totals in zip(starts, sums, strict=True):
                pair = k.load(gemm.operands.source, start + 2 * turn, 2)
                inputs = maths.where(exists, Shuffle(pair, pair, [0, 1] * HALF), 0)
                for total, weight in zip(totals, weights, strict=True):
                    k.assign(total, maths.multiply_add(inputs, weight, total))

        def unfolded(totals: list[Value], column: int, initial: Value) -> Value:
            own = totals[column // HALF :][: initial.lanes // HALF]
            even, odd = (Shuffle(own[0], own[-1], range(x, 2 * initial.lanes, 2)) for x in (0, 1))
            return even + odd + initial

        columns = [column for column, _ in self.tile.vectors]
        return [[unfolded([*row], *x) for x in zip(columns, bias, strict=True)] for row in sums]
