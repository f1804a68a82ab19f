"""GEMMs of int16 inputs, whose sums can pass 32 bits.

They sum a short run of the depth at a time, and add each run to a float total.
"""

import math
from collections.abc import Iterator

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.integer_products import NARROWEST
from delegate.codegen.operations import Operation
from delegate.codegen.scalars import INT32
from delegate.codegen.split_k import split_loop
from delegate.codegen.values import Value, Variable, apply, literal
from delegate.graph import derive
from delegate.kernels.gemm.multiply_add import MultiplyAddGemm, Steps
from delegate.kernels.gemm.packing import STEP, matrices_of, pack_words
from delegate.kernels.gemm.problem import Gemm
from delegate.kernels.gemm.tiled import Rows, Sums, TiledGemm
from delegate.kernels.gemm.tiling import Microkernel, WorkItem, tile_for
from delegate.kernels.operands import Operands
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.symbolic import surely_less

EXACT_PAIRS = 255  # of 16-bit by 8-bit products, that always fit an int32
FLOAT_RUN = 512  # products that a float sums to within half a step of a 16-bit result


def has_pairs(lowering: Lowering, operands: Operands) -> bool:
    source, weights = operands.source, operands.weights
    return (
        (source.dtype, weights.dtype) == ("int16", "int8")
        and lowering.target.limits.integer_products.is_x86
        and source.data is None
        and source.size != 0
        and weights.data is not None
    )


def _runs(k: TensorKernel, steps: int, longest: int) -> Iterator[tuple[Index, int]]:
    """The first step and the length of each run. The caller's body is built inside their loop."""
    whole, rest = divmod(steps, longest)
    if whole:
        with k.loop(whole) as run:
            yield run * longest, longest
    if rest:
        yield Index(whole * longest), rest


def _carry(k: TensorKernel, sums: list[list[Variable]], totals: list[list[Variable]]) -> None:
    for row, row_totals in zip(sums, totals, strict=True):
        for partial, total in zip(row, row_totals, strict=True):
            k.assign(total, total + maths.to_float(partial))
            k.assign(partial, literal(0, partial.type))


class PairsGemm(TiledGemm):
    """The int16 microkernel for x86.

    Each lane multiplies a word of two inputs by a word of two widened weights.
    """

    def __init__(self, lowering: Lowering, gemm: Gemm) -> None:
        super().__init__(lowering, gemm, tile_for(lowering.schedule, gemm, Microkernel(NARROWEST)))
        widened = derive.converted(matrices_of(gemm), np.int16)
        # At an odd depth, the last word ends with the depth and meets one input again.
        matrices = derive.inserted(widened, STEP, gemm.depth - 1, gemm.depth % 2)
        self._packed = pack_words(lowering, gemm, self.tile, matrices)
        self.tensors.append(self._packed.tensor)

    @classmethod
    def suits(cls, lowering: Lowering, gemm: Gemm) -> bool:
        if not has_pairs(lowering, gemm.operands):
            return False
        return gemm.depth >= 2 and gemm.source_stride == 1 and gemm.columns >= NARROWEST

    def microkernel(self, k: TensorKernel, item: WorkItem, rows: Rows, bias: list[Value]) -> Sums:
        gemm, slots, packed = self.gemm, self.tile.slots, self._packed
        source = gemm.operands.source
        totals = [[k.variable(value) for value in bias] for _ in rows]
        sums = [[k.variable(literal(0, INT32, lanes)) for _, lanes in slots] for _ in rows]
        whole, rest = divmod(gemm.depth, 2)
        one_run = math.prod(gemm.taps) * (whole + rest) <= EXACT_PAIRS
        with self.taps(k, item, rows) as (tap, starts):

            def add(step: Index, depth: Index) -> None:
                at = packed.at(gemm.weight_set_of(item.group), tap, step, item.block)
                weights = [k.load(packed.tensor, at + slot, lanes) for slot, lanes in slots]
                for (start, exists), vectors in zip(starts, sums, strict=True):
                    word = k.memory.load_words(source, start + depth).splat(slots[0][1])
                    word = maths.where(exists, word, 0)
                    for total, weight in zip(vectors, weights, strict=True):
                        product = apply(Operation.DOT2_S16, word.part(0, total.lanes), weight)
                        k.assign(total, total + product)

            if rest:
                add(Index(whole), Index(gemm.depth - 2))
            for first, count in _runs(k, whole, EXACT_PAIRS - rest):
                with self.depth_loop(k, count) as step:
                    add(first + step, (first + step) * 2)
                if not one_run:
                    _carry(k, sums, totals)
        if one_run:
            _carry(k, sums, totals)
        return totals


class FloatRunsGemm(MultiplyAddGemm):
    """The int16 microkernel for any other device, which sums runs in floats.

    One long sum would round too often.
    """

    @classmethod
    def suits(cls, lowering: Lowering, gemm: Gemm) -> bool:
        short = surely_less(math.prod(gemm.taps) * gemm.depth, 2 * FLOAT_RUN + 1)
        return not short and gemm.operands.source.dtype == "int16"

    def microkernel(self, k: TensorKernel, item: WorkItem, rows: Rows, bias: list[Value]) -> Sums:
        self._totals = [[k.variable(value) for value in bias] for _ in rows]
        self._sums = [[k.variable(literal(0, x.type, x.lanes)) for x in bias] for _ in rows]
        self.accumulate(k, item, rows, self._sums)
        return self._totals

    def steps(self, k: TensorKernel, item: WorkItem, tap: Index, lanes: int) -> Steps:
        for first, count in _runs(k, self.gemm.depth, FLOAT_RUN):
            with split_loop(k, count // lanes) as turn:
                yield first + turn * lanes, self.reader(k, item, tap)
            _carry(k, self._sums, self._totals)
