"""What another package needs to add a backend. See docs/extending.md."""

from collections.abc import Sequence

from delegate.backends.base import KernelDevice, Program, describe
from delegate.codegen.kernel import Kernel
from delegate.codegen.render import opencl
from delegate.codegen.render.cpp import render_program as render_cpp
from delegate.codegen.render.glsl import render_shader as render_glsl
from delegate.codegen.render.wgsl import render_shader as render_wgsl
from delegate.executable import Executable
from delegate.targets.gpu import GPU
from delegate.targets.target import Limits, Target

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


def render_opencl(kernels: Sequence[Kernel], for_processor: bool = False) -> tuple[str, list[int]]:
    """Renders the kernels as one OpenCL C program, and gives the number of each one's function.

    `kernel<number>` takes a buffer and a byte offset for each place, then the integer arguments.
    Every device gets the same source, so `for_processor` is accepted and has no effect.
    """
    return opencl.render_program(kernels)
