"""What CUDA and ROCm share: C++ kernels on a stream, with a partition replayed as one graph."""

import ctypes
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from delegate.backends.base import KernelDevice, Program, Upload
from delegate.backends.submissions import GrowingProgram
from delegate.errors import DeviceError
from delegate.executable import Executable, Step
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
    resizes = True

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


class _Launch(NamedTuple):
    function: Any
    groups: int
    group_size: int
    parameters: int  # the address of a pointer to each


class StreamProgram(GrowingProgram):
    def __init__(self, device: StreamDevice, executable: Executable) -> None:
        super().__init__(executable, device.target)
        self._device, self._owned = device, ExitStack()
        # These own what a resize may replace: the graph, and each buffer.
        self._recording, self._allocations = ExitStack(), defaultdict[int, ExitStack](ExitStack)
        self._weights: dict[int, Upload] = {}
        self._mapped: set[int] = set()
        with self.released_on_failure():
            self._stream = self._create(self._owned, "StreamCreate", "StreamDestroy", NON_BLOCKING)
            self._weights = device.uploads.of(executable, self._upload_weights, device.free)
            self._buffers = {i: int(shared.buffer) for i, shared in self._weights.items()}
            self._functions = self._load_functions(executable)
            self._take_sizes(executable)
            for place, content in executable.constants:
                if place.buffer in self._weights:
                    continue
                data = np.frombuffer(content, np.uint8)
                self._upload(data, self._buffers[place.buffer] + place.offset)
            device.call("StreamSynchronize", self._stream)
            self._record()

    def resize(self, sized: Executable) -> None:
        self._device.check_process()
        with self._device.current():
            self._take_sizes(sized)

    def _take_sizes(self, sized: Executable) -> None:
        self._graph: Any = None
        self._has_run = False  # as a whole, at these sizes
        self._recording.close()
        self._only_written = _only_written(sized)
        self._fit(sized, borrowed=self._weights)
        self._prepare_launches(sized.steps)

    def _reallocate(self, buffer: int, nbytes: int) -> None:
        (owner := self._allocations[buffer]).close()
        if buffer in self._only_written:
            self._mapped.add(buffer)
            address = self._create(owner, "MemHostAlloc", "MemFreeHost", nbytes, DEVICE_MAPPED)
        else:
            self._mapped.discard(buffer)
            address = self._create(owner, "MemAlloc", "MemFree", nbytes)
        self._buffers[buffer] = int(address)

    def _upload_weights(self, content: Blob) -> Any:
        address = self._device.call("MemAlloc", len(content))
        with ExitStack() as on_failure:
            on_failure.callback(self._device.free, address)
            self._upload(np.frombuffer(content, np.uint8), int(address))
            self._device.call("StreamSynchronize", self._stream)  # other streams will read it
            on_failure.pop_all()
        return address

    def _create(self, owner: ExitStack, make: str, destroy: str, *arguments: Any) -> Any:
        handle = self._device.call(make, *arguments)
        owner.callback(self._device.call, destroy, handle)
        return handle

    def _load_functions(self, executable: Executable) -> dict[int, Any]:
        if not executable.steps:
            return {}
        if not (image := executable.driver_binary):
            image = self.driver_binary = self._device.build(bytes(executable.code[0]).decode())
        self._image = np.frombuffer(bytes(image) + b"\0", np.uint8)
        start = self._image.ctypes.data
        module = self._create(self._owned, "ModuleLoadData", "ModuleUnload", start)
        return {
            number: self._device.call("ModuleGetFunction", module, f"kernel{number}".encode())
            for number in {step.function for step in executable.steps}
        }

    def _prepare_launches(self, steps: Sequence[Step]) -> None:
        # Each parameter has a word. Words are little-endian, so an int is at the start of its own.
        numbers, firsts = list[int](), []
        for step in steps:
            firsts.append(len(numbers))
            numbers += [self._buffers[buffer] + offset for buffer, offset, _ in step.places]
            numbers += step.arguments
        words = np.array(numbers, np.int64)
        pointers = words.ctypes.data + words.itemsize * np.arange(words.size, dtype=np.uintp)
        self._parameters = words, pointers  # launches hold only their addresses
        self._launches: list[_Launch] = []
        start = pointers.ctypes.data
        for step, first in zip(steps, firsts, strict=True):
            parameters = start + first * pointers.itemsize
            function = self._functions[step.function]
            self._launches.append(_Launch(function, step.groups, step.group_size, parameters))

    def _record(self) -> None:
        if not any(launch.groups for launch in self._launches):
            return
        owner, stream = self._recording, self._stream
        self._device.call("StreamBeginCapture", stream, RELAXED_CAPTURE)
        try:
            self._launch(self._launches)
        finally:
            graph = self._create(owner, "StreamEndCapture", "GraphDestroy", stream)
        self._graph = self._create(owner, "GraphInstantiate", "GraphExecDestroy", graph, 0)

    def _launch(self, launches: Sequence[_Launch]) -> None:
        for function, groups, group_size, parameters in launches:
            if groups:
                shape = groups, 1, 1, group_size, 1, 1
                self._device.call("LaunchKernel", function, *shape, 0, self._stream, parameters, 0)

    def _launch_all(self) -> None:
        """Recording costs more than launching, so it waits until the same sizes run again."""
        if self._graph is None and self._has_run:
            self._record()
        self._has_run = True
        if self._graph is None:
            self._launch(self._launches)
        else:
            self._device.call("GraphLaunch", self._graph, self._stream)

    def warm_up(self) -> None:
        """Launches even the steps with no threads, as a driver may load each kernel lazily."""
        self._device.check_process()
        with self._device.current():
            self._launch([x._replace(groups=1) for x in self._launches if not x.groups])
        super().warm_up()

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
                if len(steps) == self.step_count:
                    self._launch_all()
                else:
                    self._launch(self._launches[steps.start : steps.stop])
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
            with self._device.current(), self._owned:
                for owner in (*self._allocations.values(), self._recording):
                    self._owned.push(owner)
        self._weights = {}
