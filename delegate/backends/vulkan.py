"""Vulkan, through wgpu.

wgpu aborts the process when its device is lost, so no submission may run into a watchdog.
"""

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from delegate.backends import mesa, submissions
from delegate.backends.base import (
    MAX_BINDINGS,
    MAX_BUFFER_BYTES,
    Device,
    KernelDevice,
    Program,
    describe,
    group_grid,
    shader_target,
)
from delegate.backends.bindings.wgpu_shaders import shader_module
from delegate.backends.progress import counted
from delegate.backends.uploads import Upload
from delegate.backends.worker import Worker
from delegate.codegen.kernel import Kernel, render_distinct
from delegate.codegen.render.wgsl import (
    HALF_SLOTS,
    MOST_HALF_VIEWS,
    half_views,
    render_shader,
    render_sliced,
)
from delegate.codegen.target import IntegerProducts, Limits
from delegate.errors import DeviceError
from delegate.gpu_backend import GpuBackend
from delegate.graph import Array
from delegate.lowering.executable import Blob, Executable, Step
from delegate.lowering.memory import ALIGNMENT
from delegate.process import interrupts
from delegate.report import DeviceKind

USAGE = wgpu.BufferUsage
MAPPABLE = "mappable-primary-buffers"
FEWEST_MAPPED_BYTES = 1 << 16  # mapping a buffer costs about as much as copying that many
LARGEST_SUBGROUP = 128  # wgpu does not tell the size, so the family does
KINDS = {
    "DiscreteGPU": DeviceKind.DISCRETE_GPU,
    "IntegratedGPU": DeviceKind.INTEGRATED_GPU,
    "CPU": DeviceKind.CPU,
}


def find_devices() -> list[Device]:
    # Otherwise wgpu starts OpenGL too. It refuses if the user's program has started it already.
    with interrupts.suppress(RuntimeError):
        set_instance_extras(backends=["Primary"])
    adapters = wgpu.gpu.enumerate_adapters_sync()
    for adapter in adapters:
        mesa.note_driver(adapter.info["description"])
    if devices := [VulkanDevice(x) for x in adapters if x.info["backend_type"] == "Vulkan"]:
        return [*devices]
    raise DeviceError("no Vulkan driver has a device")


