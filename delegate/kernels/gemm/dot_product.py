"""The 8-bit microkernel: each lane multiplies a word of four inputs by a word of four weights.

The operands keep their zero points, s0 and w0, which are corrected for afterwards:
sum((s - s0) * (w - w0)) = sum(s * w) - w0 * sum(s) - s0 * sum(w - w0).
The kernel sums the source if w0 is not zero, and the last term is known with the weights.
"""

import math
from dataclasses import replace
from functools import partial

from delegate.codegen import maths
from delegate.codegen.index import Index, flatten
from delegate.codegen.integer_products import NARROWEST, WORD
from delegate.codegen.scalars import INT32
from delegate.codegen.values import Value, Variable, literal
from delegate.kernels.gemm.byte_packing import (
    Encoding,
    ones,
    pack_at_run_time,
    pack_constant,
    step_of,
    word_of,
)
from delegate.kernels.gemm.problem import Gemm
from delegate.kernels.gemm.tiled import Rows, Sums, TiledGemm, by_lane
from delegate.kernels.gemm.tiling import Microkernel, WorkItem, tile_for
from delegate.kernels.operands import Operands
from delegate.lowering.context import Lowering
from delegate.lowering.storage import bits_of
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import cover
from delegate.symbolic import is_fixed
from delegate.targets.target import IntegerProducts

ROWS_TO_REPAY_PACKING = 3  # of weights that arrive at run time


def has_dot_product(lowering: Lowering, operands: Operands) -> bool:
    return (
        operands.accumulator is INT32
        and lowering.target.limits.integer_products is not IntegerProducts.PLAIN
        and operands.source.data is None
        and operands.source.size != 0
    )


class DotProductGemm(TiledGemm):
    skips_missing_lines = False  # the constant term counts on every tap being summed

    def __init__(self, lowering: Lowering, gemm: Gemm) -> None:
        schedule, self.encoding = lowering.schedule, Encoding.of(lowering, gemm.operands)
        self.detail = self.encoding
        self._bits = bits_of(gemm.operands.weights)
        self._lanes = schedule.depth_lanes  # the words of a row that are loaded at once
        if not lowering.target.limits.unaligned_loads:
            self._lanes = math.gcd(self._lanes * WORD, gemm.depth) // WORD or 1
        self._turn = max(self._lanes, 8 // self._bits)  # in steps
        # Fewer columns than the instruction has lanes are summed with some to spare.
        wide_enough = replace(gemm, columns=max(gemm.columns, NARROWEST))
        self.summed = tile = tile_for(schedule, wide_enough, self.needs())
        if gemm.columns < NARROWEST:
            tile = replace(tile, width=gemm.columns, vectors=tuple(cover(gemm.columns, NARROWEST)))
        super().__init__(lowering, gemm, tile)
        pack = pack_at_run_time if gemm.operands.weights.data is None else pack_constant
        self.packed, self._constant_term = pack(lowering, gemm, self.summed, self.encoding)
        self.tensors += self.packed.tensor, self._constant_term

    @classmethod
    def suits(cls, lowering: Lowering, gemm: Gemm) -> bool:
        whole_words = (
            is_fixed(gemm.depth, gemm.columns) and gemm.depth >= WORD and gemm.source_stride == 1
        )
        splits = lowering.target.limits.integer_products is IntegerProducts.SMULL
        repaid = gemm.reuse >= ROWS_TO_REPAY_PACKING and not splits
        repaid |= gemm.operands.weights.data is not None
        return whole_words and repaid and has_dot_product(lowering, gemm.operands)

    def needs(self) -> Microkernel:
        dot = self.encoding.dot
        return Microkernel(
            NARROWEST,
            spare_vectors=int(self.encoding.weight_zero != 0),
            operand_registers=2 if dot.widens or dot.splits or self._bits < 8 else 1,
            step=WORD,
            turn=self._turn * WORD,
        )

    def microkernel(self, k: TensorKernel, item: WorkItem, rows: Rows, bias: list[Value]) -> Sums:
        weight_zero, narrow = self.encoding.weight_zero, self.tile.width != self.summed.width
        at = flatten(
            [self.gemm.weight_set_of(item.group), item.block, 0], self._constant_term.shape
        )
        terms = (k.load(self._constant_term, at + slot, n) for slot, n in self.summed.slots)
        initial = [maths.where(k.split_k.lane < 1, term, 0) for term in terms]
        bias_last = narrow or self._bits < 8
        if not bias_last:
            initial = [term + value for term, value in zip(initial, bias, strict=True)]
        initial += [literal(0, INT32, NARROWEST)] * bool(weight_zero)
        sums = [[k.variable(value) for value in initial] for _ in rows]
        self.accumulate(k, item, rows, sums)

        def finished(totals: list[Value]) -> list[Value]:
            if weight_zero:
                totals = [total - (totals[-1] * weight_zero).part(0) for total in totals[:-1]]
            if self._bits < 8:
                totals = [total >> 8 - self._bits for total in totals]
            if narrow:
                totals = [totals[0].part(offset, lanes) for offset, lanes in self.tile.vectors]
            return list(map(Value.__add__, totals, bias)) if bias_last else totals

        return [finished([*vectors]) for vectors in sums]

    def accumulate(
        self, k: TensorKernel, item: WorkItem, rows: Rows, sums: list[list[Variable]]
    ) -> None:
        gemm, encoding, flip = self.gemm, self.encoding, word_of(128 * self.encoding.flips_source)
        padding = word_of(encoding.source_zero) ^ flip
        whole, rest = divmod(gemm.depth, WORD)
        with self.taps(k, item, rows) as (tap, starts):

            def add(step: Index, depth: Index, lanes: int, fresh: int = WORD) -> None:
                load = partial(k.memory.load_words, gemm.operands.source, lanes=lanes)
                inputs = [by_lane(load(at + depth), exists, padding) for at, exists in starts]
                for lane in range(lanes):
                    weights = self._weights(k, item, tap, step + lane)
                    # A dot product with ones sums the source, less the bytes that are met again.
                    weights += [ones(encoding, fresh)] if encoding.weight_zero else []
                    for spread, vectors in zip(inputs, sums, strict=True):
                        word = spread(lane, weights[0].lanes)
                        word = word ^ flip if flip else word
                        for total, weight in zip(vectors, weights, strict=True):
                            k.assign(
                                total, encoding.dot.add(total, word.part(0, total.lanes), weight)
                            )

            turns = whole // self._turn
            with self.depth_loop(k, turns) as turn:
                for step in (turn * self._turn + i for i in range(0, self._turn, self._lanes)):
                    add(step, step * WORD, self._lanes)
            with self.in_first_lane(k):
                for step in map(Index, range(turns * self._turn, whole)):
                    add(step, step * WORD, 1)
                if rest:
                    add(Index(whole), Index(gemm.depth - WORD), 1, rest)

    def _weights(self, k: TensorKernel, item: WorkItem, tap: Index, step: Index) -> list[Value]:
        number, part = divmod(step, 8 // self._bits)  # steps of sub-byte weights share a word
        at = self.packed.at(self.gemm.weight_set_of(item.group), tap, number, item.block)
        if not part.offset:
            self.prefetch(k, item, self.packed, at)
        words = [k.load(self.packed.tensor, at + slot, lanes) for slot, lanes in self.summed.slots]
        return (
            [step_of(each, part.offset, self._bits) for each in words] if self._bits < 8 else words
        )
