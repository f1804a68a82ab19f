"""The ROCm backend, which calls HIP and hiprtc through ctypes."""

import ctypes
import ctypes.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from delegate.backends.base import Device, describe
from delegate.backends.streams import StreamDevice
from delegate.errors import DeviceError
from delegate.gpu_backend import GpuBackend
from delegate.report import DeviceKind

INTEGRATED, NAME_BYTES = 16, 256
# hipGetDeviceProperties keeps ROCm 5's struct in later versions, for programs built then.
PROPERTIES_BYTES, ARCHITECTURE_OFFSET = 4096, 396

_POINTER = c_void_p
# By CUDA's name: HIP's name, then its parameters. A list holds the type of one that it fills.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "Init": ("hipInit", c_uint),
    "DriverGetVersion": ("hipDriverGetVersion", [c_int]),
    "DeviceGetCount": ("hipGetDeviceCount", [c_int]),
    "DeviceGetName": ("hipDeviceGetName", _POINTER, c_int, c_int),
    "DeviceGetAttribute": ("hipDeviceGetAttribute", [c_int], c_int, c_int),
    "DeviceGetProperties": ("hipGetDeviceProperties", _POINTER, c_int),
    "CtxGetDevice": ("hipGetDevice", [c_int]),
    "CtxSetDevice": ("hipSetDevice", c_int),
    "MemAlloc": ("hipMalloc", [_POINTER], c_size_t),
    "MemFree": ("hipFree", _POINTER),
    "MemHostAlloc": ("hipHostMalloc", [_POINTER], c_size_t, c_uint),
    "MemFreeHost": ("hipHostFree", _POINTER),
    "MemcpyHtoDAsync": ("hipMemcpyHtoDAsync", _POINTER, _POINTER, c_size_t, _POINTER),
    "MemcpyDtoHAsync": ("hipMemcpyDtoHAsync", _POINTER, _POINTER, c_size_t, _POINTER),
    "StreamCreate": ("hipStreamCreateWithFlags", [_POINTER], c_uint),
    "StreamDestroy": ("hipStreamDestroy", _POINTER),
    "StreamSynchronize": ("hipStreamSynchronize", _POINTER),
    "StreamBeginCapture": ("hipStreamBeginCapture", _POINTER, c_int),
    "StreamEndCapture": ("hipStreamEndCapture", _POINTER, [_POINTER]),
    "ModuleLoadData": ("hipModuleLoadData", [_POINTER], _POINTER),
    "ModuleUnload": ("hipModuleUnload", _POINTER),
    "ModuleGetFunction": ("hipModuleGetFunction", [_POINTER], _POINTER, c_char_p),
    "LaunchKernel": ("hipModuleLaunchKernel", _POINTER, *[c_uint] * 7, *[_POINTER] * 3),
    "GraphInstantiate": ("hipGraphInstantiateWithFlags", [_POINTER], _POINTER, c_uint64),
    "GraphLaunch": ("hipGraphLaunch", _POINTER, _POINTER),
    "GraphDestroy": ("hipGraphDestroy", _POINTER),
    "GraphExecDestroy": ("hipGraphExecDestroy", _POINTER),
}


@cache
def _library(name: str) -> ctypes.CDLL:
    installed = sorted(Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib").glob(f"lib{name}.so*"))
    path = str(installed[0]) if installed else ctypes.util.find_library(name)
    if path is None:
        raise DeviceError(f"lib{name} is not installed")
    return ctypes.CDLL(path)


def _call(name: str, *arguments: Any) -> Any:
    own_name, *types = FUNCTIONS[name]
    given, hip = iter(arguments), _library("amdhip64")
    values = [each[0]() if isinstance(each, list) else each(next(given)) for each in types]
    filled = [isinstance(each, list) for each in types]
    passed = [byref(value) if out else value for value, out in zip(values, filled, strict=True)]
    if status := getattr(hip, own_name)(*passed):
        hip.hipGetErrorString.restype = c_char_p
        raise DeviceError(f"{own_name} failed: {hip.hipGetErrorString(status).decode()}")
    return values[filled.index(True)].value if any(filled) else None


def find_devices() -> list[Device]:
    count = _call("DeviceGetCount")  # unlike hipInit, this says that there is no device
    if not count:
        raise DeviceError("the ROCm driver has no device")
    _call("Init", 0)
    return [RocmDevice(ordinal) for ordinal in range(count)]


def build(source: str, architecture: str) -> bytes:
    hiprtc, program = _library("hiprtc"), c_void_p()

    def fetch(what: str) -> bytes:
        size = c_size_t()
        getattr(hiprtc, f"hiprtcGet{what}Size")(program, byref(size))
        content = ctypes.create_string_buffer(size.value)
        getattr(hiprtc, f"hiprtcGet{what}")(program, content)
        return content.raw

    create = hiprtc.hiprtcCreateProgram
    if status := create(byref(program), source.encode(), b"kernels.hip", 0, None, None):
        raise DeviceError(f"hiprtcCreateProgram failed with error {status}")
    try:
        options = [f"--offload-arch={architecture}".encode(), b"-O3", b"-w"]
        if hiprtc.hiprtcCompileProgram(program, len(options), (c_char_p * len(options))(*options)):
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise DeviceError(f"hiprtc failed: {log}")
        return fetch("Code")
    finally:
        hiprtc.hiprtcDestroyProgram(byref(program))


class RocmDevice(StreamDevice):
    def __init__(self, ordinal: int) -> None:
        name, properties = map(ctypes.create_string_buffer, (NAME_BYTES, PROPERTIES_BYTES))
        _call("DeviceGetName", ctypes.addressof(name), NAME_BYTES, ordinal)
        _call("DeviceGetProperties", ctypes.addressof(properties), ordinal)
        self._ordinal = ordinal
        self._architecture = properties.raw[ARCHITECTURE_OFFSET:].split(b"\0")[0].decode()
        driver = f"HIP {_call('DriverGetVersion')}, {self._architecture}"
        integrated = _call("DeviceGetAttribute", INTEGRATED, ordinal)
        kind = DeviceKind.INTEGRATED_GPU if integrated else DeviceKind.DISCRETE_GPU
        super().__init__(
            describe(GpuBackend.ROCM, name.value.decode(errors="replace"), driver, kind)
        )

    def call(self, name: str, *arguments: Any) -> Any:
        return _call(name, *arguments)

    @contextmanager
    def current(self) -> Iterator[None]:
        before = _call("CtxGetDevice")
        _call("CtxSetDevice", self._ordinal)
        try:
            yield
        finally:
            _call("CtxSetDevice", before)

    def build(self, source: str) -> bytes:
        return build(source, self._architecture)
