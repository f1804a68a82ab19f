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
    resizes = True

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
        self._context, self._queue, self._buffers = context, cl.CommandQueue(context), {}
        (source,) = executable.code
        self._built = cl.Program(context, bytes(source).decode()).build(["-w"], cache_dir=False)
        self.resize(executable)
        for place, content in executable.constants:
            self._write(place, content)

    def resize(self, sized):
        for at, size in enumerate(sized.buffer_sizes):
            if at not in self._buffers or self._buffers[at].size < size:
                self._buffers[at] = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
                # Nothing promises that new memory holds zeros.
                cl.enqueue_copy(self._queue, self._buffers[at], np.full(size, 0x7E, np.uint8))
        self._executable, self._kernels = sized, list(map(self._bound, sized.steps))

    def _bound(self, step):
        kernel = cl.Kernel(self._built, f"kernel{step.function}")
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
            if step.groups:
                cl.enqueue_nd_range_kernel(self._queue, self._kernels[number], *sizes)
        for data, place in zip(outputs, self._executable.outputs, strict=False):
            if data.size:
                buffer = self._buffers[place.buffer]
                cl.enqueue_copy(self._queue, data, buffer, src_offset=place.offset)
        self._queue.finish()

    def release(self):
        self._kernels, self._buffers = [], {}
