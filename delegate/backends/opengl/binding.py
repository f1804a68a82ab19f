"""The parts of moderngl that the OpenGL backend uses, under the same names."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_char_p, c_int, c_ssize_t, c_uint, c_void_p
from types import SimpleNamespace
from typing import Any

import numpy as np

from delegate.backends.opengl import egl

STORAGE_BUFFER, DYNAMIC_COPY, MAP_READ = 0x90D2, 0x88EA, 1
COPY_READ_BUFFER, COPY_WRITE_BUFFER = 0x8F36, 0x8F37
COMPUTE_SHADER, COMPILE_STATUS, LINK_STATUS = 0x91B9, 0x8B81, 0x8B82
LOG_BYTES = 1 << 14

# Each function's result and arguments: void, pointer, int, unsigned and size.
_TYPES = {"v": None, "p": c_void_p, "i": c_int, "u": c_uint, "z": c_ssize_t}
_SIGNATURES = """
    GenBuffers:vip DeleteBuffers:vip BindBuffer:vuu BufferData:vuzpu BufferSubData:vuzzp
    MapBufferRange:puzzu UnmapBuffer:vu BindBufferRange:vuuuzz CreateShader:uu ShaderSource:vuipp
    CompileShader:vu GetShaderiv:vuup GetShaderInfoLog:vuipp DeleteShader:vu CreateProgram:u
    AttachShader:vuu LinkProgram:vu GetProgramiv:vuup GetProgramInfoLog:vuipp DeleteProgram:vu
    UseProgram:vu GetUniformLocation:iup ProgramUniform1i:vuii DispatchCompute:vuuu Finish:v
    CopyBufferSubData:vuuzzz
"""


class Error(Exception):
    pass


class Context:
    """The OpenGL context that is current on the calling thread."""

    def __init__(self) -> None:
        entries = (entry.split(":") for entry in _SIGNATURES.split())
        functions = {name: egl.function(f"gl{name}", *map(_TYPES.get, x)) for name, x in entries}
        self._gl = SimpleNamespace(**functions)

    def buffer(self, reserve: int) -> Buffer:
        return Buffer(self._gl, reserve)

    def compute_shader(self, source: str) -> ComputeShader:
        return ComputeShader(self._gl, source)

    def copy_buffer(
        self, sink: Buffer, source: Buffer, size: int, *, read_offset: int, write_offset: int
    ) -> None:
        self._gl.BindBuffer(COPY_READ_BUFFER, source._name)
        self._gl.BindBuffer(COPY_WRITE_BUFFER, sink._name)
        self._gl.CopyBufferSubData(
            COPY_READ_BUFFER, COPY_WRITE_BUFFER, read_offset, write_offset, size
        )

    def finish(self) -> None:
        self._gl.Finish()


def create_context(**_settings: Any) -> Context:
    return Context()


class Buffer:
    def __init__(self, gl: Any, size: int) -> None:
        self._gl, self._name = gl, c_uint()
        gl.GenBuffers(1, byref(self._name))
        gl.BindBuffer(STORAGE_BUFFER, self._name)
        gl.BufferData(STORAGE_BUFFER, size, None, DYNAMIC_COPY)

    def write(self, content: Any, offset: int) -> None:
        data = np.frombuffer(content, np.uint8)
        self._gl.BindBuffer(STORAGE_BUFFER, self._name)
        self._gl.BufferSubData(STORAGE_BUFFER, offset, data.nbytes, data.ctypes.data)

    def read_into(self, sink: Any, size: int, offset: int) -> None:
        self._gl.BindBuffer(STORAGE_BUFFER, self._name)
        address = self._gl.MapBufferRange(STORAGE_BUFFER, offset, size, MAP_READ)
        if not address:
            raise Error("the driver cannot map a buffer")
        ctypes.memmove(sink.ctypes.data, address, size)
        self._gl.UnmapBuffer(STORAGE_BUFFER)

    def bind_to_storage_buffer(self, slot: int, offset: int, size: int) -> None:
        self._gl.BindBufferRange(STORAGE_BUFFER, slot, self._name, offset, size)

    def release(self) -> None:
        self._gl.DeleteBuffers(1, byref(self._name))


class Uniform:
    def __init__(self, gl: Any, program: int, location: int) -> None:
        self._gl, self._place = gl, (program, location)

    def _set(self, number: int) -> None:
        self._gl.ProgramUniform1i(*self._place, number)

    value = property(fset=_set)


class ComputeShader:
    def __init__(self, gl: Any, source: str) -> None:
        self._gl, self._program = gl, gl.CreateProgram()
        shader = gl.CreateShader(COMPUTE_SHADER)
        try:
            gl.ShaderSource(shader, 1, byref(c_char_p(source.encode())), None)
            gl.CompileShader(shader)
            self._check("Shader", shader, COMPILE_STATUS)
            gl.AttachShader(self._program, shader)
            gl.LinkProgram(self._program)
            self._check("Program", self._program, LINK_STATUS)
        finally:
            gl.DeleteShader(shader)

    def _check(self, kind: str, name: int, status: int) -> None:
        succeeded, log = c_int(), ctypes.create_string_buffer(LOG_BYTES)
        getattr(self._gl, f"Get{kind}iv")(name, status, byref(succeeded))
        if not succeeded:
            getattr(self._gl, f"Get{kind}InfoLog")(name, LOG_BYTES, None, log)
            self.release()
            raise Error(f"GLSL compiler failed: {log.value.decode(errors='replace')}")

    def get(self, name: str, default: None) -> Uniform | None:
        location = self._gl.GetUniformLocation(self._program, name.encode())
        return Uniform(self._gl, self._program, location) if location >= 0 else default

    def run(self, groups: int) -> None:
        self._gl.UseProgram(self._program)
        self._gl.DispatchCompute(groups, 1, 1)

    def release(self) -> None:
        self._gl.DeleteProgram(self._program)
