"""OpenCL, through pyopencl."""

import struct
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pyopencl as cl

from delegate.backends.base import Device, KernelDevice, Program, describe
from delegate.codegen.opencl import render_program
from delegate.codegen.target import CPU_DRIVER, GPU, Limits, Target
from delegate.errors import DeviceError
from delegate.gpu_backend import GpuBackend
from delegate.graph import Array
from delegate.lowering.plan import Plan
from delegate.memory import Layout

MAX_BINDINGS = 16  # well within the 256 bytes of arguments that every device takes
MAX_BUFFER_BYTES = 2**31 - 256  # kernels index with 32-bit integers

_build_lock = threading.Lock()  # the warnings filter is shared by all threads


def find_devices() -> list[Device]:
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise DeviceError(f"no OpenCL driver is installed ({error})") from error
    devices: list[Device] = []
    problems = []
    for platform in platforms:
        try:
            usable = [each for each in platform.get_devices() if each.compiler_available]
            devices += map(OpenClDevice, usable)
        except cl.Error as error:  # one broken driver must not hide the others
            problems.append(f"{platform.name}: {error}")
    if not devices:
        raise DeviceError(" ".join(["no OpenCL driver has a device", *problems]))
    return devices


@contextmanager
def _driver_errors() -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise DeviceError(str(error)) from error


class OpenClDevice(KernelDevice):
    def __init__(self, device: Any) -> None:
        on_cpu = bool(device.type & cl.device_type.CPU)
        limits = Limits(
            bindings=MAX_BINDINGS,
            buffer_bytes=min(device.max_mem_alloc_size, MAX_BUFFER_BYTES),
            group_size=device.max_work_group_size,
            lanes=16,
        )
        schedule = GPU
        if on_cpu:
            schedule = replace(CPU_DRIVER, lanes=max(device.native_vector_width_float, 4))
        driver = f"{device.platform.name} {device.driver_version}"
        info = describe(GpuBackend.OPENCL, device.name, driver, on_cpu)
        super().__init__(info, Target.fitting(schedule, limits))
        self._device = device
        self.context: Any = None

    def open(self) -> None:
        self.check_process()
        with _build_lock:
            self.context = self.context or cl.Context([self._device])

    def load(self, plan: Plan, layout: Layout) -> Program:
        self.check_process()
        with _driver_errors():
            return OpenClProgram(self, plan, layout)

    def build(self, source: str) -> Any:
        with _build_lock, warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            return cl.Program(self.context, source).build(["-w"])


class OpenClProgram(Program):
    def __init__(self, device: OpenClDevice, plan: Plan, layout: Layout) -> None:
        self._device = device
        self._queue = cl.CommandQueue(device.context)
        flags = cl.mem_flags.READ_WRITE
        buffers = [cl.Buffer(device.context, flags, size) for size in layout.buffer_sizes]
        places = {key: (buffers[at.buffer], at.offset) for key, at in layout.places.items()}
        for allocation, (buffer, offset) in places.items():
            if allocation.constant:
                cl.enqueue_copy(self._queue, buffer, allocation.constant, dst_offset=offset)
        self._buffers = buffers  # a kernel's arguments do not keep them alive
        self._inputs = [places[allocation] for allocation in plan.inputs]
        self._outputs = [places[allocation] for allocation in plan.outputs]

        source, names = render_program([launch.kernel for launch in plan.launches])
        program = device.build(source) if names else None
        self._launches = []
        for launch, name in zip(plan.launches, names, strict=True):
            # A kernel object for each launch keeps its arguments, so replaying sets none.
            function = cl.Kernel(program, name)
            arguments = []
            for buffer, offset in (places[allocation] for allocation in launch.allocations):
                arguments += [buffer, struct.pack("I", offset)]
            arguments += [struct.pack("i", number) for number in launch.arguments]
            for position, argument in enumerate(arguments):
                function.set_arg(position, argument)
            size = launch.kernel.group_size
            self._launches.append((function, (launch.kernel.groups * size,), (size,)))

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array] | None) -> None:
        self._device.check_process()
        queue, copies = self._queue, []  # dropping a copy's event would wait for it
        with _driver_errors():
            try:
                for data, (buffer, at) in zip(inputs, self._inputs, strict=True):
                    if data.size:
                        copy = cl.enqueue_copy(
                            queue, buffer, data, dst_offset=at, is_blocking=False
                        )
                        copies.append(copy)
                for launch in self._launches:
                    cl.enqueue_nd_range_kernel(queue, *launch)
                for data, (buffer, at) in zip(outputs or (), self._outputs, strict=False):
                    if data.size:
                        copy = cl.enqueue_copy(
                            queue, data, buffer, src_offset=at, is_blocking=False
                        )
                        copies.append(copy)
            finally:
                queue.finish()  # the driver must be done with the interpreter's memory
            for copy in copies:
                copy.wait()  # a failed launch shows only in the events that follow it

    def release(self) -> None:
        self._launches, self._inputs, self._outputs, self._buffers = [], [], [], []
