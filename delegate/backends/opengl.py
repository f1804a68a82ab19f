"""OpenGL 4.3 and OpenGL ES 3.1 compute shaders, through moderngl."""

from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int64, c_uint, c_void_p
from dataclasses import replace
from typing import Any

import moderngl

from delegate.backends import egl
from delegate.backends.base import Device, KernelDevice, Program, describe
from delegate.backends.worker import Worker
from delegate.codegen.builder import ceil_div
from delegate.codegen.glsl import render_shader
from delegate.codegen.target import GPU, Limits, Target
from delegate.errors import DeviceError
from delegate.gpu_backend import GpuBackend
from delegate.graph import Array
from delegate.lowering.plan import Launch, Plan
from delegate.memory import Layout

RENDERER, VERSION = 0x1F01, 0x1F02
MAX_STORAGE_BLOCKS, MAX_STORAGE_BINDINGS, MAX_STORAGE_BLOCK_SIZE = 0x90DB, 0x90DD, 0x90DE
STORAGE_BARRIER, BUFFER_UPDATE_BARRIER = 0x2000, 0x0200
MAX_BUFFER_BYTES = 2**31 - 256  # kernels index with 32-bit integers
LLVMPIPE_LOOP_ITERATIONS = 65_000


def find_devices() -> list[Device]:
    problems = []
    for group in egl.displays():
        devices: list[Device] = []
        for display in group:
            worker = Worker("delegate-opengl")
            try:
                devices.append(worker.call(lambda: OpenGlDevice(display, worker)))  # noqa: B023
            except Exception as error:  # one broken driver must not hide the others
                worker.stop()
                problems.append(str(error))
        if devices:
            return devices
    raise DeviceError("; ".join(dict.fromkeys(problems)) or "EGL has no device")


def _integer(name: int) -> int:
    value = c_int64()
    egl.function("glGetInteger64v", None, c_uint, c_void_p)(name, byref(value))
    return value.value


def _adopt(context: egl.Context) -> Any:
    # moderngl makes each new context its default, which belongs to the user's program.
    store: Any = getattr(moderngl, "_store", None)
    default = store and store.default_context
    try:
        return moderngl.create_context(require=310, standalone=True, context=context)
    finally:
        if store:
            store.default_context = default


class OpenGlDevice(KernelDevice):
    """Created on its worker, which then makes every OpenGL call."""

    def __init__(self, display: int, worker: Worker) -> None:
        context = egl.Context(display)
        self.worker, self.embedded, self.gl = worker, context.embedded, _adopt(context)
        self.barrier = egl.function("glMemoryBarrier", None, c_uint)
        self.take_error = egl.function("glGetError", c_uint)
        get_string = egl.function("glGetString", c_char_p, c_uint)
        name, version = (get_string(key).decode(errors="replace") for key in (RENDERER, VERSION))
        info = describe(GpuBackend.OPENGL, name, version)
        limits = Limits(
            bindings=min(_integer(MAX_STORAGE_BLOCKS), _integer(MAX_STORAGE_BINDINGS)),
            buffer_bytes=min(_integer(MAX_STORAGE_BLOCK_SIZE), MAX_BUFFER_BYTES),
            loop_iterations=LLVMPIPE_LOOP_ITERATIONS if "llvmpipe" in name else None,
        )
        # llvmpipe runs threads as vector lanes, so it wants a GPU's layout but far fewer threads.
        schedule = replace(GPU, min_threads=128) if info.is_software else GPU
        super().__init__(info, Target.fitting(schedule, limits))

    def open(self) -> None:
        self.check_process()

    def load(self, plan: Plan, layout: Layout) -> Program:
        self.check_process()
        program = OpenGlProgram(self)
        try:
            self.worker.call(lambda: program.build(plan, layout))
        except BaseException as error:
            program.release()
            if isinstance(error, moderngl.Error):
                raise DeviceError(str(error)) from error
            raise
        return program

    def check_errors(self, doing: str) -> None:
        if code := self.take_error():
            raise DeviceError(f"OpenGL error {code:#x} while {doing}")


class OpenGlProgram(Program):
    def __init__(self, device: OpenGlDevice) -> None:
        self._device = device
        self._buffers: list[Any] = []
        self._shaders: dict[str, Any] = {}

    def build(self, plan: Plan, layout: Layout) -> None:
        device = self._device
        for size in layout.buffer_sizes:
            self._buffers.append(device.gl.buffer(reserve=size))
        places = {key: (self._buffers[at.buffer], at) for key, at in layout.places.items()}
        for allocation, (buffer, at) in places.items():
            if allocation.constant:
                buffer.write(allocation.constant, offset=at.offset)
        device.check_errors("allocating")
        self._inputs = [places[allocation] for allocation in plan.inputs]
        self._outputs = [places[allocation] for allocation in plan.outputs]
        kernels = {id(launch.kernel): launch.kernel for launch in plan.launches}
        shaders = {
            key: self._compile(render_shader(k, device.embedded)) for key, k in kernels.items()
        }
        self._launches = [
            self._bind(launch, shaders[id(launch.kernel)], places) for launch in plan.launches
        ]

    def _compile(self, source: str) -> Any:
        if source not in self._shaders:
            self._shaders[source] = self._device.gl.compute_shader(source)
            self._device.check_errors("compiling")
        return self._shaders[source]

    def _bind(self, launch: Launch, shader: Any, places: dict[Any, Any]) -> tuple[Any, ...]:
        groups, limit = launch.kernel.groups, self._device.target.limits.groups_per_axis
        rows = ceil_div(groups, limit)
        if rows > limit:
            raise DeviceError(f"{launch.label} needs {groups:,} work groups, which is too many")
        # The compiler removes a uniform that has no effect.
        uniforms = [shader.get(f"argument{i}", None) for i in range(len(launch.arguments))]
        arguments = [pair for pair in zip(uniforms, launch.arguments, strict=True) if pair[0]]
        ranges = [places[allocation] for allocation in launch.allocations]
        return shader, ranges, arguments, (ceil_div(groups, rows), rows)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array] | None) -> None:
        self._device.check_process()
        self._device.worker.call(lambda: self._replay(inputs, outputs or ()))

    def _replay(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        device = self._device
        for data, (buffer, at) in zip(inputs, self._inputs, strict=True):
            if data.size:
                buffer.write(data, offset=at.offset)
        for shader, ranges, arguments, groups in self._launches:
            for slot, (buffer, at) in enumerate(ranges):
                buffer.bind_to_storage_buffer(slot, offset=at.offset, size=at.nbytes)
            for uniform, number in arguments:
                uniform.value = number
            shader.run(*groups)
            device.barrier(STORAGE_BARRIER)
        device.barrier(BUFFER_UPDATE_BARRIER)
        device.gl.finish()
        for data, (buffer, at) in zip(outputs, self._outputs, strict=False):
            if data.size:
                buffer.read_into(data, size=data.nbytes, offset=at.offset)
        device.check_errors("running")

    def release(self) -> None:
        resources = [*self._buffers, *self._shaders.values()]
        self._buffers, self._shaders = [], {}
        # Not waited for: the garbage collector may be running on the worker itself.
        self._device.worker.submit(lambda: [resource.release() for resource in resources])
