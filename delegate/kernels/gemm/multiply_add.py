"""The microkernel for any type and device: a multiply-add for each input and vector of weights."""

from collections.abc import Callable, Iterator

from delegate.codegen.index import Index
from delegate.codegen.integer_products import multiply_add_small
from delegate.codegen.values import Value, Variable
from delegate.kernels.gemm.packing import InPlace, Packed, pack
from delegate.kernels.gemm.problem import Gemm
from delegate.kernels.gemm.tiled import Rows, Sums, TiledGemm, by_lane
from delegate.kernels.gemm.tiling import Microkernel, Tile, WorkItem, tile_for
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.symbolic import gcd
from delegate.targets.target import Schedule

PASSES_IN_PLACE = 3  # over run-time weights, which cost less than packing them first

WeightReader = Callable[[Index], list[Value]]  # gives a tile's vectors at one index of the depth
Steps = Iterator[tuple[Index, WeightReader]]


def input_lanes(schedule: Schedule, gemm: Gemm) -> int:
    """How many neighbouring inputs are loaded at once."""
    lanes = gcd(schedule.depth_lanes, schedule.lanes, gemm.depth)
    return lanes if gemm.source_stride == 1 else 1


class MultiplyAddGemm(TiledGemm):
    def __init__(self, lowering: Lowering, gemm: Gemm) -> None:
        super().__init__(lowering, gemm, self.tile_of(lowering, gemm))
        self.packed = self.pack()
        self.tensors.append(self.packed.tensor)

    @classmethod
    def suits(cls, lowering: Lowering, gemm: Gemm) -> bool:
        return True

    @classmethod
    def tile_of(cls, lowering: Lowering, gemm: Gemm) -> Tile:
        needs = Microkernel(turn=input_lanes(lowering.schedule, gemm))
        return tile_for(lowering.schedule, gemm, needs)

    def pack(self) -> Packed | InPlace:
        gemm, weights = self.gemm, self.gemm.operands.weights
        unbroken = weights.data is None and weights.size and gemm.weight_strides[1] == 1
        if unbroken and gemm.reuse <= PASSES_IN_PLACE * self.tile.rows:
            return InPlace(gemm, self.tile)
        return pack(self.lowering, gemm, self.tile)

    def input_lanes(self) -> int:
        return input_lanes(self.lowering.schedule, self.gemm)

    def microkernel(self, k: TensorKernel, item: WorkItem, rows: Rows, bias: list[Value]) -> Sums:
        sums = [[k.variable(value) for value in bias] for _ in rows]
        self.accumulate(k, item, rows, sums)
        return sums

    def accumulate(
        self, k: TensorKernel, item: WorkItem, rows: Rows, sums: list[list[Variable]]
    ) -> None:
        gemm, source, products = self.gemm, self.gemm.operands.source, k.limits.integer_products
        lanes = self.input_lanes()
        with self.taps(k, item, rows) as (tap, starts):
            for depth, read in self.steps(k, item, tap, lanes):
                offset = depth * gemm.source_stride
                stored = [k.load(source, at + offset, lanes) for at, _ in starts]
                inputs = [gemm.operands.centred(source, each) for each in stored]
                masked = [
                    by_lane(value, exists, 0)
                    for value, (_, exists) in zip(inputs, starts, strict=True)
                ]
                for lane in range(lanes):
                    weights = read(depth + lane)
                    for spread, vectors in zip(masked, sums, strict=True):
                        widest = spread(lane, weights[0].lanes)
                        for total, weight in zip(vectors, weights, strict=True):
                            factor = widest.part(0, weight.lanes)
                            k.assign(total, multiply_add_small(products, factor, weight, total))

    def steps(self, k: TensorKernel, item: WorkItem, tap: Index, lanes: int) -> Steps:
        """Covers the depth, `lanes` at a time. The caller's body is built inside each loop."""
        with self.depth_loop(k, self.gemm.depth // lanes) as turn:
            if isinstance(self.packed, Packed):
                weight_set = self.gemm.weight_set_of(item.group)
                at = self.packed.at(weight_set, tap, turn * lanes, item.block)
                self.prefetch(k, item, self.packed, at)
            yield turn * lanes, self.reader(k, item, tap)

    def reader(self, k: TensorKernel, item: WorkItem, tap: Index) -> WeightReader:
        load = self.weights_of(k, item, tap)
        slots = self.tile.vectors if isinstance(self.packed, InPlace) else self.tile.slots
        return lambda step: [load(step, slot, width) for slot, width in slots]

    def weights_of(
        self, k: TensorKernel, item: WorkItem, tap: Index
    ) -> Callable[[Index, Index | int, int], Value]:
        """Loads a tap's packed weights, less their zero point."""
        operands, weight_set = self.gemm.operands, self.gemm.weight_set_of(item.group)

        def load(step: Index, slot: Index | int, lanes: int) -> Value:
            at = self.packed.at(weight_set, tap, step, item.block) + slot
            return operands.centred(operands.weights, k.load(self.packed.tensor, at, lanes))

        return load
