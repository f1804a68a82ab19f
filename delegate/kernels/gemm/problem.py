"""How an op describes its matrix product, and what each algorithm for one provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from delegate.codegen.index import Index
from delegate.codegen.values import Condition
from delegate.graph import Shape
from delegate.kernels.operands import Operands
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.symbolic import typical

Located = tuple[Index, Condition]  # a position, and whether it exists
# Computes the source inside the kernel, given a strip's first row and its number of rows.
Prologue = Callable[[TensorKernel, list[Index], int], None]


class Source(NamedTuple):
    """Where a row's inputs start. Those that do not exist count as zero."""

    position: Index
    line_exists: Condition = True  # the same for rows that differ only in their last coordinate
    exists_on_line: Condition = True


@dataclass(frozen=True)
class Gemm:
    """A matrix product: output[group, row, column] = sum over taps and depth of source * weights.

    The rows are M, the columns N, and the taps times the depth K. The op says where each row lives,
    so a convolution is an implicit GEMM: windows, groups and batches need no copies.
    """

    operands: Operands
    groups: int
    rows: Shape
    taps: Shape
    depth: int
    columns: int
    source_at: Callable[[Index, list[Index], list[Index]], Source]  # of group, row and tap
    output_at: Callable[[Index, list[Index]], Located]  # of group and row
    weight_sets: int
    # Of weight set and flat tap, which are Index values or NumPy arrays.
    weights_at: Callable[[Any, Any], tuple[Any, Any]]
    weight_strides: tuple[int, int]  # along depth, and along columns
    weight_set_of: Callable[[Index], Index] = lambda group: group
    source_stride: int = 1  # along depth
    is_plain_matrix: bool = False  # each row of the source, whole and in order, meets all weights
    prologue: Prologue | None = None

    @classmethod
    def of_matrix(cls, operands: Operands, is_plain_matrix: bool = False) -> "Gemm":
        """The product of each row of the source with weights that lie as [column, depth]."""
        columns, depth = operands.weights.shape
        return cls(
            operands,
            groups=1,
            rows=(operands.source.size // depth,),
            taps=(),
            depth=depth,
            columns=columns,
            source_at=lambda group, row, taps: Source(row[0] * depth),
            output_at=lambda group, row: (row[0] * columns, True),
            weight_sets=1,
            weights_at=lambda weight_set, tap: (tap, True),
            weight_strides=(1, depth),
            is_plain_matrix=is_plain_matrix,
        )

    @property
    def reuse(self) -> float:
        """How many rows typically meet each weight."""
        return typical(self.groups * math.prod(self.rows)) / typical(self.weight_sets)


class GemmAlgorithm(ABC):
    """One way of computing a GEMM."""

    def __init__(self, lowering: Lowering, gemm: Gemm) -> None:
        self.lowering, self.gemm = lowering, gemm

    @classmethod
    @abstractmethod
    def suits(cls, lowering: Lowering, gemm: Gemm) -> bool:
        """Whether to use this algorithm, judged by the shapes, the types and the target."""

    @abstractmethod
    def lower(self) -> None:
        """Packs the weights and adds the launches."""
