"""The microkernel for 8-bit inputs and int4 weights that have a scale for each block.

It sums a block in integers, and adds that, scaled, to a float total.
"""

from dataclasses import replace

from delegate.codegen import maths
from delegate.codegen.index import Index, flatten
from delegate.codegen.integer_products import NARROWEST, WORD
from delegate.codegen.kernel import Space, Storage
from delegate.codegen.operations import Operation
from delegate.codegen.scalars import FLOAT32, INT32
from delegate.codegen.values import Value, apply, literal
from delegate.kernels.gemm.byte_packing import Encoding, pack_constant, step_of, word_of
from delegate.kernels.gemm.packing import pack_scales
from delegate.kernels.gemm.problem import Gemm
from delegate.kernels.gemm.tiled import Rows, Sums, TiledGemm
from delegate.kernels.gemm.tiling import Microkernel, WorkItem, tile_for
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel

BITS, PER_WORD = 4, 8
RUN = 32  # of weights, whose products two 16-bit sums can hold
PAIR_OF_ONES = 0x00010001


class BlockwiseGemm(TiledGemm):
    def __init__(self, lowering: Lowering, gemm: Gemm) -> None:
        encoding, blocks = Encoding.of(lowering, gemm.operands), gemm.operands.weights.blocks
        assert blocks and not encoding.source_zero
        needs = Microkernel(NARROWEST, operand_registers=2)
        super().__init__(
            lowering, gemm, tile_for(replace(lowering.schedule, depth_lanes=1), gemm, needs)
        )
        self._dot, self._block = encoding.dot, blocks.size
        # x86 has had the instruction since before its vectors had eight lanes.
        self._in_16_bits = self._dot.widens and lowering.schedule.lanes >= 8
        self._packed, _ = pack_constant(lowering, gemm, self.tile, encoding)
        self._scales = pack_scales(gemm, self.tile, blocks)
        self.tensors += self._packed.tensor, self._scales

    @classmethod
    def suits(cls, lowering: Lowering, gemm: Gemm) -> bool:
        return gemm.operands.weights.blocks is not None and gemm.operands.accumulator is INT32

    def microkernel(self, k: TensorKernel, item: WorkItem, rows: Rows, bias: list[Value]) -> Sums:
        slots, stride = self.tile.slots, self.tile.stride
        run = RUN if self._in_16_bits else self._block
        # The registers have no room for the totals, which each run touches only once.
        totals = k.array(Space.PRIVATE, Storage.FLOAT32, len(rows) * stride)
        places = [[Index(row * stride + slot) for slot, _ in slots] for row in range(len(rows))]
        for row in places:
            for at, (_, lanes) in zip(row, slots, strict=True):
                k.store(totals, at, literal(0, FLOAT32, lanes))
        with self.taps(k, item, rows) as (_, starts), k.loop(self.gemm.depth // run) as number:
            sums = self._sum_run(k, item, [start for start, _ in starts], number * run, run)
            first = flatten([item.block, number // (self._block // run), 0], self._scales.shape)
            scales = [k.load(self._scales, first + slot, lanes) for slot, lanes in slots]
            for row, vectors in zip(places, sums, strict=True):
                for at, total, scale in zip(row, vectors, scales, strict=True):
                    earlier = totals.load(at, total.lanes)
                    k.store(totals, at, maths.multiply_add(maths.to_float(total), scale, earlier))
        factor = 1.0 if self._in_16_bits else 2.0**-BITS
        return [
            [totals.load(at, lanes) * factor for at, (_, lanes) in zip(row, slots, strict=True)]
            for row in places
        ]

    def _sum_run(
        self, k: TensorKernel, item: WorkItem, starts: list[Index], first: Index, length: int
    ) -> Sums:
        slots, packed, source = self.tile.slots, self._packed, self.gemm.operands.source
        sums = [[k.variable(literal(0, INT32, lanes)) for _, lanes in slots] for _ in starts]
        with k.loop(length // PER_WORD, unroll=RUN // PER_WORD if len(starts) < 3 else 1) as turn:
            depth = first + turn * PER_WORD
            at = packed.at(Index(), Index(), depth // PER_WORD, item.block)
            self.prefetch(k, item, packed, at)
            words = [k.load(packed.tensor, at + slot, lanes) for slot, lanes in slots]
            for half in range(2):
                weights = [self._weights(each, half) for each in words]
                for start, vectors in zip(starts, sums, strict=True):
                    word = k.memory.load_words(source, start + depth + half * WORD)
                    for total, weight in zip(vectors, weights, strict=True):
                        k.assign(total, self._add(total, word, weight))
        if not self._in_16_bits:
            return sums
        return [[apply(Operation.DOT2_S16, total, PAIR_OF_ONES) for total in row] for row in sums]

    def _weights(self, word: Value, second: int) -> Value:
        if not self._in_16_bits:
            return step_of(word, second, BITS)
        raised = word ^ word_of(0x88)  # by 8, so that no byte borrows from the next
        digits = (raised if second else raised >> BITS) & word_of(15)
        return (digits + word_of(128 - 8)) ^ word_of(128)

    def _add(self, total: Value, source: Value, weights: Value) -> Value:
        if self._in_16_bits:
            return apply(Operation.DOT2_U8_S8, total, source, weights)
        return self._dot.add(total, source, weights)
