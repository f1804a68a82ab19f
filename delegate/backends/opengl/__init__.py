"""The backend for OpenGL 4.3 and OpenGL ES 3.1, through moderngl or our stand-in for it."""

import itertools
import re
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int64, c_uint, c_void_p
from functools import partial
from typing import Any, NamedTuple

from delegate.backends import libraries, submissions
from delegate.backends.base import Device, KernelDevice, Program, Upload, describe
from delegate.backends.opengl import egl
from delegate.backends.worker import Worker
from delegate.errors import DeviceError
from delegate.executable import Executable, Place
from delegate.executable.weights import Blob
from delegate.gpu_backend import GpuBackend
from delegate.graph import Array
from delegate.process import interrupts
from delegate.progress import counted
from delegate.report import DeviceKind
from delegate.targets.gpu import DISCRETE, target_of
from delegate.targets.quirks import quirks_of
from delegate.targets.target import MAX_BUFFER_BYTES, GpuApi, Limits

moderngl = libraries.choose_binding(
    "moderngl", "delegate.backends.opengl.binding", "DELEGATE_EGL_LIBRARY"
)

RENDERER, VERSION, EXTENSIONS = 0x1F01, 0x1F02, 0x1F03
MAJOR_VERSION, MINOR_VERSION, EXTENSION_COUNT = 0x821B, 0x821C, 0x821D
MAX_STORAGE_BLOCKS, MAX_STORAGE_BINDINGS, MAX_STORAGE_BLOCK_SIZE = 0x90DB, 0x90DD, 0x90DE
STORAGE_BARRIER, BUFFER_UPDATE_BARRIER = 0x2000, 0x0200
STAGING = -1  # in place of a buffer's number


def find_devices() -> list[Device]:
    problems = []
    for group in egl.displays():
        devices: list[Device] = []
        for display in group:
            worker = Worker("delegate-opengl")
            try:
                with egl.private_drivers():
                    devices.append(worker.call(partial(OpenGlDevice, display, worker)))
            except Exception as error:  # one broken driver must not hide the others
                interrupts.reraise(error)
                worker.stop()
                problems.append(str(error))
        if devices:
            return devices
    raise DeviceError("; ".join(dict.fromkeys(problems)) or "EGL has no device")


def _integer(name: int) -> int:
    value = c_int64()
    egl.function("glGetInteger64v", None, c_uint, c_void_p)(name, byref(value))
    return value.value


