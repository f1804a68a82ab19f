"""The parts of pyopencl that the OpenCL backend uses, under the same names."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from ctypes import create_string_buffer as byte_buffer
from types import SimpleNamespace
from typing import Any

import numpy as np

from delegate.backends import libraries

# Each function's result and arguments: pointer, int, unsigned, size and 64-bit field.
_TYPES = {"p": c_void_p, "i": c_int, "u": c_uint, "z": c_size_t, "f": c_uint64}
_SIGNATURES = """
    GetPlatformIDs:iupp GetPlatformInfo:ipuzpp GetDeviceIDs:ipfupp GetDeviceInfo:ipuzpp
    CreateContext:ppupppp CreateCommandQueue:pppfp CreateBuffer:ppfzpp CreateKernel:pppp
    CreateProgramWithSource:ppuppp CreateProgramWithBinary:ppuppppp BuildProgram:ipupppp
    GetProgramInfo:ipuzpp GetProgramBuildInfo:ippuzpp SetKernelArg:ipuzp
    EnqueueWriteBuffer:ippuzzpupp EnqueueReadBuffer:ippuzzpupp EnqueueNDRangeKernel:ippupppupp
    Flush:ip Finish:ip WaitForEvents:iup ReleaseContext:ip ReleaseCommandQueue:ip
    ReleaseMemObject:ip ReleaseProgram:ip ReleaseKernel:ip ReleaseEvent:ip
