"""The CUDA backend, which uses NVIDIA's bindings for the driver API and NVRTC."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver, nvrtc

from delegate.backends.base import Device, describe
from delegate.backends.streams import StreamDevice
from delegate.errors import DeviceError
from delegate.gpu_backend import GpuBackend
from delegate.report import DeviceKind

NAME_BYTES = 256
USE_CUDA_12 = "install the [cuda12] extra in place of [cuda] or [cuda13]"


def find_devices() -> list[Device]:
    _call("Init", 0)
    _check_driver()
    devices = [CudaDevice(_call("DeviceGet", i)) for i in range(_call("DeviceGetCount"))]
    if not devices:
        raise DeviceError("the CUDA driver has no device")
    _architecture_for(max(device.capability for device in devices))
    return [*devices]


def _driver_version() -> tuple[int, int]:
    version = _call("DriverGetVersion")
    return version // 1000, version % 1000 // 10


def _check_driver() -> None:
    """Raises if NVRTC's major version is past the driver's, which could not load its code."""
    (major, minor), (compiler, _) = _driver_version(), _compiler("Version")
    if major < compiler:
        instead = f", or {USE_CUDA_12}" if major == 12 else ""
        raise DeviceError(
            f"the driver is for CUDA {major}.{minor}, and cannot load what NVRTC {compiler} "
            f"compiles: update the driver{instead}"
        )


def _architecture_for(capability: int) -> int:
    """The newest architecture that NVRTC knows, and that such a GPU can run."""
    known = [each for each in _compiler("GetSupportedArchs") if each <= capability]
    if not known:
        (major, _), own = _compiler("Version"), capability / 10
        cure = f": {USE_CUDA_12}" if major > 12 else ""
        raise DeviceError(f"NVRTC {major} is too new for compute capability {own}{cure}")
    return max(known)


def _checked(name: str, status: Any, *results: Any) -> Any:
    if status.value:
        raise DeviceError(f"{name} failed: {status.name}")
    return results[0] if len(results) == 1 else results


def _call(name: str, *arguments: Any) -> Any:
    if name == "StreamBeginCapture":  # the bindings take no plain integer for an enum
        arguments = arguments[0], driver.CUstreamCaptureMode(arguments[1])
    return _checked("cu" + name, *getattr(driver, "cu" + name)(*arguments))


def _compiler(name: str, *arguments: Any) -> Any:
    return _checked("nvrtc" + name, *getattr(nvrtc, "nvrtc" + name)(*arguments))


def _fetch(program: Any, what: str) -> bytes:
    content = bytes(_compiler(f"Get{what}Size", program))
    _compiler(f"Get{what}", program, content)
    return content


def build(source: str, capability: int) -> bytes:
    """Compiles to machine code, or for a GPU newer than NVRTC to PTX that the driver finishes."""
    architecture = _architecture_for(capability)
    form, prefix = ("CUBIN", "sm") if architecture == capability else ("PTX", "compute")
    options = [f"--gpu-architecture={prefix}_{architecture}".encode(), b"--disable-warnings"]
    program = _compiler("CreateProgram", source.encode(), b"kernels.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status.value:
            log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise DeviceError(f"NVRTC failed with {status.name}: {log}")
        return _fetch(program, form)
    finally:
        _compiler("DestroyProgram", program)


class CudaDevice(StreamDevice):
    def __init__(self, handle: Any) -> None:
        def attribute(name: str) -> int:
            key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_call("DeviceGetAttribute", key, handle))

        name = _call("DeviceGetName", NAME_BYTES, handle).split(b"\0")[0].decode(errors="replace")
        versions = "CUDA {}.{}, NVRTC {}.{}".format(*_driver_version(), *_compiler("Version"))
        kind = DeviceKind.INTEGRATED_GPU if attribute("INTEGRATED") else DeviceKind.DISCRETE_GPU
        major, minor = (attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self._handle, self.capability = handle, 10 * major + minor
        fast_halves = self.capability >= 70 or self.capability in (53, 60, 62)
        super().__init__(describe(GpuBackend.CUDA, name, versions, kind), fast_halves)

    def start(self) -> None:
        _architecture_for(self.capability)
        self._context = _call("DevicePrimaryCtxRetain", self._handle)

    def call(self, name: str, *arguments: Any) -> Any:
        return _call(name, *arguments)

    @contextmanager
    def current(self) -> Iterator[None]:
        _call("CtxPushCurrent", self._context)
        try:
            yield
        finally:
            _call("CtxPopCurrent")

    def build(self, source: str) -> bytes:
        return build(source, self.capability)