def _reset_query(embedded: bool) -> Callable[[], int]:
    """Returns the context's glGetGraphicsResetStatus, or else a function that reports no reset."""
    # EGL may give an address for any name, so only the version and the extensions can tell.
    extension = egl.function("glGetStringi", c_char_p, c_uint, c_uint)
    offered = {extension(EXTENSIONS, i) for i in range(_integer(EXTENSION_COUNT))}
    version = _integer(MAJOR_VERSION), _integer(MINOR_VERSION)
    suffixes = (
        ("", version >= ((3, 2) if embedded else (4, 5))),
        ("KHR" if embedded else "", b"GL_KHR_robustness" in offered),
        ("ARB", b"GL_ARB_robustness" in offered),
        ("EXT", b"GL_EXT_robustness" in offered),
    )
    for suffix, present in suffixes:
        if present:
            query: Callable[[], int] = egl.function(f"glGetGraphicsResetStatus{suffix}", c_uint)
            return query
    return lambda: 0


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
    """An OpenGL context. It is created on its worker, which then makes every OpenGL call."""

    resizes = True

    def __init__(self, display: int, worker: Worker) -> None:
        context = egl.Context(display)
        self.worker, self.embedded, self.gl = worker, context.embedded, _adopt(context)
        self.barrier = egl.function("glMemoryBarrier", None, c_uint)
        self.flush = egl.function("glFlush", None)
        self.take_error = egl.function("glGetError", c_uint)
        self._take_reset, self._reset = _reset_query(self.embedded), 0
        get_string = egl.function("glGetString", c_char_p, c_uint)
        name, version = (get_string(key).decode(errors="replace") for key in (RENDERER, VERSION))
        kind = DeviceKind.DISCRETE_GPU if re.search(DISCRETE, name) else DeviceKind.INTEGRATED_GPU
        super().__init__(describe(GpuBackend.OPENGL, name, version, kind))
        self.quirks = quirks_of(name, version)
        limits = Limits(
            bindings=min(_integer(MAX_STORAGE_BLOCKS), _integer(MAX_STORAGE_BINDINGS)),
            buffer_bytes=min(_integer(MAX_STORAGE_BLOCK_SIZE), MAX_BUFFER_BYTES),
            float16=self.quirks.unpacks_float16,
            half_arithmetic=self.embedded,  # desktop OpenGL ignores mediump
        )
        api = GpuApi(GpuBackend.OPENGL, self.embedded)
        self.target = target_of(self.info, api, limits)

    def call(self, job: Callable[[], None]) -> None:
        def unless_reset() -> None:
            try:
                if not self._reset:
                    job()
            finally:
                self.check_reset()  # it is the cause of any other error

        self.check_process()
        try:
            self.worker.call(unless_reset)
        except moderngl.Error as error:
            raise DeviceError(str(error)) from error

    def load(self, executable: Executable, threads: int) -> Program:
        self.check_platform(executable)
        program = OpenGlProgram(self, executable)
        with program.released_on_failure():
            self.call(lambda: program.allocate(executable))
            for source in counted(executable.code, "compiling shader"):  # singly, to heed Ctrl-C
                self.call(partial(program.add_shader, source))
            program.take_steps(executable)
        return program

    def check_errors(self, doing: str) -> None:
        if code := self.take_error():
            raise DeviceError(f"OpenGL error {code:#x} while {doing}")

    def check_reset(self) -> None:
        """Raises if the GPU has ever been reset, which a driver may report only once."""
        self._reset = self._reset or self._take_reset()
        if self._reset:
            raise DeviceError(
                f"the GPU was reset (status {self._reset:#x}), so its context is lost"
            )


class _Shader:
    """A compiled shader. It keeps its uniforms' values, so a launch sets only those that change."""

    def __init__(self, compiled: Any) -> None:
        self.compiled = compiled
        self._uniforms: list[Any] = []
        self._values: dict[int, int] = {}  # by position

    def set_arguments(self, arguments: Sequence[int]) -> None:
        for position in range(len(self._uniforms), len(arguments)):
            self._uniforms.append(self.compiled.get(f"argument{position}", None))
        for position, number in enumerate(arguments):
            # The compiler removes a uniform that has no effect.
            if self._values.get(position) != number and (uniform := self._uniforms[position]):
                uniform.value = self._values[position] = number


class _Launch(NamedTuple):
    shader: _Shader
    places: Sequence[Place]
    arguments: Sequence[int]
    groups: int
    effort: int


