"""CUDA, through NVIDIA's bindings for the driver API and NVRTC."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver, nvrtc

from delegate.backends.base import Device, describe
from delegate.backends.streams.device import StreamDevice
from delegate.errors import DeviceError
from delegate.gpu_backend import GpuBackend
from delegate.report import DeviceKind

NAME_BYTES = 256


def find_devices() -> list[Device]:
    _call("Init", 0)
    if count := _call("DeviceGetCount"):
        return [CudaDevice(_call("DeviceGet", ordinal)) for ordinal in range(count)]
    raise DeviceError("the CUDA driver has no device")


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
    """Machine code if NVRTC knows the GPU. For a newer one, PTX that the driver finishes."""
    known = [each for each in _compiler("GetSupportedArchs") if each <= capability]
    if not known:
        raise DeviceError(f"this NVRTC is too new for compute capability {capability / 10}")
    form, prefix = ("CUBIN", "sm") if capability in known else ("PTX", "compute")
    options = [f"--gpu-architecture={prefix}_{max(known)}".encode(), b"--disable-warnings"]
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
        version, (major, minor) = _call("DriverGetVersion"), _compiler("Version")
        versions = f"CUDA {version // 1000}.{version % 1000 // 10}, NVRTC {major}.{minor}"
        kind = DeviceKind.INTEGRATED_GPU if attribute("INTEGRATED") else DeviceKind.DISCRETE_GPU
        super().__init__(describe(GpuBackend.CUDA, name, versions, kind))
        major, minor = (attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self._handle, self._capability = handle, 10 * major + minor

    def start(self) -> None:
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
        return build(source, self._capability)
