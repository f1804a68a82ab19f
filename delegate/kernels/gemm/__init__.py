"""The general matrix multiply (GEMM) behind convolutions, dense layers and matmul.

An op describes its product as a `Gemm`. To add an algorithm, subclass `GemmAlgorithm` in a file of
its own and list it here.
"""

from dataclasses import replace
from functools import partial

from delegate.codegen.integer_products import WORD
from delegate.kernels import dynamic_range
from delegate.kernels.gemm.blockwise import RUN, BlockwiseGemm
from delegate.kernels.gemm.dot_product import DotProductGemm, has_dot_product
from delegate.kernels.gemm.folded import FoldedGemm
from delegate.kernels.gemm.halves import HalfGemm
from delegate.kernels.gemm.i8mm import I8mmGemm
from delegate.kernels.gemm.inner_product import InnerProductGemm
from delegate.kernels.gemm.long_sums import FloatRunsGemm, PairsGemm, has_pairs
from delegate.kernels.gemm.multiply_add import MultiplyAddGemm
from delegate.kernels.gemm.packing import column_sums, heaviest
from delegate.kernels.gemm.problem import Gemm, GemmAlgorithm, Located, Source
from delegate.kernels.gemm.shared_memory import SharedMemoryGemm
from delegate.kernels.gemm.sparse import SparseGemm
from delegate.kernels.gemm.sub_byte import SubByteGemm
from delegate.kernels.operands import Operands
from delegate.lowering.context import Lowering

__all__ = ["Gemm", "Located", "Source", "lower_gemm", "wants_padding"]

# The first that suits is taken, and the last suits everything.
ALGORITHMS: tuple[type[GemmAlgorithm], ...] = (
    SparseGemm,
    BlockwiseGemm,
    I8mmGemm,
    DotProductGemm,
    SubByteGemm,
    InnerProductGemm,
    HalfGemm,
    PairsGemm,
    FloatRunsGemm,
    SharedMemoryGemm,
    FoldedGemm,
    MultiplyAddGemm,
)
SHALLOW, FEW_REGISTERS = 4, 16
REPAID = 1024  # products for each input, beside which copying it costs nothing


def wants_padding(
    lowering: Lowering, operands: Operands, taps: int, columns: int, strides: int
) -> bool:
    """Whether a copy of the source with its padding is cheaper than a mask on each word of it.

    `strides` is how many of the source's pixels there are for each of the output's.
    """
    schedule = lowering.schedule
    few_columns = schedule.cheap_launches and 2 * columns <= schedule.lanes
    wide_window = taps > 9  # a smaller one reads each input too seldom to repay the copy
    # An image's few channels leave too little work for each mask, and its rows then become runs.
    is_shallow = schedule.cheap_launches and operands.source.shape[-1] <= SHALLOW
    masks_spill = schedule.registers <= FEW_REGISTERS
    # A GPU masks whole words cheaply, and would pay for another launch.
    by_words = schedule.cheap_launches or operands.weights.shape[-1] < WORD
    return (
        (few_columns and wide_window)
        or (is_shallow and (masks_spill or (wide_window and taps * columns >= REPAID * strides)))
        or (by_words and has_dot_product(lowering, operands))
        or has_pairs(lowering, operands)
    )


def lower_gemm(lowering: Lowering, gemm: Gemm) -> None:
    operands, blocks = gemm.operands, gemm.operands.weights.blocks
    by_row = gemm.is_plain_matrix and not (blocks and blocks.size % RUN)
    if by_row and dynamic_range.should_quantize(lowering, operands, gemm.depth, gemm.columns):
        operands = dynamic_range.by_row(lowering, operands, gemm.depth, column_sums(gemm))
        gemm = replace(gemm, operands=operands)
    if not DotProductGemm.suits(lowering, gemm):
        gemm = replace(gemm, operands=operands.suiting(lowering.schedule, partial(heaviest, gemm)))
    algorithm = next(each for each in ALGORITHMS if each.suits(lowering, gemm))
    algorithm(lowering, gemm).lower()