class OpenGlProgram(submissions.GrowingProgram):
    def __init__(self, device: OpenGlDevice, executable: Executable) -> None:
        super().__init__(executable, device.target)
        self._device = device
        self._buffers: dict[int, Any] = {}
        self._shaders: list[_Shader] = []
        self._weights: dict[int, Upload] = {}
        # NVIDIA's driver moves a mapped buffer to the host, so outputs go through one more.
        self._stages = device.info.kind is DeviceKind.DISCRETE_GPU

    def allocate(self, executable: Executable) -> None:
        device = self._device

        def upload(content: Blob) -> Any:
            buffer = device.gl.buffer(reserve=len(content))
            buffer.write(content, offset=0)
            device.check_errors("allocating")  # before another program can find it
            return buffer

        self._weights = device.uploads.of(
            executable, upload, lambda buffer: device.worker.submit(buffer.release)
        )
        self._buffers = {i: shared.buffer for i, shared in self._weights.items()}
        self._take_places(executable)
        for place, content in executable.constants:
            if place.buffer in self._weights:
                continue
            self._buffers[place.buffer].write(content, offset=place.offset)
        device.check_errors("allocating")

    def _take_places(self, sized: Executable) -> None:
        self._fit(sized, borrowed=self._weights)
        self._staged_at = list(itertools.accumulate((x.nbytes for x in self.outputs), initial=0))
        if self._stages:
            self._reserve(STAGING, self._staged_at[-1])

    def _reallocate(self, buffer: int, nbytes: int) -> None:
        if buffer in self._buffers:
            self._buffers.pop(buffer).release()
        self._buffers[buffer] = self._device.gl.buffer(reserve=nbytes)
        self._device.check_errors("allocating")

    def add_shader(self, source: Blob) -> None:
        self._shaders.append(_Shader(self._device.gl.compute_shader(bytes(source).decode())))
        self._device.check_errors("compiling")

    def take_steps(self, sized: Executable) -> None:
        self._launches = [
            [
                _Launch(self._shaders[x.function], x.places, x.arguments, x.groups, x.effort)
                for x in submissions.slices(step, self._device.target, sized.is_resizable)
            ]
            for step in sized.steps
        ]

    def resize(self, sized: Executable) -> None:
        self._device.call(lambda: self._take_places(sized))
        self.take_steps(sized)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], steps: range) -> None:
        chosen = itertools.chain(*self._launches[steps.start : steps.stop])
        launches = [launch for launch in chosen if launch.groups]
        self._device.call(lambda: self._replay(inputs, outputs, launches))

    def warm_up(self) -> None:
        firsts = {x.shader: x._replace(groups=1) for x, *_ in self._launches}
        for launch in counted(firsts.values(), "warming up shader"):
            self._device.call(partial(self._replay, (), (), [launch]))

    def _dispatch(self, launches: list[_Launch]) -> None:
        device, period = self._device, self._device.quirks.opengl_flush_period
        batches = submissions.batches([x.effort for x in launches], device.target)
        starts = {batch.start for batch in batches} - {0}
        for count, (shader, places, arguments, groups, _) in enumerate(launches, 1):
            for slot, (buffer, offset, nbytes) in enumerate(places):
                self._buffers[buffer].bind_to_storage_buffer(slot, offset=offset, size=nbytes)
            shader.set_arguments(arguments)
            shader.compiled.run(groups)
            device.barrier(STORAGE_BARRIER)
            if count in starts or (period and count % period == 0):
                device.flush()  # it ends the job that the watchdog times

    def _replay(
        self, inputs: Sequence[Array], outputs: Sequence[Array], launches: list[_Launch]
    ) -> None:
        device, buffers = self._device, self._buffers
        for data, place in zip(inputs, self.inputs, strict=False):
            if data.size:
                buffers[place.buffer].write(data, offset=place.offset)
        self._dispatch(launches)
        device.barrier(BUFFER_UPDATE_BARRIER)
        sinks = [x for x in zip(outputs, self.outputs, self._staged_at, strict=False) if x[0].size]
        for data, place, at in sinks if self._stages else ():
            source, size = buffers[place.buffer], data.nbytes
            device.gl.copy_buffer(
                buffers[STAGING], source, size, read_offset=place.offset, write_offset=at
            )
        device.gl.finish()
        device.check_reset()  # a lost context maps no buffer, and moderngl would read address zero
        for data, place, at in sinks:
            buffer, offset = (STAGING, at) if self._stages else (place.buffer, place.offset)
            buffers[buffer].read_into(data, size=data.nbytes, offset=offset)
        device.check_errors("running")

    def release(self) -> None:
        own = (buffer for i, buffer in self._buffers.items() if i not in self._weights)
        resources = [*own, *(shader.compiled for shader in self._shaders)]
        self._buffers, self._shaders, self._launches, self._weights = {}, [], [], {}
        # Not waited for: the garbage collector may be running on the worker itself.
        self._device.worker.submit(lambda: [resource.release() for resource in resources])