"""
_library = libraries.open_library(
    "DELEGATE_OPENCL_LIBRARY",
    libraries.OPENCL,
    {
        f"cl{name}": [_TYPES[letter] for letter in letters]
        for name, letters in (entry.split(":") for entry in _SIGNATURES.split())
    },
)

ALL_DEVICES, MAX_LISTED = 0xFFFFFFFF, 64
BINARY_SIZES, BINARIES, BUILD_LOG = 0x1165, 0x1166, 0x1183
ERROR_NAMES = {
    -1: "DEVICE_NOT_FOUND",
    -4: "MEM_OBJECT_ALLOCATION_FAILURE",
    -5: "OUT_OF_RESOURCES",
    -6: "OUT_OF_HOST_MEMORY",
    -11: "BUILD_PROGRAM_FAILURE",
    -54: "INVALID_WORK_GROUP_SIZE",
    -1001: "PLATFORM_NOT_FOUND_KHR",
}

device_type = SimpleNamespace(CPU=2, GPU=4)
mem_flags = SimpleNamespace(READ_WRITE=1, READ_ONLY=4, USE_HOST_PTR=8)


class Error(Exception):
    pass


class CompilerWarning(UserWarning):
    pass


def _check(name: str, status: int) -> None:
    if status:
        raise Error(f"cl{name} failed: {ERROR_NAMES.get(status, f'error {status}')}")


def _call(name: str, *arguments: Any) -> None:
    _check(name, getattr(_library, f"cl{name}")(*arguments))


def _create(name: str, *arguments: Any) -> int:
    status = c_int()
    handle: int = getattr(_library, f"clCreate{name}")(*arguments, byref(status))
    _check(f"Create{name}", status.value)
    return handle


def _info(kind: str, *arguments: int) -> bytes:
    size = c_size_t()
    _call(f"Get{kind}Info", *arguments, 0, None, byref(size))
    content = byte_buffer(size.value)
    _call(f"Get{kind}Info", *arguments, size, content, None)
    return content.raw


def _text(kind: str, *arguments: int) -> str:
    return _info(kind, *arguments).rstrip(b"\0").decode(errors="replace")


def _list(name: str, *arguments: int) -> list[int]:
    handles, count = (c_void_p * MAX_LISTED)(), c_uint()
    _call(name, *arguments, MAX_LISTED, handles, byref(count))
    return list(filter(None, handles[: count.value]))


class _Owned:
    def _own(self, kind: str, handle: int | None) -> None:
        self.handle = handle
        weakref.finalize(self, getattr(_library, f"clRelease{kind}"), handle).atexit = False


class Platform:
    def __init__(self, handle: int) -> None:
        self._handle, self.name = handle, _text("Platform", handle, 0x0902)
        self.version, self.vendor = (_text("Platform", handle, key) for key in (0x0901, 0x0903))

    def get_devices(self) -> list[Device]:
        return [Device(self, each) for each in _list("GetDeviceIDs", self._handle, ALL_DEVICES)]


def get_platforms() -> list[Platform]:
    return list(map(Platform, _list("GetPlatformIDs")))


class Device:
    def __init__(self, platform: Platform, handle: int) -> None:
        def number(key: int) -> int:
            return int.from_bytes(_info("Device", handle, key), "little")

        self.platform, self.int_ptr = platform, handle
        self.name = _text("Device", handle, 0x102B)
        self.driver_version, self.version = (_text("Device", handle, x) for x in (0x102D, 0x102F))
        self.type = number(0x1000)
        self.max_work_group_size, self.max_mem_alloc_size = number(0x1004), number(0x1010)
        self.local_mem_size, self.compiler_available = number(0x1023), number(0x1028)
        self.host_unified_memory = number(0x1035)
        self.extensions = _text("Device", handle, 0x1030)


class Context(_Owned):
    def __init__(self, devices: Sequence[Device]) -> None:
        self.device = devices[0].int_ptr
        self.devices = byref(c_void_p(self.device))
        self._own("Context", _create("Context", None, 1, self.devices, None, None))


class CommandQueue(_Owned):
    def __init__(self, context: Context) -> None:
        self._own("CommandQueue", _create("CommandQueue", context.handle, context.device, 0))

    def flush(self) -> None:
        _call("Flush", self.handle)

    def finish(self) -> None:
        _call("Finish", self.handle)


class Buffer(_Owned):
    def __init__(self, context: Context, flags: int, size: int = 0, hostbuf: Any = None) -> None:
        self._host = hostbuf
        memory = (size, None) if hostbuf is None else (hostbuf.nbytes, hostbuf.ctypes.data)
        self._own("MemObject", _create("Buffer", context.handle, flags, *memory))


class Program(_Owned):
    def __init__(self, context: Context, source: Any, binaries: Sequence[bytes] = ()) -> None:
        self._context, code = context, binaries[0] if binaries else source.encode()
        size, start = byref(c_size_t(len(code))), byref(c_char_p(code))
        if binaries:
            arguments = context.devices, size, start, None
            handle = _create("ProgramWithBinary", context.handle, 1, *arguments)
        else:
            handle = _create("ProgramWithSource", context.handle, 1, start, size)
        self._handle = handle
        self._own("Program", handle)

    def build(self, options: Sequence[str], cache_dir: bool) -> Program:
        context, flags = self._context, " ".join(options).encode()
        try:
            _call("BuildProgram", self.handle, 1, context.devices, flags, None, None)
        except Error as error:
            log = _text("ProgramBuild", self._handle, context.device, BUILD_LOG)
            raise Error(f"{error}: {log}") from None
        return self

    @property
    def binaries(self) -> list[bytes]:
        size = int.from_bytes(_info("Program", self._handle, BINARY_SIZES), "little")
        content = np.empty(size, np.uint8)
        _call(
            "GetProgramInfo", self.handle, BINARIES, 8, byref(c_void_p(content.ctypes.data)), None
        )
        return [content.tobytes()]


class Kernel(_Owned):
    def __init__(self, program: Program, name: str) -> None:
        self._own("Kernel", _create("Kernel", program.handle, name.encode()))

    def set_arg(self, position: int, value: Buffer | bytes) -> None:
        content = bytes(c_void_p(value.handle)) if isinstance(value, Buffer) else value
        _call("SetKernelArg", self.handle, position, len(content), content)


class Event(_Owned):
    def __init__(self, handle: c_void_p) -> None:
        self._own("Event", handle.value)

    def wait(self) -> None:
        _call("WaitForEvents", 1, byref(c_void_p(self.handle)))


def enqueue_copy(
    queue: CommandQueue,
    sink: Any,
    source: Any,
    dst_offset: int = 0,
    src_offset: int = 0,
    is_blocking: bool = True,
) -> Event:
    """Copies between the host and a buffer.

    Unless it blocks, the caller keeps the host's memory alive until the queue has finished.
    """
    upload = isinstance(sink, Buffer)
    buffer, host = (sink, source) if upload else (source, sink)
    data, event = np.frombuffer(host, np.uint8), c_void_p()
    span = dst_offset + src_offset, data.nbytes, data.ctypes.data
    name = "EnqueueWriteBuffer" if upload else "EnqueueReadBuffer"
    _call(name, queue.handle, buffer.handle, is_blocking, *span, 0, None, byref(event))
    return Event(event)


def enqueue_nd_range_kernel(
    queue: CommandQueue, kernel: Kernel, threads: tuple[int], group: tuple[int]
) -> None:
    sizes = byref(c_size_t(*threads)), byref(c_size_t(*group))
    _call("EnqueueNDRangeKernel", queue.handle, kernel.handle, 1, None, *sizes, 0, None, None)
