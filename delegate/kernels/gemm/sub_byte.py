"""The microkernel for int4 and int2 weights. A word holds the next 8 or 16 of a column."""

from functools import partial

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index, flatten
from delegate.codegen.scalars import INT32
from delegate.codegen.split_k import split_loop
from delegate.codegen.values import Value
from delegate.graph import Tensor, derive
from delegate.kernels.gemm.multiply_add import MultiplyAddGemm, Steps
from delegate.kernels.gemm.packing import STEP, Packed, matrices_of, pack_scales, pack_sub_byte
from delegate.kernels.gemm.problem import Gemm
from delegate.kernels.gemm.tiling import Microkernel, Tile, WorkItem, tile_for
from delegate.lowering.context import Lowering
from delegate.lowering.storage import bits_of, per_word
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div


class SubByteGemm(MultiplyAddGemm):
    def __init__(self, lowering: Lowering, gemm: Gemm) -> None:
        weights, blocks = gemm.operands.weights, gemm.operands.weights.blocks
        self._bits, self._per_word = bits_of(weights), per_word(weights)
        # This is added to each weight but a word's last, so that a mask is enough to read it.
        self._zero = 1 << self._bits - 1
        self._run = blocks.size if blocks else gemm.depth  # of weights that share a scale
        self._runs, self._words = gemm.depth // self._run, ceil_div(self._run, self._per_word)
        super().__init__(lowering, gemm)
        self._scales = None
        if blocks:
            self._scales = pack_scales(gemm, self.tile, blocks)
            self.tensors.append(self._scales)

    @classmethod
    def suits(cls, lowering: Lowering, gemm: Gemm) -> bool:
        return gemm.operands.weights.is_sub_byte

    @classmethod
    def tile_of(cls, lowering: Lowering, gemm: Gemm) -> Tile:
        schedule, blocks = lowering.schedule, gemm.operands.weights.blocks
        turn = (
            blocks.size if blocks and blocks.size < gemm.depth else per_word(gemm.operands.weights)
        )
        needs = Microkernel(unpacking=2 if schedule.lockstep else 0, turn=turn)
        return tile_for(schedule, gemm, needs)

    def pack(self) -> Packed:
        """Packs the weights into words. Each run starts on a new word."""
        gemm, matrices = self.gemm, matrices_of(self.gemm)
        outer = matrices.shape[:STEP]
        runs = matrices.reshape(*outer, self._runs, self._run, gemm.columns)
        padded = derive.padded(runs, STEP + 1, self._per_word).reshape(*outer, -1, gemm.columns)
        words, order = pack_sub_byte(self.lowering, gemm, self.tile, padded)
        zeros = sum(self._zero << self._bits * place for place in range(self._per_word - 1))
        return Packed(Tensor.constant(derive.flipped(words.elements, zeros)), order)

    def input_lanes(self) -> int:
        return int(np.gcd.reduce([super().input_lanes(), self._run, self._per_word]))

    def steps(self, k: TensorKernel, item: WorkItem, tap: Index, lanes: int) -> Steps:
        weight_set, slots = self.gemm.weight_set_of(item.group), self.tile.slots
        whole, rest = divmod(self._run, self._per_word)
        by_runs = self._runs > 1  # split-K shares those, or else the words of the only one
        with split_loop(k, self._runs) if by_runs else k.loop(self._runs) as run:
            scales: list[Value | float] = [1.0] * len(slots)
            if self._scales:
                at = flatten([item.block, run, 0], self._scales.shape)
                loaded = [k.load(self._scales, at + slot, width) for slot, width in slots]
                k.hoist(*loaded)
                scales = [*loaded]

            def through_word(number: Index, count: int) -> Steps:
                at = self.packed.at(weight_set, tap, run * self._words + number, item.block)
                words = [k.load(self.packed.tensor, at + slot, width) for slot, width in slots]
                first = run * self._run + number * self._per_word

                def read(depth: Index) -> list[Value]:
                    return list(map(partial(self._weight, (depth - first).offset), words, scales))

                for place in range(0, count, lanes):
                    yield first + place, read

            if whole:
                with k.loop(whole, rolled=True) if by_runs else split_loop(k, whole) as number:
                    yield from through_word(number, self._per_word)
            if rest:
                with k.when(by_runs or k.split_k.lane < 1):
                    yield from through_word(Index(whole), rest)

    def _weight(self, place: int, word: Value, scale: Value | float) -> Value:
        last, shift, mask = place == self._per_word - 1, place * self._bits, 2 * self._zero - 1
        if self.gemm.operands.accumulator is INT32:
            return word >> shift if last else (word >> shift & mask) - self._zero
        # Floats need no shift: the multiply that applies the scale divides by the place too.
        weight: Value
        if last:
            weight = maths.to_float(word >> shift) * scale
        else:
            digit = maths.to_float(word & mask << shift)
            weight = maths.multiply_add(digit, scale * 2.0**-shift, scale * -self._zero)
        return weight
