"""An executable on an OpenCL queue, with one launch for each step."""

import struct
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from delegate.backends.base import Program, Uploads
from delegate.backends.opencl.driver import cl, driver_errors
from delegate.executable import Executable, Place
from delegate.executable.weights import Blob
from delegate.graph import Array
from delegate.progress import counted
from delegate.targets.quirks import Quirks

VECTOR_ALIGNMENT = 64


class OpenDevice(Protocol):
    context: Any
    quirks: Quirks
    uploads: Uploads

    def check_process(self) -> None: ...


class OpenClProgram(Program):
    def __init__(self, device: OpenDevice, executable: Executable, program: Any) -> None:
        super().__init__(executable)
        self._device, self._queue = device, cl.CommandQueue(device.context)
        flags, context = cl.mem_flags, device.context

        def upload(content: Blob) -> Any:
            buffer = cl.Buffer(context, flags.READ_ONLY, len(content))
            cl.enqueue_copy(self._queue, buffer, content)
            self._queue.finish()  # other queues will read it
            return buffer

        # A buffer is freed with its last reference.
        self._weights = device.uploads.of(executable, upload, lambda buffer: None)
        # A kernel's arguments do not keep its buffers alive.
        self._buffers: list[Any] = [None] * executable.zero_copy_buffers
        for i, size in list(enumerate(executable.buffer_sizes))[executable.zero_copy_buffers :]:
            shared = self._weights.get(i)
            self._buffers.append(
                shared.buffer if shared else cl.Buffer(context, flags.READ_WRITE, size)
            )
        for place, content in executable.constants:
            if place.buffer in self._weights:
                continue
            cl.enqueue_copy(
                self._queue, self._buffers[place.buffer], content, dst_offset=place.offset
            )
        self._hosts: list[Array | None] = [None] * executable.zero_copy_buffers
        self._zero_copy_uses: list[list[tuple[Any, int]]] = [[] for _ in self._hosts]
        self._launches: list[Any] = []
        self._prepare_launches(executable, program)

    def _prepare_launches(self, executable: Executable, program: Any) -> None:
        self._one_of_each = [*{x.function: i for i, x in enumerate(executable.steps)}.values()]
        for step in executable.steps:
            # A kernel object for each launch keeps its arguments, so replaying sets none.
            function = cl.Kernel(program, f"kernel{step.function}")
            for slot, place in enumerate(step.places):
                self._bind(function, 2 * slot, place.buffer)
                function.set_arg(2 * slot + 1, struct.pack("I", place.offset))
            for position, number in enumerate(step.arguments, 2 * len(step.places)):
                function.set_arg(position, struct.pack("i", number))
            self._launches.append((function, (step.groups * step.group_size,), (step.group_size,)))

    def _bind(self, function: Any, position: int, buffer: int) -> None:
        if buffer < len(self._hosts):
            self._zero_copy_uses[buffer].append((function, position))
        else:
            function.set_arg(position, self._buffers[buffer])

    def _enqueue(self, steps: range) -> None:
        period = self._device.quirks.opencl_flush_period
        for count, launch in enumerate(self._launches[steps.start : steps.stop], 1):
            cl.enqueue_nd_range_kernel(self._queue, *launch)
            if period and count % period == 0:
                self._queue.flush()

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], steps: range) -> None:
        self._device.check_process()
        sources = [pair for pair in zip(inputs, self.inputs, strict=False) if pair[0].size]
        sinks = [pair for pair in zip(outputs, self.outputs, strict=False) if pair[0].size]
        queue, events = self._queue, []  # dropping a copy's event would wait for it
        with driver_errors():
            self._wrap(sources + sinks)
            try:
                # A driver skips a copy between a zero-copy buffer and its own host memory.
                for data, (buffer, at, _) in sources:
                    memory = self._buffers[buffer]
                    events.append(
                        cl.enqueue_copy(queue, memory, data, dst_offset=at, is_blocking=False)
                    )
                self._enqueue(steps)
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
        """Launches each kernel by itself, to heed Ctrl-C: PoCL compiles one at its first launch."""
        self.run(*self.blank_arrays(), range(0))  # zero-copy buffers need memory
        for step in counted(self._one_of_each, "warming up kernel"):
            with driver_errors():
                self._enqueue(range(step, step + 1))
                self._queue.finish()

    def _wrap(self, bindings: list[tuple[Array, Place]]) -> None:
        """Puts each zero-copy buffer in the memory of the first array that is bound to it."""
        firsts = {place.buffer: array for array, place in reversed(bindings)}
        for buffer, host_array in enumerate(self._hosts):
            if (array := firsts[buffer]) is not host_array:
                flags, context = cl.mem_flags.READ_WRITE, self._device.context
                if array.ctypes.data % VECTOR_ALIGNMENT or not array.flags.writeable:
                    memory = cl.Buffer(context, flags, array.nbytes)
                else:
                    host = np.frombuffer(array, np.uint8)
                    memory = cl.Buffer(context, flags | cl.mem_flags.USE_HOST_PTR, hostbuf=host)
                for function, position in self._zero_copy_uses[buffer]:
                    function.set_arg(position, memory)
                self._buffers[buffer], self._hosts[buffer] = memory, array

    def release(self) -> None:
        self._launches, self._zero_copy_uses, self._buffers, self._hosts = [], [], [], []
        self._weights = {}
