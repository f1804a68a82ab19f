"""What each way of computing a GEMM provides."""

from abc import ABC, abstractmethod

from delegate.lowering.context import Lowering
from delegate.ops.gemm.problem import Gemm


class Algorithm(ABC):
    def __init__(self, lowering: Lowering, gemm: Gemm) -> None:
        self.lowering, self.gemm = lowering, gemm

    @classmethod
    @abstractmethod
    def suits(cls, lowering: Lowering, gemm: Gemm) -> bool:
        """Judged by the shapes and types, and by what the device declares."""

    @abstractmethod
    def lower(self) -> None:
        """Packs the weights and adds the launches."""