def _whole_words(nbytes: int) -> int:
    return -(-nbytes // 4) * 4


@contextmanager
def _mapping(buffer: Any, mode: str) -> Iterator[Any]:
    """Waits for the device to be done with it."""
    buffer.map_sync(mode)
    try:
        yield buffer
    finally:
        buffer.unmap()


def _copy_out(mapped: Any, offset: int, data: Array) -> None:
    source = np.frombuffer(mapped.read_mapped(copy=False), np.uint8)
    np.frombuffer(data, np.uint8)[:] = source[offset : offset + data.nbytes]


class _Pipeline(NamedTuple):
    compiled: Any
    layout: Any
    slots: list[int]


class _Launch(NamedTuple):
    pipeline: Any
    bound: Any
    groups: tuple[int, int]
    effort: int


class VulkanDevice(KernelDevice):
    source_suffix = ".wgsl"

    def __init__(self, adapter: Any) -> None:
        info, offered = adapter.info, adapter.limits
        kind = KINDS.get(info["adapter_type"], DeviceKind.OTHER)
        driver = f"{info['vendor']} {info['description']}, wgpu {wgpu.__version__}"
        super().__init__(describe(GpuBackend.VULKAN, info["device"], driver, kind))
        sizes = offered["max-storage-buffer-binding-size"], offered["max-buffer-size"]
        bindings = offered["max-storage-buffers-per-shader-stage"]
        halves = (
            "shader-f16" in adapter.features and bindings >= Limits.bindings + 2 * MOST_HALF_VIEWS
        )
        limits = Limits(
            bindings=min(bindings - MOST_HALF_VIEWS * halves, MAX_BINDINGS),
            buffer_bytes=min(*sizes, MAX_BUFFER_BYTES),
            integer_products=IntegerProducts.LIKE_QUADS,
            half_arithmetic=halves,
            subgroup=LARGEST_SUBGROUP * ("subgroup" in adapter.features),
        )
        self.target, self._adapter = shader_target(self.info, limits), adapter
        self.most_effort = submissions.most_effort(kind)
        self.shares_host_memory = (
            kind is not DeviceKind.DISCRETE_GPU and MAPPABLE in adapter.features
        )
        self.gpu: Any = None

    def start(self) -> None:
        features = {"shader-f16", "subgroup"} & self._adapter.features
        features |= {MAPPABLE} if self.shares_host_memory else set()
        self.gpu = self._adapter.request_device_sync(required_features=features)  # and all limits
        self.worker = Worker("delegate-vulkan")  # Ctrl-C must not leave a buffer half mapped

    def call(self, job: Callable[[], None]) -> None:
        self.check_process()
        try:
            self.worker.call(job)
        except (wgpu.GPUError, RuntimeError) as error:
            raise DeviceError(str(error)) from error

    def generated_source(self, kernels: Sequence[Kernel]) -> tuple[list[str], list[int]]:
        def render(kernel: Kernel) -> str:
            return (render_sliced if kernel.effort > self.most_effort else render_shader)(kernel)

        return render_distinct(kernels, render)

    def compile(self, kernels: Sequence[Kernel]) -> tuple[list[Blob], list[int]]:
        """Drivers keep their own caches of compiled shaders."""
        texts, functions = self.generated_source(kernels)
        return [text.encode() for text in texts], functions

    def load(self, executable: Executable, threads: int) -> Program:
        program = VulkanProgram(self, executable)
        with program.released_on_failure():
            self.call(lambda: program.allocate(executable))
            for number in counted(range(len(executable.steps)), "compiling step"):  # heeds Ctrl-C
                self.call(partial(program.add_step, executable, number))
        return program


class VulkanProgram(Program):
    skips_empty_arrays = True

    def __init__(self, device: VulkanDevice, executable: Executable) -> None:
        super().__init__(executable)
        self._device, self._gpu = device, device.gpu
        self._owned: list[Any] = []
        self._weights: dict[int, Upload] = {}
        self._pipelines: dict[int, _Pipeline] = {}
        self._slices = [submissions.slices(x, device.most_effort) for x in executable.steps]
        self._launches: list[list[_Launch]] = []  # by step
        self._constant_buffers = {place.buffer for place, _ in executable.constants}
        # Kernels and the host both use these buffers, with no staging in between.
        ends = (*self.inputs, *self.outputs)
        self._mapped = {
            x.buffer for x in ends if x.buffer < executable.lent and x.nbytes >= FEWEST_MAPPED_BYTES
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
        for place, content in executable.own_constants:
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
        return _Launch(pipeline, bound, group_grid(step, self._device.target.limits), step.effort)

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
        firsts = {x.pipeline: x._replace(groups=(1, 1)) for x, *_ in self._launches}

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
        """An encoder for each submission."""
        encoders = []
        for batch in submissions.batches([x.effort for x in launches], self._device.most_effort):
            encoders.append(encoder := self._gpu.create_command_encoder())
            compute = encoder.begin_compute_pass()
            for launch in launches[batch]:
                compute.set_pipeline(launch.pipeline)
                compute.set_bind_group(0, launch.bound)
                compute.dispatch_workgroups(*launch.groups)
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
                        _copy_out(buffer, 0, data)
                elif data.size:
                    _copy_out(staging, at, data)

    def release(self) -> None:
        def destroy() -> None:
            self._launches, self._pipelines, self._next, self._weights = [], {}, {}, {}
            while self._owned:
                self._owned.pop().destroy()

        self._device.worker.submit(destroy)  # the garbage collector may be on the worker itself
