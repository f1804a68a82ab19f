"""The choice of backend."""

from enum import IntEnum
from functools import cache
from typing import Any

from delegate.process import interrupts

ENTRY_POINT_GROUP = "delegate.backends"


class GpuBackend(IntEnum):
    """A backend, or a way to choose one.

    UNSET and AUTO let the delegate choose. Any other member forces that backend.
    """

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


@cache
def entry_points() -> dict[str, Any]:
    """The entry points of the backends that other packages add, by name. None is loaded yet."""
    # It is slow to import, and our own backends do not need it.
    find = interrupts.import_late("importlib.metadata").entry_points
    points = interrupts.shielded(lambda: find(group=ENTRY_POINT_GROUP))
    return {x.name.lower(): x for x in points if x.name.upper() not in GpuBackend.__members__}


def parse_name(text: str) -> BackendName:
    try:
        return GpuBackend.parse(text)
    except ValueError as error:
        interrupts.reraise(error)
        if text.strip().lower() in entry_points():
            return text.strip().lower()
        raise ValueError(", ".join([str(error), *entry_points()])) from None
