"""What `Backend.probe_class` takes and gives. The probe itself is in probe/."""

from __future__ import annotations

from dataclasses import dataclass, fields
from enum import Enum

from delegate.gpu_backend import BackendName
from delegate.report import DeviceKind

LARGEST_SIZES = {"dense_n": 1 << 13, "nbody_n": 1 << 14}
LARGEST_SIZE = 1 << 24  # a float counts exactly up to here


class KernelClass(Enum):
    DENSE_LINEAR = "DenseLinear"
    ELEMENTWISE_MAP = "ElementwiseMap"
    REDUCTION = "Reduction"
    STENCIL = "Stencil"
    ALL_PAIRS = "AllPairs"
    FFT = "Fft"
    SCAN = "Scan"
    DIVERGENT = "Divergent"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class KernelPanel:
    """The size of each class's problem."""

    dense_n: int = 1024
    vector_len: int = 1 << 20
    grid_n: int = 1 << 20
    nbody_n: int = 2048
    fft_n: int = 1 << 16
    mc_steps: int = 1 << 20

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            size, most = getattr(self, name), LARGEST_SIZES.get(name, LARGEST_SIZE)
            if not isinstance(size, int) or not 2 <= size <= most:
                raise ValueError(f"{name} must be an integer from 2 to {most}, not {size!r}")
        if self.fft_n.bit_count() != 1:
            raise ValueError(f"fft_n must be a power of two, not {self.fft_n}")

    @classmethod
    def default(cls) -> KernelPanel:
        return cls()

    @classmethod
    def quick(cls) -> KernelPanel:
        return cls(256, 1 << 16, 1 << 16, 512, 1 << 12, 1 << 16)


@dataclass(frozen=True)
class ProbeRow:
    """One device's result for one class."""

    label: str
    kind: DeviceKind
    backend: BackendName
    milliseconds: float  # the median, with the data already on the device
    gflops: float
    upload_gbps: float  # infinite on the CPU backend, which copies nothing
    rel_score: float = 1.0  # the best time among the rows returned with it, over its own
