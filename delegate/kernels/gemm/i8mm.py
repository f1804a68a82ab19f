"""The microkernel for Arm's i8mm, whose one instruction serves two rows and two columns."""

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.integer_products import WORD
from delegate.codegen.operations import Operation
from delegate.codegen.values import Shuffle, Value, Variable, apply
from delegate.graph import Tensor, derive
from delegate.kernels.gemm.byte_packing import Encoding, word_of
from delegate.kernels.gemm.dot_product import DotProductGemm
from delegate.kernels.gemm.packing import PANELS, Packed, order_of
from delegate.kernels.gemm.problem import Gemm
from delegate.kernels.gemm.tiled import Rows
from delegate.kernels.gemm.tiling import Microkernel, WorkItem
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.targets.target import IntegerProducts

STEP_BYTES, LANES = 2 * WORD, 4


def _halves(first: Value, second: Value) -> list[Value]:
    """Pairs the first two lanes of two vectors, then their next two. Doing this twice undoes it."""
    starts = range(0, first.lanes, 2)
    return [
        Shuffle(first, second, [i, i + 1, first.lanes + i, first.lanes + i + 1]) for i in starts
    ]


class I8mmGemm(DotProductGemm):
    def __init__(self, lowering: Lowering, gemm: Gemm) -> None:
        super().__init__(lowering, gemm)
        # Each column's two words of a step lie together.
        plain, order = self.packed
        assert plain.data is not None
        *outer, steps, stride = plain.shape
        paired = plain.data.reshape(*outer, steps // 2, 2, stride).swapaxes(-1, -2)
        data = derive.contiguous(paired).reshape(*outer, steps // 2, 2 * stride)
        self.packed = Packed(Tensor.constant(data), order)
        self.tensors[self.tensors.index(plain)] = self.packed.tensor

    @classmethod
    def suits(cls, lowering: Lowering, gemm: Gemm) -> bool:
        operands = gemm.operands
        return (
            lowering.target.limits.integer_products is IntegerProducts.I8MM
            and order_of(lowering.schedule) == PANELS  # it pairs steps that lie together
            and super().suits(lowering, gemm)
            and gemm.depth % STEP_BYTES == 0
            and operands.source.dtype == operands.weights.dtype == "int8"
            and operands.weights.data is not None
            and not Encoding.of(lowering, operands).weight_zero
        )

    def needs(self) -> Microkernel:
        return Microkernel(LANES, operand_registers=1.5, rows_together=2)

    def accumulate(
        self, k: TensorKernel, item: WorkItem, rows: Rows, sums: list[list[Variable]]
    ) -> None:
        gemm, packed, stride = self.gemm, self.packed, self.summed.stride
        pairs = [(row, min(row + 1, len(rows) - 1)) for row in range(0, len(rows), 2)]
        matrices = [
            [k.variable(x) for both in zip(sums[a], sums[b], strict=True) for x in _halves(*both)]
            for a, b in pairs
        ]
        padding = word_of(self.encoding.source_zero)
        with self.taps(k, item, rows) as (tap, starts):

            def add(first: Index, count: int) -> None:
                words = [
                    k.memory.load_words(gemm.operands.source, start + first * STEP_BYTES, 2 * count)
                    for start, _ in starts
                ]
                words = [maths.where(x[1], y, padding) for x, y in zip(starts, words, strict=True)]
                inputs = [_halves(words[a], words[b]) for a, b in pairs]
                for step in range(count):
                    at = packed.at(gemm.weight_set_of(item.group), tap, first + step, item.block)
                    self.prefetch(k, item, packed, at)
                    self.prefetch(k, item, packed, at + stride)
                    for number in range(2 * stride // LANES):
                        weights = k.load(packed.tensor, at + number * LANES, LANES)
                        for own, values in zip(matrices, inputs, strict=True):
                            total = apply(Operation.MATRIX_S8, own[number], values[step], weights)
                            k.assign(own[number], total)

            whole, rest = divmod(gemm.depth // STEP_BYTES, 2)
            with self.depth_loop(k, whole) as turn:
                add(turn * 2, 2)
            if rest:
                add(Index(whole * 2), 1)
        for pair, own in zip(pairs, matrices, strict=True):
            for vector in range(len(own) // 2):
                for row, total in zip(pair, _halves(*own[2 * vector :][:2]), strict=True):
                    k.assign(sums[row][vector], total)
