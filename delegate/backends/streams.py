"""What CUDA and ROCm share: C++ kernels on a stream, with a partition replayed as one graph."""

import ctypes
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from delegate.backends.base import KernelDevice, Program, Upload
from delegate.errors import DeviceError
from delegate.executable import Executable
from delegate.executable.weights import Blob
from delegate.gpu_backend import GpuBackend
from delegate.graph import Array
from delegate.report import DeviceInfo, DeviceKind
from delegate.targets.gpu import target_of
from delegate.targets.target import (
    MAX_BINDINGS,
    MAX_BUFFER_BYTES,
    GpuApi,
    IntegerProducts,
    Limits,
    Target,
)

NON_BLOCKING = 1  # the stream does not wait for the user's own work on the default one
RELAXED_CAPTURE = 2  # the garbage collector may free memory while a graph is being recorded
DEVICE_MAPPED = 2  # of host memory, which kernels then reach at the same address
LIMITS = Limits(
    MAX_BINDINGS,
    MAX_BUFFER_BYTES,
    group_size=256,
    groups_per_axis=2**31 - 1,
    integer_products=IntegerProducts.SDOT,
    subgroup=32,
)


def stream_target(info: DeviceInfo, half_arithmetic: bool = True) -> Target:
    """The target for a device, whose API tells its vendor where its name may not."""
    is_cuda = info.backend is GpuBackend.CUDA
    vendor = "NVIDIA" if is_cuda else f"AMD {info.driver}"  # which tells the generation
    api = GpuApi(GpuBackend.CUDA if is_cuda else GpuBackend.ROCM)
    offered = replace(LIMITS, half_arithmetic=half_arithmetic)
    return target_of(replace(info, name=vendor), api, offered)


class StreamDevice(KernelDevice, ABC):
    def __init__(self, info: DeviceInfo, half_arithmetic: bool = True) -> None:
        super().__init__(info)
        self.target = stream_target(info, half_arithmetic)
        self.shares_host_memory = info.kind is DeviceKind.INTEGRATED_GPU

    @abstractmethod
    def call(self, name: str, *arguments: Any) -> Any:
        """Calls the driver function that CUDA names `cu<name>`, and returns what it produces."""

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Directs this thread's calls to the device, and then back to where they went before."""

    @abstractmethod
    def build(self, source: str) -> bytes:
        """Compiles source into the image that ModuleLoadData takes."""

    def load(self, executable: Executable, threads: int) -> Program:
        self.check_process()
        self.check_platform(executable)
        with self.current():
            return StreamProgram(self, executable)

    def free(self, address: Any) -> None:
        with suppress(DeviceError):  # a lost device has nothing left to free
            self.check_process()
            with self.current():
                self.call("MemFree", address)


def _only_written(executable: Executable) -> set[int]:
    """The outputs' buffers that no launch reads, which can stay in the host's memory.

    A Jetson's GPU does not cache that memory, and even one launch may load an element many times.
    """
    uses = Counter(place.buffer for step in executable.steps for place in step.places)
    outputs = set(range(executable.zero_copy_buffers)) - {
        place.buffer for place in executable.inputs
    }
    return {buffer for buffer in outputs if uses[buffer] <= 1}


