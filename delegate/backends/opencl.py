"""OpenCL, through pyopencl or our stand-in for it."""

import struct
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from delegate.backends import bindings, old_pocl
from delegate.backends.base import (
    MAX_BINDINGS,
    MAX_BUFFER_BYTES,
    Device,
    KernelDevice,
    Program,
    describe,
)
from delegate.codegen.kernel import Kernel
from delegate.codegen.opencl import render_program
from delegate.codegen.target import GPU, IntegerProducts, Limits, Target, processor_schedule
from delegate.errors import DeviceError
from delegate.executable import Blob, Executable
from delegate.gpu_backend import GpuBackend
from delegate.graph import Array
from delegate.memory import Place
from delegate.report import DeviceKind

cl = bindings.choose("pyopencl", "opencl", "DELEGATE_OPENCL_LIBRARY")

PRIVATE_BYTES = 1 << 16
VECTOR_ALIGNMENT = 64
# A driver may compile for an older processor than the one it describes, so its compiler is asked.
MACROS = ("__clang__", "__x86_64__", "__aarch64__", "__AVX2__", "__AVX512BW__")
PROBE = "__kernel void probe() {}\n" + "".join(
    f"#ifdef {macro}\n__kernel void has{macro}() {{}}\n#endif\n" for macro in MACROS
)

_build_lock = threading.RLock()  # the warnings filter is shared by all threads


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
        self._device, self._on_cpu = device, bool(device.type & cl.device_type.CPU)
        driver = f"{device.platform.name} {device.driver_version}"
        self.shares_host_memory = bool(device.host_unified_memory)
        kind = DeviceKind.INTEGRATED_GPU if self.shares_host_memory else DeviceKind.DISCRETE_GPU
        if not device.type & cl.device_type.GPU:
            kind = DeviceKind.CPU if self._on_cpu else DeviceKind.OTHER
        super().__init__(describe(GpuBackend.OPENCL, device.name, driver, kind))
        # PoCL has a cache of its own, and takes seconds to produce a binary.
        self.keeps_binaries = device.platform.name != "Portable Computing Language"
        self.context: Any = None
        self._for_processor = False

    def start(self) -> None:
        with _driver_errors():
            self.context = cl.Context([self._device])
            self.target = self._choose_target()

    def _choose_target(self) -> Target:
        device = self._device
        limits = Limits(
            bindings=MAX_BINDINGS,
            buffer_bytes=min(device.max_mem_alloc_size, MAX_BUFFER_BYTES),
            group_size=device.max_work_group_size,
            lanes=16,
            shared_bytes=device.local_mem_size,
        )
        if not self._on_cpu:
            return Target.fitting(GPU, limits)
        try:
            probe = self._build(PROBE)
        except cl.Error as error:
            if old_pocl.SYMPTOM not in str(error):
                raise
            old_pocl.name_processor(device.int_ptr)
            probe = self._build(PROBE)
        names = probe.kernel_names.split(";")
        clang, x86, arm, avx2, avx512 = (f"has{macro}" in names for macro in MACROS)
        self._for_processor = clang and (x86 or arm)
        lanes, registers = (16, 32) if avx512 else (8 if avx2 else 4, 32 if arm else 16)
        products = IntegerProducts.PAIRS if clang and x86 else IntegerProducts.PLAIN
        limits = replace(
            limits, lanes=lanes, private_bytes=PRIVATE_BYTES, integer_products=products
        )
        return Target(limits, processor_schedule(lanes, registers, device.max_compute_units))

    def compile(self, kernels: Sequence[Kernel]) -> tuple[list[Blob], list[int]]:
        self.check_process()
        source, functions = render_program(kernels, self._for_processor)
        if not (self.keeps_binaries and kernels):
            return [source.encode(), b""], functions
        with _driver_errors():
            return [source.encode(), bytes(self._build(source).binaries[0])], functions

    def load(self, executable: Executable, threads: int) -> Program:
        self.check_process()
        source, binary = map(bytes, executable.code)
        with _driver_errors():
            program = self._build(binary or source.decode()) if executable.steps else None
            return OpenClProgram(self, executable, program)

    def _build(self, code: str | bytes) -> Any:
        content = (code,) if isinstance(code, str) else ([self._device], [code])
        with _build_lock, warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            return cl.Program(self.context, *content).build(["-w"], cache_dir=False)


