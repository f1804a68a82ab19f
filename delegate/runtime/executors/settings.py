"""How a partition is to be compiled and run."""

from dataclasses import dataclass

from delegate.runtime.cache import Cache


@dataclass(frozen=True)
class Settings:
    cache: Cache
    threads: int = 1
    precision_loss_allowed: bool = False
    sensitive: frozenset[int] = frozenset()  # tensors that stay float32 even so, by index
    tuning: bool = False
    racing: bool = False  # between all the devices that the options allow
    profiling: bool = False
