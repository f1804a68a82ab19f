"""Vulkan, through wgpu. A partition is submitted as one command buffer."""

import itertools
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from delegate import interrupts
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
from delegate.backends.worker import Worker
from delegate.codegen.kernel import Kernel, render_distinct
from delegate.codegen.target import Limits
from delegate.codegen.wgsl import render_shader
from delegate.errors import DeviceError
from delegate.executable import Blob, Executable, Step
from delegate.gpu_backend import GpuBackend
from delegate.graph import Array
from delegate.memory import ALIGNMENT
from delegate.report import DeviceKind

USAGE = wgpu.BufferUsage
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
    if devices := [VulkanDevice(x) for x in adapters if x.info["backend_type"] == "Vulkan"]:
        return [*devices]
    raise DeviceError("no Vulkan driver has a device")


def _whole_words(nbytes: int) -> int:
    return -(-nbytes // 4) * 4


class VulkanDevice(KernelDevice):
    def __init__(self, adapter: Any) -> None:
        info, offered = adapter.info, adapter.limits
        kind = KINDS.get(info["adapter_type"], DeviceKind.OTHER)
        driver = f"{info['vendor']} {info['description']}, wgpu {wgpu.__version__}"
        super().__init__(describe(GpuBackend.VULKAN, info["device"], driver, kind))
        sizes = offered["max-storage-buffer-binding-size"], offered["max-buffer-size"]
        limits = Limits(
            bindings=min(offered["max-storage-buffers-per-shader-stage"], MAX_BINDINGS),
            buffer_bytes=min(*sizes, MAX_BUFFER_BYTES),
        )
        self.target, self._adapter = shader_target(self.info, limits), adapter
        self.gpu: Any = None

    def start(self) -> None:
        self.gpu = self._adapter.request_device_sync()  # with all the adapter's limits
        self.worker = Worker("delegate-vulkan")  # Ctrl-C must not leave a buffer half mapped

    def call(self, job: Callable[[], None]) -> None:
        self.check_process()
        try:
            self.worker.call(job)
        except (wgpu.GPUError, RuntimeError) as error:
            raise DeviceError(str(error)) from error

    def compile(self, kernels: Sequence[Kernel]) -> tuple[list[Blob], list[int]]:
        """Drivers keep their own caches of compiled shaders."""
        texts, functions = render_distinct(kernels, render_shader)
        return [text.encode() for text in texts], functions

    def load(self, executable: Executable, threads: int) -> Program:
        program = VulkanProgram(self, executable)
        with program.released_on_failure():
            self.call(lambda: program.allocate(executable))
            for number in range(len(executable.steps)):  # one at a time, to heed Ctrl-C
                self.call(partial(program.add_step, executable, number))
        return program


class VulkanProgram(Program):
    def __init__(self, device: VulkanDevice, executable: Executable) -> None:
        super().__init__(executable)
        self._device, self._gpu = device, device.gpu
        self._owned: list[Any] = []
        self._pipelines: dict[int, tuple[Any, Any]] = {}
        self._launches: list[tuple[Any, Any, tuple[int, int]]] = []
        self._constant_buffers = {place.buffer for place, _ in executable.constants}
        sizes = (_whole_words(place.nbytes) for place in self.outputs)
        self._staged_at = list(itertools.accumulate(sizes, initial=0))
        self._next: dict[tuple[range, bool], Any] = {}  # an encoder, by what it does

    def allocate(self, executable: Executable) -> None:
        usage = USAGE.STORAGE | USAGE.COPY_DST | USAGE.COPY_SRC
        self._buffers = [self._buffer(size, usage) for size in executable.buffer_sizes]
        self._staging = self._buffer(self._staged_at[-1] + 4, USAGE.MAP_READ | USAGE.COPY_DST)
        count = sum(bool(step.arguments) for step in executable.steps)
        self._uniforms = self._buffer(ALIGNMENT * max(count, 1), USAGE.UNIFORM | USAGE.COPY_DST)
        self._uniform_offsets = itertools.count(0, ALIGNMENT)
        for place, content in executable.constants:
            self._gpu.queue.write_buffer(self._buffers[place.buffer], place.offset, content)

    def _buffer(self, size: int, usage: int) -> Any:
        self._owned.append(self._gpu.create_buffer(size=size, usage=usage))
        return self._owned[-1]

    def add_step(self, executable: Executable, number: int) -> None:
        step = executable.steps[number]
        if step.function not in self._pipelines:
            self._pipelines[step.function] = self._compile(executable.code[step.function], step)
        pipeline, layout = self._pipelines[step.function]
        ranges = [(self._buffers[buffer], offset, size) for buffer, offset, size in step.places]
        if step.arguments:
            ranges.append((self._uniforms, next(self._uniform_offsets), ALIGNMENT))
            packed = struct.pack(f"{len(step.arguments)}i", *step.arguments)
            self._gpu.queue.write_buffer(*ranges[-1][:2], packed)
        entries = [
            {"binding": slot, "resource": {"buffer": buffer, "offset": offset, "size": size}}
            for slot, (buffer, offset, size) in enumerate(ranges)
        ]
        bound = self._gpu.create_bind_group(layout=layout, entries=entries)
        self._launches.append((pipeline, bound, group_grid(step, self._device.target.limits)))

    def _compile(self, source: Blob, step: Step) -> tuple[Any, Any]:
        gpu, constant = self._gpu, self._constant_buffers
        kinds = ["read-only-storage" if x.buffer in constant else "storage" for x in step.places]
        entries = [
            {"binding": slot, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for slot, kind in enumerate(kinds + ["uniform"] * bool(step.arguments))
        ]
        layout = gpu.create_bind_group_layout(entries=entries)
        module = gpu.create_shader_module(code=bytes(source).decode())
        pipeline = gpu.create_compute_pipeline(
            layout=gpu.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": module, "entry_point": "main"},
        )
        return pipeline, layout

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], steps: range) -> None:
        self._device.call(lambda: self._replay(inputs, outputs, steps))

    def warm_up(self) -> None:
        first_groups = {
            pipeline: (pipeline, bound, (1, 1)) for pipeline, bound, _ in self._launches
        }

        def launch_each() -> None:
            self._gpu.queue.submit(
                [self._encode(list(first_groups.values()), copies_out=False).finish()]
            )
            self._collect(())

        self._device.call(launch_each)

    def _replay(self, inputs: Sequence[Array], outputs: Sequence[Array], steps: range) -> None:
        for data, place in zip(inputs, self.inputs, strict=False):
            if data.size:
                content = np.frombuffer(data, np.uint8)
                content = np.pad(content, (0, -content.size % 4)) if content.size % 4 else content
                self._gpu.queue.write_buffer(self._buffers[place.buffer], place.offset, content)
        key, launches = (steps, bool(outputs)), self._launches[steps.start : steps.stop]
        encoder = self._next.pop(key, None) or self._encode(launches, key[1])
        self._gpu.queue.submit([encoder.finish()])  # wgpu leaks one that is finished and not run
        if outputs and len(steps) == self.step_count:
            # A command buffer runs only once, so the next is recorded while this one runs.
            self._next[key] = self._encode(launches, copies_out=True)
        self._collect(outputs)

    def _encode(
        self, launches: Sequence[tuple[Any, Any, tuple[int, int]]], copies_out: bool
    ) -> Any:
        encoder = self._gpu.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for pipeline, bound, groups in launches:
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, bound)
            compute.dispatch_workgroups(*groups)
        compute.end()
        for (buffer, offset, nbytes), at in zip(self.outputs, self._staged_at, strict=False):
            if nbytes and copies_out:
                source = self._buffers[buffer]
                encoder.copy_buffer_to_buffer(
                    source, offset, self._staging, at, _whole_words(nbytes)
                )
        encoder.clear_buffer(self._staging, self._staged_at[-1], 4)  # so that mapping it waits
        return encoder

    def _collect(self, outputs: Sequence[Array]) -> None:
        self._staging.map_sync("READ_NOSYNC")
        try:
            staged = np.frombuffer(self._staging.read_mapped(copy=False), np.uint8)
            for data, at in zip(outputs, self._staged_at, strict=False):
                if data.size:
                    np.frombuffer(data, np.uint8)[:] = staged[at : at + data.nbytes]
            del staged
        finally:
            self._staging.unmap()

    def release(self) -> None:
        def destroy() -> None:
            self._launches, self._pipelines, self._next = [], {}, {}
            while self._owned:
                self._owned.pop().destroy()

        self._device.worker.submit(destroy)  # the garbage collector may be on the worker itself
