"""An executable on a Vulkan queue, as command buffers that are recorded ahead of each call."""

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import _api as api

from delegate.backends import submissions
from delegate.backends.base import Program, Upload, Uploads
from delegate.backends.vulkan import readback
from delegate.backends.worker import Worker
from delegate.codegen.render.wgsl import (
    HALF_SLOTS,
    half_views,
)
from delegate.executable import ALIGNMENT, Executable, Step
from delegate.executable.weights import Blob
from delegate.graph import Array
from delegate.targets.quirks import Quirks
from delegate.targets.target import Target

NO_CHECKS = 0


def shader_module(gpu: Any, code: str) -> Any:
    """Makes a shader module without the checks that wgpu adds for a web page's untrusted code.

    On Mali they cost five instructions a load. Our kernels keep within their buffers and always
    end, as they must on every other API. Only wgpu's C library can leave the checks out.
    """
    if not hasattr(api.libf, "wgpuDeviceCreateShaderModuleTrusted"):  # an older wgpu
        return gpu.create_shader_module(code=code)
    text = api.ffi.new("char[]", code.encode())
    source = api.ffi.new("WGPUShaderSourceWGSL *")
    source.chain.sType = api.lib.WGPUSType_ShaderSourceWGSL
    source.code.data, source.code.length = text, len(text) - 1
    descriptor = api.ffi.new("WGPUShaderModuleDescriptor *")
    descriptor.nextInChain = api.ffi.cast("WGPUChainedStruct *", source)
    made = api.libf.wgpuDeviceCreateShaderModuleTrusted(gpu._internal, descriptor, NO_CHECKS)
    return api.GPUShaderModule("", made, gpu)


USAGE = wgpu.BufferUsage
FEWEST_MAPPED_BYTES = 1 << 16  # mapping a buffer costs about as much as copying that many


class OpenDevice(Protocol):
    gpu: Any
    quirks: Quirks
    target: Target
    uploads: Uploads
    worker: Worker

    def call(self, job: Callable[[], None]) -> None: ...


