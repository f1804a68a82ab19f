"""The float16 microkernel. It sums a short run of the depth at a time: see half_sums.py."""

import math
from dataclasses import replace

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.scalars import FLOAT16
from delegate.codegen.values import Value, convert, literal
from delegate.graph import Tensor, derive
from delegate.kernels.gemm.packing import STEP, TAP, Packed, in_blocks, matrices_of, order_of
from delegate.kernels.gemm.problem import Gemm
from delegate.kernels.gemm.tiled import Rows, Sums, TiledGemm
from delegate.kernels.gemm.tiling import Microkernel, WorkItem, tile_for
from delegate.kernels.half_sums import RUN, Scaled, scales_for, sums_in_halves
from delegate.lowering.context import Lowering
from delegate.lowering.float16.policy import may_round
from delegate.lowering.tensor_kernel import TensorKernel

LANES = 4  # of inputs, and the fewest of weights


class HalfGemm(TiledGemm):
    def __init__(self, lowering: Lowering, gemm: Gemm) -> None:
        schedule, matrices = lowering.schedule, matrices_of(gemm)
        runs = np.add.reduceat(abs(matrices), range(0, gemm.depth, RUN), axis=STEP)
        heaviest = runs.max((TAP, STEP))
        if gemm.operands.output.shape[-1] == gemm.columns:  # the sets share their channels
            heaviest = heaviest.max(0, keepdims=True)
        scales = scales_for(heaviest)
        gemm = replace(gemm, operands=Scaled.of(gemm.operands, scales.ravel()))
        # A GPU keeps the float32 totals in registers too. A processor touches them too seldom.
        operands = 1 if schedule.is_tight else 0.5  # a compiler loads those of several turns
        needs = Microkernel(LANES, sum_registers=1.5, operand_registers=operands, turn=RUN)
        if lowering.target.limits.wide_vectors:
            schedule, needs = replace(schedule, lanes=2 * schedule.lanes), Microkernel(LANES)
        super().__init__(lowering, gemm, tile_for(schedule, gemm, needs))
        self._lanes, order = math.gcd(schedule.lanes, gemm.depth), order_of(schedule)
        scaled = derive.by_channel(np.divide, matrices, scales[:, None, None])
        data = in_blocks(derive.converted(scaled, np.float16), gemm, self.tile, order)
        self._packed = Packed(Tensor.constant(data), order)
        self.tensors.append(self._packed.tensor)

    @classmethod
    def suits(cls, lowering: Lowering, gemm: Gemm) -> bool:
        channels = gemm.operands.output.shape[-1]
        return (
            gemm.operands.weights.data is not None
            and gemm.source_stride == 1
            and gemm.depth % LANES == 0 < gemm.depth
            and gemm.columns >= LANES
            and channels in (gemm.columns, gemm.weight_sets * gemm.columns)
            and sums_in_halves(lowering, gemm.operands)
            and may_round(gemm.operands.weights.elements)
        )

    def lower(self) -> None:
        super().lower()
        self.lowering.remark += ", in float16"

    def microkernel(self, k: TensorKernel, item: WorkItem, rows: Rows, bias: list[Value]) -> Sums:
        gemm, packed, lanes, slots = self.gemm, self._packed, self._lanes, self.tile.slots
        totals = [[k.variable(value) for value in bias] for _ in rows]
        whole, rest = divmod(gemm.depth, RUN)
        with self.taps(k, item, rows) as (tap, starts):

            def halves(tensor: Tensor, at: Index, count: int) -> Value:
                return convert(k.load(tensor, at, count), FLOAT16)

            def add_run(first: Index, length: int) -> None:
                sums = [[k.variable(literal(0, FLOAT16, n)) for _, n in slots] for _ in rows]
                with k.loop(length // lanes) as turn:
                    depth = first + turn * lanes
                    inputs = [
                        maths.where(exists, halves(gemm.operands.source, at + depth, lanes), 0)
                        for at, exists in starts
                    ]
                    for lane in range(lanes):
                        at = packed.at(
                            gemm.weight_set_of(item.group), tap, depth + lane, item.block
                        )
                        weights = [halves(packed.tensor, at + slot, n) for slot, n in slots]
                        for value, vectors in zip(inputs, sums, strict=True):
                            for own, weight in zip(vectors, weights, strict=True):
                                k.assign(own, maths.multiply_add(value.part(lane), weight, own))
                for row_totals, vectors in zip(totals, sums, strict=True):
                    for total, own in zip(row_totals, vectors, strict=True):
                        k.assign(total, total + maths.to_float(own))

            if whole:
                with self.depth_loop(k, whole) as run:
                    add_run(run * RUN, RUN)
            if rest:
                with self.in_first_lane(k):
                    add_run(Index(whole * RUN), rest)
        return totals
