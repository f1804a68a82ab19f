"""The microkernel for any type and device: a multiply-add for each input and vector of weights."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.integer_products import multiply_add_small
from delegate.codegen.values import Value
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.gemm.distribution import WorkItem
from delegate.ops.gemm.packing import pack
from delegate.ops.gemm.problem import Gemm
from delegate.ops.gemm.tiled import Rows, Sums, TiledGemm
from delegate.ops.gemm.tiling import tile_for

WeightReader = Callable[[Index], list[Value]]  # gives a tile's vectors at one index of the depth


class MultiplyAddGemm(TiledGemm):
    def __init__(self, lowering: Lowering, gemm: Gemm) -> None:
        super().__init__(lowering, gemm, tile_for(lowering.schedule, gemm))
        self._packed = pack(lowering, gemm, self.tile)

    @classmethod
    def suits(cls, lowering: Lowering, gemm: Gemm) -> bool:
        return True

    def microkernel(self, k: TensorKernel, item: WorkItem, rows: Rows, bias: list[Value]) -> Sums:
        gemm, source, products = self.gemm, self.gemm.operands.source, k.limits.integer_products
        sums = [[k.variable(value) for value in bias] for _ in rows]
        lanes = math.gcd(k.schedule.depth_lanes, k.schedule.lanes, gemm.depth)
        lanes = lanes if gemm.source_stride == 1 else 1
        with (
            self.taps(k, item, rows) as (tap, starts),
            self.depths(k, item, tap, lanes) as (depth, read),
        ):
            stored = [k.load(source, at + depth * gemm.source_stride, lanes) for at, _ in starts]
            inputs = [gemm.operands.centred(source, each) for each in stored]
            for lane in range(lanes):
                weights = read(depth + lane)
                for value, (_, exists), vectors in zip(inputs, starts, sums, strict=True):
                    for total, weight in zip(vectors, weights, strict=True):
                        factor = maths.where(exists, value.part(lane).splat(weight.lanes), 0)
                        k.assign(total, multiply_add_small(products, factor, weight, total))
        return sums

    @contextmanager
    def depths(
        self, k: TensorKernel, item: WorkItem, tap: Index, lanes: int
    ) -> Iterator[tuple[Index, WeightReader]]:
        """Loops over the depth, `lanes` at a time."""
        load = self.weights_of(k, item, tap)

        def read(step: Index) -> list[Value]:
            return [load(step, item.block, slot, width) for slot, width in self.tile.slots]

        with self.depth_loop(k, self.gemm.depth // lanes) as turn:
            yield turn * lanes, read

    def weights_of(
        self, k: TensorKernel, item: WorkItem, tap: Index
    ) -> Callable[[Index, Index, Index | int, int], Value]:
        """Loads a tap's packed weights, less their zero point."""
        operands, weight_set = self.gemm.operands, self.gemm.weight_set_of(item.group)

        def load(step: Index, block: Index, slot: Index | int, lanes: int) -> Value:
            at = self._packed.at(weight_set, tap, step, block) + slot
            return operands.centred(operands.weights, k.load(self._packed.tensor, at, lanes))

        return load