def _whole_words(nbytes: int) -> int:
    return -(-nbytes // 4) * 4


@contextmanager
def _mapping(buffer: Any, mode: str) -> Iterator[Any]:
    """Maps a buffer, once the device is done with it."""
    buffer.map_sync(mode)
    try:
        yield buffer
    finally:
        buffer.unmap()


class _Pipeline(NamedTuple):
    compiled: Any
    layout: Any
    slots: list[int]


class _Launch(NamedTuple):
    pipeline: Any
    bound: Any
    groups: int
    effort: int


class VulkanProgram(Program):
    def __init__(self, device: OpenDevice, executable: Executable) -> None:
        super().__init__(executable)
        self._device, self._gpu = device, device.gpu
        self._copy = readback.copier(device.quirks.uncached_readback)
        self._owned: list[Any] = []
        self._weights: dict[int, Upload] = {}
        self._pipelines: dict[int, _Pipeline] = {}
        self._slices = [submissions.slices(step, device.target) for step in executable.steps]
        self._launches: list[list[_Launch]] = []  # by step
        self._constant_buffers = {place.buffer for place, _ in executable.constants}
        # Kernels and the host both use these buffers, with no staging in between.
        places = (*self.inputs, *self.outputs)
        self._mapped = {
            x.buffer
            for x in places
            if x.buffer < executable.zero_copy_buffers and x.nbytes >= FEWEST_MAPPED_BYTES
        }
        sizes = (_whole_words(x.nbytes) * (x.buffer not in self._mapped) for x in self.outputs)
        self._staged_at = list(itertools.accumulate(sizes, initial=0))
        self._next: dict[tuple[range, bool], list[Any]] = {}  # encoders, by what they do

    def allocate(self, executable: Executable) -> None:
        usage = USAGE.STORAGE | USAGE.COPY_DST | USAGE.COPY_SRC
        gpu, worker = self._gpu, self._device.worker

        def upload(content: Blob) -> Any:
            buffer = gpu.create_buffer(size=len(content), usage=usage)
            gpu.queue.write_buffer(buffer, 0, content)
            return buffer

        self._weights = shared = self._device.uploads.of(
            executable, upload, lambda buffer: worker.submit(buffer.destroy)
        )
        usages = dict.fromkeys(self._mapped, usage)
        for places, mode in ((self.inputs, USAGE.MAP_WRITE), (self.outputs, USAGE.MAP_READ)):
            usages |= {x.buffer: usages[x.buffer] | mode for x in places if x.buffer in usages}
        self._buffers = [
            shared[i].buffer if i in shared else self._buffer(size, usages.get(i, usage))
            for i, size in enumerate(executable.buffer_sizes)
        ]
        self._staging = self._buffer(self._staged_at[-1] + 4, USAGE.MAP_READ | USAGE.COPY_DST)
        count = sum(bool(step.arguments) for step in itertools.chain(*self._slices))
        self._uniforms = self._buffer(ALIGNMENT * max(count, 1), USAGE.UNIFORM | USAGE.COPY_DST)
        self._uniform_offsets = itertools.count(0, ALIGNMENT)
        for place, content in executable.constants:
            if place.buffer in self._weights:
                continue
            self._gpu.queue.write_buffer(self._buffers[place.buffer], place.offset, content)

    def _buffer(self, size: int, usage: int) -> Any:
        self._owned.append(self._gpu.create_buffer(size=size, usage=usage))
        return self._owned[-1]

    def add_step(self, executable: Executable, number: int) -> None:
        step = self._slices[number][0]
        if step.function not in self._pipelines:
            self._pipelines[step.function] = self._compile(executable.code[step.function], step)
        self._launches.append(list(map(self._bind, self._slices[number])))

    def _bind(self, step: Step) -> _Launch:
        pipeline, layout, slots = self._pipelines[step.function]
        ranges = [(self._buffers[buffer], offset, size) for buffer, offset, size in step.places]
        if step.arguments:
            ranges.append((self._uniforms, next(self._uniform_offsets), ALIGNMENT))
            packed = struct.pack(f"{len(step.arguments)}i", *step.arguments)
            self._gpu.queue.write_buffer(*ranges[-1][:2], packed)
        resources = [{"buffer": buffer, "offset": at, "size": size} for buffer, at, size in ranges]
        entries = [{"binding": slot, "resource": resources[slot % HALF_SLOTS]} for slot in slots]
        bound = self._gpu.create_bind_group(layout=layout, entries=entries)
        return _Launch(pipeline, bound, step.groups, step.effort)

    def _compile(self, source: Blob, step: Step) -> _Pipeline:
        gpu, constant = self._gpu, self._constant_buffers
        kinds = ["read-only-storage" if x.buffer in constant else "storage" for x in step.places]
        kinds += ["uniform"] * bool(step.arguments)
        code, stage = bytes(source).decode(), wgpu.ShaderStage.COMPUTE
        slots = [*range(len(kinds)), *(HALF_SLOTS + slot for slot in half_views(code))]
        entries = [
            {"binding": slot, "visibility": stage, "buffer": {"type": kinds[slot % HALF_SLOTS]}}
            for slot in slots
        ]
        layout = gpu.create_bind_group_layout(entries=entries)
        module = shader_module(gpu, code)
        pipeline = gpu.create_compute_pipeline(
            layout=gpu.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": module, "entry_point": "main"},
        )
        return _Pipeline(pipeline, layout, slots)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], steps: range) -> None:
        self._device.call(lambda: self._replay(inputs, outputs, steps))

    def warm_up(self) -> None:
        firsts = {x.pipeline: x._replace(groups=1) for x, *_ in self._launches}

        def launch_each() -> None:
            self._submit(self._record(list(firsts.values()), copies_out=False))
            self._collect(())

        self._device.call(launch_each)

    def _replay(self, inputs: Sequence[Array], outputs: Sequence[Array], steps: range) -> None:
        for data, place in zip(inputs, self.inputs, strict=False):
            if data.size:
                content = np.frombuffer(data, np.uint8)
                content = np.pad(content, (0, -content.size % 4)) if content.size % 4 else content
                if place.buffer in self._mapped:
                    with _mapping(self._buffers[place.buffer], "WRITE") as buffer:
                        buffer.write_mapped(content)
                else:
                    self._gpu.queue.write_buffer(self._buffers[place.buffer], place.offset, content)
        key = steps, bool(outputs)
        launches = list(itertools.chain(*self._launches[steps.start : steps.stop]))
        self._submit(self._next.pop(key, []) or self._record(launches, key[1]))
        if outputs and len(steps) == self.step_count:
            # A command buffer runs only once, so the next is recorded while this one runs.
            self._next[key] = self._record(launches, copies_out=True)
        self._collect(outputs)

    def _submit(self, encoders: list[Any]) -> None:
        for encoder in encoders:
            self._gpu.queue.submit([encoder.finish()])  # wgpu leaks one that is finished, not run

    def _record(self, launches: Sequence[_Launch], copies_out: bool) -> list[Any]:
        """Records the launches, and returns an encoder for each submission."""
        encoders = []
        for batch in submissions.batches([x.effort for x in launches], self._device.target):
            encoders.append(encoder := self._gpu.create_command_encoder())
            compute = encoder.begin_compute_pass()
            for launch in launches[batch]:
                compute.set_pipeline(launch.pipeline)
                compute.set_bind_group(0, launch.bound)
                compute.dispatch_workgroups(launch.groups)
            compute.end()
        for (buffer, offset, nbytes), at in zip(self.outputs, self._staged_at, strict=False):
            if nbytes and copies_out and buffer not in self._mapped:
                source = self._buffers[buffer]
                encoder.copy_buffer_to_buffer(
                    source, offset, self._staging, at, _whole_words(nbytes)
                )
        encoder.clear_buffer(self._staging, self._staged_at[-1], 4)  # so that mapping it waits
        return encoders

    def _collect(self, outputs: Sequence[Array]) -> None:
        with _mapping(self._staging, "READ_NOSYNC") as staging:
            for data, place, at in zip(outputs, self.outputs, self._staged_at, strict=False):
                if data.size and place.buffer in self._mapped:
                    with _mapping(self._buffers[place.buffer], "READ_NOSYNC") as buffer:
                        self._copy_out(buffer, 0, data)
                elif data.size:
                    self._copy_out(staging, at, data)

    def _copy_out(self, mapped: Any, offset: int, data: Array) -> None:
        source = np.frombuffer(mapped.read_mapped(copy=False), np.uint8)
        self._copy(np.frombuffer(data, np.uint8), source[offset : offset + data.nbytes])

    def release(self) -> None:
        def destroy() -> None:
            self._launches, self._pipelines, self._next, self._weights = [], {}, {}, {}
            while self._owned:
                self._owned.pop().destroy()

        self._device.worker.submit(destroy)  # the garbage collector may be on the worker itself
