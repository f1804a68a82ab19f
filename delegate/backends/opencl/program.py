"""An executable on an OpenCL queue, with one launch for each step."""

import struct
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from delegate.backends.base import Uploads
from delegate.backends.opencl.driver import cl, driver_errors
from delegate.backends.submissions import GrowingProgram
from delegate.executable import Executable, Place, Step
from delegate.executable.weights import Blob
from delegate.graph import Array
from delegate.progress import counted
from delegate.sizes import ceil_div
from delegate.targets.quirks import Quirks
from delegate.targets.target import Target

VECTOR_ALIGNMENT = 64
# PoCL compiles a kernel again for this many threads, if its first launch had fewer.
WIDE_GRID = 1 << 16

_Launch = tuple[Any, tuple[int], tuple[int]]  # a kernel object, its threads and its group size


class OpenDevice(Protocol):
    context: Any
    quirks: Quirks
    target: Target
    uploads: Uploads

    def check_process(self) -> None: ...


class _Kernel:
    """A kernel object. It keeps its arguments, so replaying sets none, and resizing only some."""

    def __init__(self, program: Any, step: Step) -> None:
        self.handle = cl.Kernel(program, f"kernel{step.function}")
        ends = 2 * len(step.places)
        self._positions = [*range(1, ends, 2), *range(ends, ends + len(step.arguments))]
        self._numbers: dict[int, int] = {}  # by position

    def set_numbers(self, step: Step) -> None:
        numbers = [*(place.offset for place in step.places), *step.arguments]
        for position, number in zip(self._positions, numbers, strict=True):
            if self._numbers.get(position) != number:
                self._numbers.pop(position, None)  # Ctrl-C must not leave a false record
                self.handle.set_arg(position, struct.pack("i", number))
                self._numbers[position] = number


class OpenClProgram(GrowingProgram):
    def __init__(self, device: OpenDevice, executable: Executable, program: Any) -> None:
        super().__init__(executable, device.target)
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
        self._buffers = {i: shared.buffer for i, shared in self._weights.items()}
        self._hosts: list[Array | None] = [None] * executable.zero_copy_buffers
        self._program, self._is_resizable = program, executable.is_resizable
        # A kernel object keeps its function and its buffers' numbers, which are its key, for life.
        self._kernels = defaultdict[tuple[int, ...], list[_Kernel]](list)
        self._uses = defaultdict[int, list[tuple[Any, int]]](list)  # the arguments, by buffer
        self._take_sizes(executable)
        for place, content in executable.constants:
            if place.buffer in self._weights:
                continue
            cl.enqueue_copy(
                self._queue, self._buffers[place.buffer], content, dst_offset=place.offset
            )

    def resize(self, sized: Executable) -> None:
        self._device.check_process()
        with driver_errors():
            self._take_sizes(sized)

    def _take_sizes(self, sized: Executable) -> None:
        self._buffer_sizes = sized.buffer_sizes
        self._one_of_each = {step.function: i for i, step in enumerate(sized.steps)}
        self._fit(sized, borrowed={*range(sized.zero_copy_buffers), *self._weights})
        self._launches: list[_Launch] = []
        taken = Counter[tuple[int, ...]]()
        for step in sized.steps:
            key = step.function, *(place.buffer for place in step.places)
            if taken[key] == len(kernels := self._kernels[key]):
                kernels.append(self._new_kernel(step))
            kernel = kernels[taken[key]]
            taken[key] += 1
            kernel.set_numbers(step)
            threads = step.groups * step.group_size
            self._launches.append((kernel.handle, (threads,), (step.group_size,)))

    def _new_kernel(self, step: Step) -> _Kernel:
        kernel = _Kernel(self._program, step)
        for slot, place in enumerate(step.places):
            self._uses[place.buffer].append((kernel.handle, 2 * slot))
            if place.buffer in self._buffers:  # a zero-copy buffer has no memory until it runs
                kernel.handle.set_arg(2 * slot, self._buffers[place.buffer])
        return kernel

    def _reallocate(self, buffer: int, nbytes: int) -> None:
        self._buffers.pop(buffer, None)
        self._bind(buffer, cl.Buffer(self._device.context, cl.mem_flags.READ_WRITE, nbytes))

    def _bind(self, buffer: int, memory: Any) -> None:
        for kernel, position in self._uses[buffer]:
            kernel.set_arg(position, memory)
        self._buffers[buffer] = memory

    def _enqueue(self, launches: Sequence[_Launch]) -> None:
        period = self._device.quirks.opencl_flush_period
        for count, launch in enumerate((x for x in launches if x[1] != (0,)), 1):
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
                self._enqueue(self._launches[steps.start : steps.stop])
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
        for step in counted(self._one_of_each.values(), "warming up kernel"):
            kernel, threads, group = self._launches[step]
            if self._is_resizable:  # the threads that its arguments do not ask for return at once
                threads = (ceil_div(WIDE_GRID, group[0]) * group[0],)
            with driver_errors():
                self._enqueue([(kernel, threads, group)])
                self._queue.finish()

    def _wrap(self, bindings: list[tuple[Array, Place]]) -> None:
        """Puts each zero-copy buffer in the memory of the first array that is bound to it.

        If there is none, as for an empty tensor, or kernels cannot use it, the buffer gets its own.
        """
        firsts = {place.buffer: array for array, place in reversed(bindings)}
        for buffer, wrapped in enumerate(self._hosts):
            array = firsts.get(buffer)
            if array is not None and array is wrapped:
                continue
            self._hosts[buffer] = None
            if array is None or array.ctypes.data % VECTOR_ALIGNMENT or not array.flags.writeable:
                self._reserve(buffer, self._buffer_sizes[buffer])
                continue
            self._capacities.pop(buffer, None)  # any memory of its own is freed
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
            host = np.frombuffer(array, np.uint8)
            self._bind(buffer, cl.Buffer(self._device.context, flags, hostbuf=host))
            self._hosts[buffer] = array

    def release(self) -> None:
        self._launches, self._buffers, self._hosts, self._weights = [], {}, [], {}
        self._kernels.clear()
        self._uses.clear()
        self._program = None