class StreamProgram(Program):
    def __init__(self, device: StreamDevice, executable: Executable) -> None:
        super().__init__(executable)
        self._device, self._owned = device, ExitStack()
        self._weights: dict[int, Upload] = {}
        with self.released_on_failure():
            self._stream = self._create("StreamCreate", "StreamDestroy", NON_BLOCKING)
            self._weights = shared = device.uploads.of(
                executable, self._upload_weights, device.free
            )
            self._mapped = _only_written(executable)
            self._buffers = [
                int(shared[i].buffer if i in shared else self._allocate(i, size))
                for i, size in enumerate(executable.buffer_sizes)
            ]
            for place, content in executable.constants:
                if place.buffer in self._weights:
                    continue
                data = np.frombuffer(content, np.uint8)
                self._upload(data, self._buffers[place.buffer] + place.offset)
            device.call("StreamSynchronize", self._stream)
            self._launches = self._prepare_launches(executable)
            self._graph = self._record() if self._launches else None

    def _allocate(self, buffer: int, size: int) -> Any:
        if buffer in self._mapped:
            return self._create("MemHostAlloc", "MemFreeHost", size, DEVICE_MAPPED)
        return self._create("MemAlloc", "MemFree", size)

    def _upload_weights(self, content: Blob) -> Any:
        address = self._device.call("MemAlloc", len(content))
        with ExitStack() as on_failure:
            on_failure.callback(self._device.free, address)
            self._upload(np.frombuffer(content, np.uint8), int(address))
            self._device.call("StreamSynchronize", self._stream)  # other streams will read it
            on_failure.pop_all()
        return address

    def _create(self, make: str, destroy: str, *arguments: Any) -> Any:
        handle = self._device.call(make, *arguments)
        self._owned.callback(self._device.call, destroy, handle)
        return handle

    def _prepare_launches(self, executable: Executable) -> list[tuple[Any, ...]]:
        if not executable.steps:
            return []
        if not (image := executable.driver_binary):
            image = self.driver_binary = self._device.build(bytes(executable.code[0]).decode())
        self._image = np.frombuffer(bytes(image) + b"\0", np.uint8)
        module = self._create("ModuleLoadData", "ModuleUnload", self._image.ctypes.data)
        launches, self._parameters = [], []
        for step in executable.steps:
            name = f"kernel{step.function}".encode()
            function = self._device.call("ModuleGetFunction", module, name)
            values: list[Any] = [ctypes.c_uint64(self._buffers[b] + at) for b, at, _ in step.places]
            values += map(ctypes.c_int, step.arguments)
            pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            self._parameters.append((values, pointers))  # launches hold only their addresses
            shape = step.groups, 1, 1, step.group_size, 1, 1
            launches.append((function, *shape, 0, self._stream, ctypes.addressof(pointers), 0))
        return launches

    def _record(self) -> Any:
        self._device.call("StreamBeginCapture", self._stream, RELAXED_CAPTURE)
        try:
            self._launch(range(self.step_count))
        finally:
            graph = self._create("StreamEndCapture", "GraphDestroy", self._stream)
        return self._create("GraphInstantiate", "GraphExecDestroy", graph, 0)

    def _launch(self, steps: range) -> None:
        for launch in self._launches[steps.start : steps.stop]:
            self._device.call("LaunchKernel", *launch)

    def _upload(self, data: Array, address: int) -> None:
        self._device.call("MemcpyHtoDAsync", address, data.ctypes.data, data.nbytes, self._stream)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], steps: range) -> None:
        device, stream = self._device, self._stream
        device.check_process()
        with device.current():
            try:
                for data, (buffer, offset, _) in zip(inputs, self.inputs, strict=False):
                    if data.size:
                        self._upload(data, self._buffers[buffer] + offset)
                if self._graph is not None and len(steps) == self.step_count:
                    device.call("GraphLaunch", self._graph, stream)
                else:
                    self._launch(steps)
                for data, (buffer, offset, _) in zip(outputs, self.outputs, strict=False):
                    if data.size and buffer not in self._mapped:
                        source = self._buffers[buffer] + offset
                        device.call(
                            "MemcpyDtoHAsync", data.ctypes.data, source, data.nbytes, stream
                        )
            finally:
                device.call("StreamSynchronize", stream)  # it must be done with the host's memory
        for data, place in zip(outputs, self.outputs, strict=False):
            if data.size and place.buffer in self._mapped:
                ctypes.memmove(data.ctypes.data, self._buffers[place.buffer], data.nbytes)

    def release(self) -> None:
        with suppress(DeviceError):  # a lost device has nothing left to free
            self._device.check_process()
            with self._device.current():
                self._owned.close()
        self._weights = {}
