"""What runs a graph that has been specialised."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, MutableSequence, Sequence
from dataclasses import dataclass, replace

from delegate.backends.base import NativeCall
from delegate.compiler.debugging import NO_DEBUGGING, Debugging
from delegate.graph import Array, Shape
from delegate.lowering.float16.policy import FULL_PRECISION, Precision
from delegate.options import Options
from delegate.report import LayerProfile
from delegate.runtime.cache import Cache

Outputs = MutableSequence[Array]


@dataclass(frozen=True)
class Settings:
    cache: Cache
    threads: int = 1
    precision: Precision = FULL_PRECISION
    tuning: bool = False
    auditions: bool = False  # whether a GPU is checked, and under AUTO timed, before it answers
    profiling: bool = False
    debugging: Debugging = NO_DEBUGGING

    @property
    def uncached(self) -> "Settings":
        """The same, for a program that no other run will want."""
        return replace(self, cache=Cache(Options(cache_allowed=False)))


class Executor(ABC):
    @property
    def launches(self) -> int:
        return 0

    @property
    def memory_bytes(self) -> int:
        """The size of the memory that is its own."""
        return 0

    @property
    def weight_bytes(self) -> Mapping[str, int]:
        """The size of each set of weights that it may share, by digest."""
        return {}

    @abstractmethod
    def run(self, inputs: Sequence[Array], outputs: Outputs) -> set[int]:
        """Fills the outputs, and returns the indices of any tensors that float16 damaged.

        No output may share memory with an input. One whose shape a loop decides is replaced.
        """

    def resize(self, shapes: Sequence[Shape], values: Mapping[int, Array]) -> list[Shape] | None:
        """Takes other input shapes for the next calls, and gives the outputs' shapes, if it can.

        `values` has the inputs whose elements decide a shape, by position.
        """
        return None

    def native_call(self) -> NativeCall | None:
        """A way to do what `run` does with no Python, until the next `run` or `release`."""
        return None

    def profile(self) -> tuple[LayerProfile, ...]:
        """Each layer's mean time, if profiling is on and there are kernels."""
        return ()

    @abstractmethod
    def release(self) -> None:
        """Frees what the executor holds."""
