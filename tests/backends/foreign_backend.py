"""A whole backend as another package would write it, from docs/extending.md alone.

It runs on the first OpenCL device through pyopencl, and uses none of our own OpenCL backend.
"""

import numpy as np
import pyopencl as cl

from delegate import Backend, DeviceKind
from delegate.extension import GPU, KernelDevice, Limits, Program, Target, describe, render_opencl


class Foreign(Backend):
    def find_devices(self):
        return [ForeignDevice(describe(self.name, "Chip 1", "driver 2.0", DeviceKind.NPU))]


class ForeignDevice(KernelDevice):
    def start(self):
        self.context = cl.Context(cl.get_platforms()[0].get_devices()[:1])
        self.target = Target.fitting(GPU, Limits())

    def compile(self, kernels):
        source, functions = render_opencl(kernels)
        return [source.encode()], functions

    def load(self, executable, threads):
        self.check_process()
        return ForeignProgram(executable, self.context)


class ForeignProgram(Program):
    def __init__(self, executable, context):
        super().__init__(executable)
        self._executable, self._queue = executable, cl.CommandQueue(context)
        self._buffers = []
        for size in executable.buffer_sizes:
            self._buffers.append(cl.Buffer(context, cl.mem_flags.READ_WRITE, size))
            # Nothing promises that new memory holds zeros.
            cl.enqueue_copy(self._queue, self._buffers[-1], np.full(size, 0x7E, np.uint8))
        for place, content in executable.constants:
            self._write(place, content)
        (source,) = executable.code
        built = cl.Program(context, bytes(source).decode()).build(["-w"], cache_dir=False)
        self._kernels = [self._bound(built, step) for step in executable.steps]

    def _bound(self, built, step):
        kernel = cl.Kernel(built, f"kernel{step.function}")
        places = [(self._buffers[each.buffer], np.uint32(each.offset)) for each in step.places]
        kernel.set_args(*(each for pair in places for each in pair), *map(np.int32, step.arguments))
        return kernel

    def _write(self, place, data):
        cl.enqueue_copy(self._queue, self._buffers[place.buffer], data, dst_offset=place.offset)

    def run(self, inputs, outputs, steps):
        for data, place in zip(inputs, self._executable.inputs, strict=False):
            if data.size:
                self._write(place, data)
        for number in steps:
            step = self._executable.steps[number]
            sizes = (step.groups * step.group_size,), (step.group_size,)
            cl.enqueue_nd_range_kernel(self._queue, self._kernels[number], *sizes)
        for data, place in zip(outputs, self._executable.outputs, strict=False):
            if data.size:
                buffer = self._buffers[place.buffer]
                cl.enqueue_copy(self._queue, data, buffer, src_offset=place.offset)
        self._queue.finish()

    def release(self):
        self._kernels, self._buffers = [], []
