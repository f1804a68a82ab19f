"""What a backend provides."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence

from delegate.codegen.target import Target
from delegate.errors import DeviceError
from delegate.gpu_backend import GpuBackend
from delegate.graph import Array
from delegate.lowering.plan import Plan
from delegate.memory import Layout
from delegate.report import DeviceInfo

# Parts of device names, in lower case.
SOFTWARE_DRIVERS = ("llvmpipe", "softpipe", "swrast", "swiftshader", "oclgrind", "basic render")
SLOW_GPUS = ("v3d", "videocore")  # the Raspberry Pi's


def describe(backend: GpuBackend, name: str, driver: str, on_cpu: bool = False) -> DeviceInfo:
    software = on_cpu or any(part in name.lower() for part in SOFTWARE_DRIVERS)
    slow = software or any(part in name.lower() for part in SLOW_GPUS)
    return DeviceInfo(backend, name.strip(), " ".join(driver.split()), software, slow)


class Device:
    def __init__(self, info: DeviceInfo) -> None:
        self.info = info

    def open(self) -> None:
        """Makes the device ready, or raises. It may be called many times."""


class Program(ABC):
    """A plan, compiled and with its memory allocated."""

    @abstractmethod
    def run(self, inputs: Sequence[Array], outputs: Sequence[Array] | None) -> None:
        """Copies in, launches, copies out if there is anywhere to, and waits."""

    @abstractmethod
    def release(self) -> None:
        """Frees the device's memory. The garbage collector may call this from any thread."""


class KernelDevice(Device, ABC):
    """A device that runs generated kernels."""

    def __init__(self, info: DeviceInfo, target: Target) -> None:
        super().__init__(info)
        self.target = target
        self._process = os.getpid()

    @abstractmethod
    def load(self, plan: Plan, layout: Layout) -> Program: ...

    @property
    def is_inherited(self) -> bool:
        """A driver's threads do not survive fork(), so calling it in the child would hang."""
        return os.getpid() != self._process

    def check_process(self) -> None:
        if self.is_inherited:
            raise DeviceError("its driver cannot be used after fork(); start processes with spawn")
