"""A lowered partition, with nothing left in it about ops."""

from dataclasses import dataclass, field

from delegate.codegen.kernel import Kernel, Storage


@dataclass(eq=False)
class Allocation:
    """Device memory that has a size but no place yet."""

    nbytes: int
    storage: Storage = Storage.UINT8
    constant: bytes | None = None


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    allocations: tuple[Allocation, ...]  # one for each of the kernel's bindings
    arguments: tuple[int, ...]
    label: str


@dataclass
class Plan:
    launches: list[Launch] = field(default_factory=list)
    inputs: list[Allocation] = field(default_factory=list)
    outputs: list[Allocation] = field(default_factory=list)
