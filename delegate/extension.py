"""What another package needs to add a backend. See docs/extending.md."""

from delegate.backends.base import KernelDevice, Program, describe
from delegate.codegen.render.cpp import render_program as render_cpp
from delegate.codegen.render.glsl import render_shader as render_glsl
from delegate.codegen.render.opencl import render_program as render_opencl
from delegate.codegen.render.wgsl import render_shader as render_wgsl
from delegate.lowering.executable import Executable
from delegate.targets.target import GPU, Limits, Target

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
