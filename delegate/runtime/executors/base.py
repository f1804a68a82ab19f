"""What runs a graph whose shapes are known."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from delegate.backends.base import NativeCall
from delegate.compiler.debugging import NO_DEBUGGING, Debugging
from delegate.graph import Array
from delegate.lowering.float16.policy import FULL_PRECISION, Precision
from delegate.options import Options
from delegate.report import LayerProfile
from delegate.runtime.cache import Cache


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
    launches = 0
    memory_bytes = 0  # of its own
    weight_bytes: Mapping[str, int] = {}  # of what it may share, by digest

    @abstractmethod
    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> set[int]:
        """Fills the outputs, and returns the indices of any tensors that float16 damaged.

        No output may share memory with an input.
        """

    def native_call(self) -> NativeCall | None:
        """A way to do what `run` does with no Python, until the next `run` or `release`."""
        return None

    def profile(self) -> tuple[LayerProfile, ...]:
        """Each layer's mean time, if profiling is on and there are kernels."""
        return ()

    @abstractmethod
    def release(self) -> None:
        """Frees what the executor holds."""
