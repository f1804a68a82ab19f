"""The choice of backend."""

from enum import IntEnum


class GpuBackend(IntEnum):
    """UNSET and AUTO let the delegate choose. Any other member forces that backend."""

    UNSET = 0
    OPENCL = 1
    OPENGL = 2
    CPU = 3
    AUTO = 4
    VULKAN = 5
    CUDA = 6
    ROCM = 7

    @classmethod
    def parse(cls, text: str) -> "GpuBackend":
        """Takes a member's name in any letter case, or benchmark_model's `cl` and `gl`."""
        aliases = {"CL": cls.OPENCL, "GL": cls.OPENGL}
        choices = {**cls.__members__, **aliases}
        name = text.strip().upper() if isinstance(text, str) else None
        if name not in choices:
            raise ValueError(f"unknown backend {text!r}; choose from {', '.join(choices).lower()}")
        return choices[name]

    @property
    def is_forced(self) -> bool:
        return self not in (GpuBackend.UNSET, GpuBackend.AUTO)

    def __str__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return format(self.name, spec)


BackendName = GpuBackend | str  # a string names a backend that another package adds
