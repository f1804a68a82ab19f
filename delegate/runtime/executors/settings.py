"""How a partition is to be compiled and run."""

from dataclasses import dataclass

from delegate.compiler.debugging import NO_DEBUGGING, Debugging
from delegate.lowering.float16.policy import FULL_PRECISION, Precision
from delegate.runtime.cache import Cache


@dataclass(frozen=True)
class Settings:
    cache: Cache
    threads: int = 1
    precision: Precision = FULL_PRECISION
    tuning: bool = False
    racing: bool = False  # between all the devices that the options allow
    profiling: bool = False
    debugging: Debugging = NO_DEBUGGING
