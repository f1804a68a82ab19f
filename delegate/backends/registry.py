"""The backends: ours, and those that other packages add through an entry point."""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache

from delegate.backends.base import Device
from delegate.backends.probing import KernelClass, KernelPanel, ProbeRow
from delegate.errors import BackendUnavailableError
from delegate.gpu_backend import BackendName, GpuBackend, entry_points, parse_name
from delegate.process import forking, interrupts
from delegate.report import DeviceInfo

Probe = Callable[["Backend", KernelClass, KernelPanel], list[ProbeRow]]
_probe: Probe


def install_probe(probe: Probe) -> None:
    """Takes the probe's function, as the probe compiles kernels and stands above the backends."""
    global _probe
    _probe = probe


class Backend(ABC):
    """One API, whose devices are found once and then serve the whole process."""

    name: BackendName
    priority = 0  # AUTO tries the highest first
    cure = ""  # what to install when it finds nothing
    _found: list[Device] | None = None

    @abstractmethod
    def find_devices(self) -> list[Device]:
        """Returns the backend's devices, or raises with the cause if there are none."""

    @property
    def is_loaded(self) -> bool:
        """Whether its drivers are in this process already."""
        return bool(self._found)

    def all_devices(self) -> list[Device]:
        """Returns the devices, which `open` makes ready.

        Raises BackendUnavailableError for none.
        """
        with forking.IMPORTING:
            try:
                self._found = self._found or self.find_devices()
            except Exception as error:
                interrupts.reraise(error)
                message = f"{str(error).rstrip('.')}. {self.cure}".rstrip()
                raise BackendUnavailableError(message) from error
            if not self._found:
                raise BackendUnavailableError(f"it has no device. {self.cure}".rstrip())
            return self._found

    def devices(self) -> list[DeviceInfo]:
        """Describes the devices, in the order of `Options.device`.

        May raise BackendUnavailableError.
        """
        return [device.info for device in self.all_devices()]

    def available(self) -> bool:
        try:
            return bool(self.devices())
        except BackendUnavailableError:
            return False

    def probe_class(self, kernel_class: KernelClass, panel: KernelPanel) -> list[ProbeRow]:
        """A row for each device on which the class gave the right answer."""
        return _probe(self, kernel_class, panel)


class _Bundled(Backend):
    def __init__(self, name: GpuBackend, module: str, priority: int, cure: str) -> None:
        self.name, self._module, self.priority, self.cure = name, module, priority, cure

    def find_devices(self) -> list[Device]:
        module = f"delegate.backends.{self._module}"
        return interrupts.shielded(lambda: importlib.import_module(module).find_devices())


class _Broken(Backend):
    """An entry point that does not load, which must not hide the other backends."""

    def __init__(self, cause: str) -> None:
        self._cause = cause

    def find_devices(self) -> list[Device]:
        raise BackendUnavailableError(f"its package does not load: {self._cause}")


_BUNDLED = [
    _Bundled(
        GpuBackend.CUDA,
        "cuda",
        50,
        "Install NVIDIA's driver, and this package's [cuda12] or [cuda13] extra to match it",
    ),
    _Bundled(
        GpuBackend.ROCM,
        "rocm",
        40,
        "Install AMD's ROCm 5.5 or later, and set ROCM_PATH if it is not in /opt/rocm",
    ),
    _Bundled(
        GpuBackend.VULKAN,
        "vulkan",
        30,
        "Install this package's [vulkan] extra and your GPU's Vulkan driver. "
        "For Mesa's, apt install libvulkan1 mesa-vulkan-drivers",
    ),
    _Bundled(
        GpuBackend.OPENCL,
        "opencl",
        20,
        "Install your GPU's OpenCL driver. For one that runs on the processor, "
        "apt install pocl-opencl-icd",
    ),
    _Bundled(
        GpuBackend.OPENGL,
        "opengl",
        10,
        "Install an EGL driver with OpenGL 4.3 or OpenGL ES 3.1. "
        "For Mesa's, apt install libegl1 libegl-mesa0 libgl1-mesa-dri",
    ),
    _Bundled(GpuBackend.CPU, "cpu", -100, "Reinstall the package"),
]


@cache
def _added(name: str) -> Backend:
    try:
        with forking.IMPORTING:
            backend: Backend = entry_points()[name].load()()
    except Exception as error:
        interrupts.reraise(error)
        backend = _Broken(repr(error))
    backend.name = name
    return backend


def get_backend(name: BackendName) -> Backend:
    name = parse_name(name) if isinstance(name, str) else name
    if isinstance(name, str):
        return _added(name)
    if not name.is_forced:
        raise ValueError(f"{name} is a way to choose a backend, and not one itself")
    return next(backend for backend in _BUNDLED if backend.name is name)


def list_backends() -> list[Backend]:
    """Returns every backend, available or not, with the highest priority first."""
    return sorted([*_BUNDLED, *map(_added, entry_points())], key=lambda each: -each.priority)
