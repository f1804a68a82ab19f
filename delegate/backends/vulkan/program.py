"""An executable on a Vulkan queue, as command buffers that are recorded ahead of each call."""

import itertools
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import _api as api

from delegate.backends import submissions
from delegate.backends.base import Upload, Uploads
from delegate.backends.vulkan import readback
from delegate.backends.worker import Worker
from delegate.codegen.render.wgsl import (
    HALF_SLOTS,
    half_views,
)
from delegate.executable import Executable, Step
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
STAGING, UNIFORMS = -1, -2  # in place of a buffer's number
STORAGE = USAGE.STORAGE | USAGE.COPY_DST | USAGE.COPY_SRC
OWN_USAGES = {STAGING: USAGE.MAP_READ | USAGE.COPY_DST, UNIFORMS: USAGE.UNIFORM | USAGE.COPY_DST}


class OpenDevice(Protocol):
    gpu: Any
    quirks: Quirks
    target: Target
    uploads: Uploads
    worker: Worker

    def call(self, job: Callable[[], None]) -> None: ...


def _whole_words(nbytes: int) -> int:
    return -(-nbytes // 4) * 4


def _uniform_bytes(step: Step) -> int:
    return submissions.aligned(4 * len(step.arguments))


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


class _Slice(NamedTuple):
    step: Step
    offsets: list[int]  # of its arguments among the uniforms, if it has any


class _Launch(NamedTuple):
    pipeline: Any
    bound: Any
    offsets: list[int]
    groups: int
    effort: int


class VulkanProgram(submissions.GrowingProgram):
    def __init__(self, device: OpenDevice, executable: Executable) -> None:
        super().__init__(executable, device.target)
        self._device, self._gpu = device, device.gpu
        self._copy = readback.copier(device.quirks.uncached_readback)
        self._buffers: dict[int, Any] = {}
        self._weights: dict[int, Upload] = {}
        self._pipelines: dict[int, _Pipeline] = {}
        self._bind_groups: dict[tuple[object, ...], Any] = {}  # by function and places
        self._launches: list[list[_Launch]] = []  # by step
        self._constant_buffers = {place.buffer for place, _ in executable.constants}
        self._map_modes = defaultdict[int, int](int)  # of the zero-copy buffers
        for places, mode in ((self.inputs, USAGE.MAP_WRITE), (self.outputs, USAGE.MAP_READ)):
            for buffer in (x.buffer for x in places if x.buffer < executable.zero_copy_buffers):
                self._map_modes[buffer] |= mode
        self._next: dict[tuple[range, bool], list[Any]] = {}  # encoders, by what they do
        self._records_ahead = True

    def allocate(self, executable: Executable) -> None:
        gpu, worker = self._gpu, self._device.worker

        def upload(content: Blob) -> Any:
            buffer = gpu.create_buffer(size=len(content), usage=STORAGE)
            gpu.queue.write_buffer(buffer, 0, content)
            return buffer

        self._weights = self._device.uploads.of(
            executable, upload, lambda buffer: worker.submit(buffer.destroy)
        )
        self._buffers = {i: shared.buffer for i, shared in self._weights.items()}
        self._take_places(executable)
        for place, content in executable.constants:
            if place.buffer in self._weights:
                continue
            self._gpu.queue.write_buffer(self._buffers[place.buffer], place.offset, content)

    def resize(self, sized: Executable) -> None:
        def take_sizes() -> None:
            self._launches, self._next, self._records_ahead = [], {}, False
            self._take_places(sized)
            self.take_steps(sized)

        self._device.call(take_sizes)

    def _take_places(self, sized: Executable) -> None:
        self._fit(sized, borrowed=self._weights)
        # Kernels and the host both use these buffers, with no staging in between.
        self._mapped = {
            x.buffer
            for x in (*self.inputs, *self.outputs)
            if x.buffer in self._map_modes and x.nbytes >= FEWEST_MAPPED_BYTES
        }
        sizes = (_whole_words(x.nbytes) * (x.buffer not in self._mapped) for x in self.outputs)
        self._staged_at = list(itertools.accumulate(sizes, initial=0))
        self._reserve(STAGING, self._staged_at[-1] + 4)

    def _reallocate(self, buffer: int, nbytes: int) -> None:
        if buffer != STAGING:
            self._bind_groups = {}
        if buffer in self._buffers:
            self._buffers.pop(buffer).destroy()
        usage = OWN_USAGES.get(buffer, STORAGE)
        if nbytes >= FEWEST_MAPPED_BYTES:  # any later tensor that fits may be worth mapping
            usage |= self._map_modes.get(buffer, 0)
        self._buffers[buffer] = self._gpu.create_buffer(size=nbytes, usage=usage)

    def take_steps(self, sized: Executable) -> None:
        uniforms = bytearray()

        def with_offsets(step: Step) -> _Slice:
            offsets = [len(uniforms)] * bool(step.arguments)
            packed = struct.pack(f"{len(step.arguments)}i", *step.arguments)
            uniforms.extend(packed.ljust(_uniform_bytes(step), b"\0"))
            return _Slice(step, offsets)

        target, is_resizable = self._device.target, sized.is_resizable
        steps = [
            [*map(with_offsets, submissions.slices(step, target, is_resizable))]
            for step in sized.steps
        ]
        if uniforms:
            self._reserve(UNIFORMS, len(uniforms))
            self._gpu.queue.write_buffer(self._buffers[UNIFORMS], 0, uniforms)
        self._one_of_each = {x.step.function: x for x, *_ in steps}
        kept, self._bind_groups = self._bind_groups, {}
        self._launches = [[self._bind(x, kept) for x in each if x.step.threads] for each in steps]

    def _bind(self, part: _Slice, kept: Mapping[tuple[object, ...], Any]) -> _Launch:
        """Prepares a launch. It makes a bind group only if neither these nor the kept ones fit."""
        step, offsets = part
        key = step.function, *step.places
        if key not in self._bind_groups:
            self._bind_groups[key] = kept.get(key) or self._new_bind_group(step)
        pipeline = self._pipelines[step.function].compiled
        return _Launch(pipeline, self._bind_groups[key], offsets, step.groups, step.effort)

    def _new_bind_group(self, step: Step) -> Any:
        _, layout, slots = self._pipelines[step.function]
        places = [*step.places, *[(UNIFORMS, 0, _uniform_bytes(step))] * bool(step.arguments)]
        resources = [
            {"buffer": self._buffers[buffer], "offset": at, "size": size}
            for buffer, at, size in places
        ]
        entries = [{"binding": slot, "resource": resources[slot % HALF_SLOTS]} for slot in slots]
        return self._gpu.create_bind_group(layout=layout, entries=entries)

    def add_pipeline(self, executable: Executable, step: Step) -> None:
        gpu, constant = self._gpu, self._constant_buffers
        step = submissions.slices(step, self._device.target, executable.is_resizable)[0]
        kinds: list[dict[str, object]] = [
            {"type": "read-only-storage" if x.buffer in constant else "storage"}
            for x in step.places
        ]
        # With a dynamic offset, launches that differ only in their arguments share a bind group.
        kinds += [{"type": "uniform", "has_dynamic_offset": True}] * bool(step.arguments)
        code, stage = bytes(executable.code[step.function]).decode(), wgpu.ShaderStage.COMPUTE
        slots = [*range(len(kinds)), *(HALF_SLOTS + slot for slot in half_views(code))]
        entries = [
            {"binding": slot, "visibility": stage, "buffer": kinds[slot % HALF_SLOTS]}
            for slot in slots
        ]
        layout = gpu.create_bind_group_layout(entries=entries)
        module = shader_module(gpu, code)
        pipeline = gpu.create_compute_pipeline(
            layout=gpu.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": module, "entry_point": "main"},
        )
        self._pipelines[step.function] = _Pipeline(pipeline, layout, slots)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], steps: range) -> None:
        self._device.call(lambda: self._replay(inputs, outputs, steps))

    def warm_up(self) -> None:
        def launch_each() -> None:
            launches = [self._bind(x, {})._replace(groups=1) for x in self._one_of_each.values()]
            self._submit(self._record(launches, copies_out=False))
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
            if self._records_ahead:
                self._next[key] = self._record(launches, copies_out=True)
            self._records_ahead = True  # after a resize, once the same sizes run again
        self._collect(outputs)

    def _submit(self, encoders: list[Any]) -> None:
        for encoder in encoders:
            self._gpu.queue.submit([encoder.finish()])  # wgpu leaks one that is finished, not run

    def _record(self, launches: Sequence[_Launch], copies_out: bool) -> list[Any]:
        """Records the launches, and returns an encoder for each submission."""
        encoders, staging = [], self._buffers[STAGING]
        for batch in submissions.batches([x.effort for x in launches], self._device.target):
            encoders.append(encoder := self._gpu.create_command_encoder())
            compute = encoder.begin_compute_pass()
            for launch in launches[batch]:
                compute.set_pipeline(launch.pipeline)
                compute.set_bind_group(0, launch.bound, launch.offsets)
                compute.dispatch_workgroups(launch.groups)
            compute.end()
        for (buffer, offset, nbytes), at in zip(self.outputs, self._staged_at, strict=False):
            if nbytes and copies_out and buffer not in self._mapped:
                source = self._buffers[buffer]
                encoder.copy_buffer_to_buffer(source, offset, staging, at, _whole_words(nbytes))
        encoder.clear_buffer(staging, self._staged_at[-1], 4)  # so that mapping it waits
        return encoders

    def _collect(self, outputs: Sequence[Array]) -> None:
        with _mapping(self._buffers[STAGING], "READ_NOSYNC") as staging:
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
            own = [buffer for i, buffer in self._buffers.items() if i not in self._weights]
            self._launches, self._bind_groups, self._pipelines, self._next = [], {}, {}, {}
            self._buffers, self._weights = {}, {}
            for buffer in own:
                buffer.destroy()

        self._device.worker.submit(destroy)  # the garbage collector may be on the worker itself
