"""What another package needs to add a backend. See docs/extending.md."""

from delegate.backends.base import KernelDevice, Program, describe
from delegate.codegen.cpp import render_program as render_cpp
from delegate.codegen.glsl import render_shader as render_glsl
from delegate.codegen.opencl import render_program as render_opencl
from delegate.codegen.target import GPU, Limits, Target
from delegate.codegen.wgsl import render_shader as render_wgsl
from delegate.executable import Executable

__all__ = [
    "GPU",
    "Executable",
    "KernelDevice",
    "Limits",
    "Program",
    "Target",
    "describe",
    "render_cpp",
    "render_glsl",
    "render_opencl",
    "render_wgsl",
]