class OpenClProgram(Program):
    def __init__(self, device: OpenClDevice, executable: Executable, program: Any) -> None:
        super().__init__(executable)
        self._device, self._queue = device, cl.CommandQueue(device.context)
        # A kernel's arguments do not keep its buffers alive.
        self._buffers = [
            cl.Buffer(device.context, cl.mem_flags.READ_WRITE, size)
            if i >= executable.lent
            else None
            for i, size in enumerate(executable.buffer_sizes)
        ]
        for place, content in executable.constants:
            cl.enqueue_copy(
                self._queue, self._buffers[place.buffer], content, dst_offset=place.offset
            )
        self._lenders: list[Array | None] = [None] * executable.lent
        self._lent_uses: list[list[tuple[Any, int]]] = [[] for _ in self._lenders]
        self._launches = []
        self._one_of_each = {x.function: i for i, x in enumerate(executable.steps)}.values()
        for step in executable.steps:
            # A kernel object for each launch keeps its arguments, so replaying sets none.
            function = cl.Kernel(program, f"kernel{step.function}")
            for slot, place in enumerate(step.places):
                if place.buffer < executable.lent:
                    self._lent_uses[place.buffer].append((function, 2 * slot))
                else:
                    function.set_arg(2 * slot, self._buffers[place.buffer])
                function.set_arg(2 * slot + 1, struct.pack("I", place.offset))
            for position, number in enumerate(step.arguments, 2 * len(step.places)):
                function.set_arg(position, struct.pack("i", number))
            self._launches.append((function, (step.groups * step.group_size,), (step.group_size,)))

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], steps: range) -> None:
        self._device.check_process()
        sources = [pair for pair in zip(inputs, self.inputs, strict=False) if pair[0].size]
        sinks = [pair for pair in zip(outputs, self.outputs, strict=False) if pair[0].size]
        queue, events = self._queue, []  # dropping a copy's event would wait for it
        with _driver_errors():
            self._borrow(sources + sinks)
            try:
                # A driver skips a copy between a lent buffer and its own host memory.
                for data, (buffer, at, _) in sources:
                    memory = self._buffers[buffer]
                    events.append(
                        cl.enqueue_copy(queue, memory, data, dst_offset=at, is_blocking=False)
                    )
                for launch in self._launches[steps.start : steps.stop]:
                    cl.enqueue_nd_range_kernel(queue, *launch)
                for data, (buffer, at, _) in sinks:
                    memory = self._buffers[buffer]
                    events.append(
                        cl.enqueue_copy(queue, data, memory, src_offset=at, is_blocking=False)
                    )
            finally:
                queue.finish()  # the driver must be done with the interpreter's memory
            for event in events:
                event.wait()  # a failed launch shows only in the events that follow it

    def warm_up(self) -> None:
        """One launch at a time, to heed Ctrl-C: PoCL compiles each kernel at its first."""
        self.run(*self.blank_ends(), range(0))  # lent buffers need memory
        for step in self._one_of_each:
            with _driver_errors():
                cl.enqueue_nd_range_kernel(self._queue, *self._launches[step])
                self._queue.finish()

    def _borrow(self, ends: list[tuple[Array, Place]]) -> None:
        """Puts each lent buffer in the memory of the first array that is copied to or from it."""
        firsts = {place.buffer: array for array, place in reversed(ends)}
        for buffer, lender in enumerate(self._lenders):
            if (array := firsts[buffer]) is not lender:
                flags, context = cl.mem_flags.READ_WRITE, self._device.context
                if array.ctypes.data % VECTOR_ALIGNMENT or not array.flags.writeable:
                    memory = cl.Buffer(context, flags, array.nbytes)
                else:
                    host = np.frombuffer(array, np.uint8)
                    memory = cl.Buffer(context, flags | cl.mem_flags.USE_HOST_PTR, hostbuf=host)
                for function, position in self._lent_uses[buffer]:
                    function.set_arg(position, memory)
                self._buffers[buffer], self._lenders[buffer] = memory, array

    def release(self) -> None:
        self._launches, self._lent_uses, self._buffers, self._lenders = [], [], [], []
