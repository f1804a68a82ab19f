"""The microkernel whose work group fetches a few steps of both operands into shared memory."""

import math
from collections.abc import Iterator

from delegate.codegen import maths
from delegate.codegen.index import Index, flatten, unflatten
from delegate.codegen.kernel import Space, Storage
from delegate.codegen.values import Variable
from delegate.kernels.gemm.multiply_add import MultiplyAddGemm
from delegate.kernels.gemm.packing import Packed, pack
from delegate.kernels.gemm.problem import Gemm
from delegate.kernels.gemm.tiled import Rows
from delegate.kernels.gemm.tiling import WorkItem, patch_of
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.symbolic import is_fixed

LANES, VECTOR_BYTES = 4, 16  # operands are shared in the type that is summed
FEWEST_STEPS = 8  # with fewer between them, barriers cost more than sharing saves
FEWEST_SHARERS = 4  # of each operand
FEWEST_SUMS = 48  # a smaller tile spends too much on the fetching


class SharedMemoryGemm(MultiplyAddGemm):
    @classmethod
    def suits(cls, lowering: Lowering, gemm: Gemm) -> bool:
        schedule = lowering.schedule
        if not schedule.lockstep or not schedule.shared_depth or gemm.source_stride != 1:
            return False
        if not is_fixed(gemm.depth, gemm.columns):
            return False
        tile, steps = cls.tile_of(lowering, gemm), math.gcd(schedule.shared_depth, gemm.depth)
        down, across = patch_of(schedule, gemm, tile)
        vectors = steps * (tile.rows * down // LANES + len(tile.vectors) * across)
        return (
            FEWEST_STEPS <= steps < math.prod(gemm.taps) * gemm.depth
            and tile.rows * tile.width >= FEWEST_SUMS
            and min(down, across) >= FEWEST_SHARERS
            and (tile.split_k, tile.span) == (1, gemm.rows[-1])
            and not tile.repeats_rows
            and all(lanes == LANES for _, lanes in tile.vectors)
            and vectors * VECTOR_BYTES <= lowering.target.limits.shared_bytes
        )

    def pack(self) -> Packed:
        return pack(self.lowering, self.gemm, self.tile)

    def accumulate(
        self, k: TensorKernel, item: WorkItem, rows: Rows, sums: list[list[Variable]]
    ) -> None:
        gemm, tile, operands = self.gemm, self.tile, self.gemm.operands
        steps = math.gcd(k.schedule.shared_depth, gemm.depth)
        down, across = patch_of(k.schedule, gemm, tile)
        y, x = divmod(k.member, across)
        # Neighbouring threads have neighbouring vectors, which lie in different banks.
        shapes = (tile.rows, steps // LANES, down), (steps, len(tile.vectors), across)
        storage = Storage(operands.accumulator.dtype)
        inputs, weights = (k.array(Space.SHARED, storage, math.prod(s) * LANES) for s in shapes)

        def input_at(row: Index | int, vector: Index) -> Index:
            return flatten([row, vector, y], shapes[0]) * LANES

        def weight_at(step: Index, vector: Index | int) -> Index:
            return flatten([step, vector, x], shapes[1]) * LANES

        with k.loop(math.prod(gemm.taps)) as tap, k.loop(gemm.depth // steps) as chunk:
            # Threads that have the same rows share fetching them, and so do those of one block.
            for row, vector in _share(shapes[0], x, across):
                own = [*rows[0][:-1], rows[0][-1] + row]
                at, on_line, exists = gemm.source_at(item.group, own, unflatten(tap, gemm.taps))
                at = at.or_zero(on_line & exists) + chunk * steps + vector * LANES
                value = operands.centred(operands.source, k.load(operands.source, at, LANES))
                k.store(inputs, input_at(row, vector), maths.where(on_line & exists, value, 0))
            load = self.weights_of(k, item, tap)
            for step, vector in _share(shapes[1], y, down):
                value = load(chunk * steps + step, vector * LANES, LANES)
                k.store(weights, weight_at(step, vector), value)
            k.barrier()
            with k.loop(steps // LANES) as turn:
                values = [inputs.load(input_at(row, turn), LANES) for row in range(tile.rows)]
                for lane in range(LANES):
                    places = (weight_at(turn * LANES + lane, i) for i in range(len(tile.vectors)))
                    factors = [weights.load(at, LANES) for at in places]
                    for value, vectors in zip(values, sums, strict=True):
                        for total, factor in zip(vectors, factors, strict=True):
                            k.assign(total, maths.multiply_add(value.part(lane), factor, total))
            k.barrier()


def _share(shape: tuple[int, ...], own: Index, sharers: int) -> Iterator[tuple[Index, Index]]:
    """Yields one thread's part of a shape's first two axes."""
    count = shape[0] * shape[1]
    for first in range(0, count, sharers):
        yield divmod((own + first).clamped(count), shape[1])
