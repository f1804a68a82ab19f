"""Turns kernels into the code that a platform loads: object files, or source for a GPU's driver."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from delegate.codegen.kernel import Kernel, render_distinct
from delegate.executable import Code
from delegate.executable.weights import Blob
from delegate.gpu_backend import GpuBackend
from delegate.process import interrupts
from delegate.targets.target import GpuApi, Limits, Processor

Kernels = Sequence[Kernel]
Sources = tuple[list[str], list[int]]  # the texts, and the number of each kernel's function

LANGUAGES = {  # each API's renderer, and the suffix of its files
    GpuBackend.OPENCL: ("opencl", ".cl"),
    GpuBackend.OPENGL: ("glsl", ".comp"),
    GpuBackend.VULKAN: ("wgsl", ".wgsl"),
    GpuBackend.CUDA: ("cpp", ".cpp"),
    GpuBackend.ROCM: ("cpp", ".cpp"),
}


def _renderer(name: str) -> Any:
    return interrupts.import_late(f"delegate.codegen.render.{name}")  # a process needs only one


class Emitter(ABC):
    """The code generator of one platform."""

    suffix: str  # of a file with its source

    @abstractmethod
    def sources(self, kernels: Kernels) -> Sources:
        """The texts that the code is made from."""

    def anticipate(self, kernel: Kernel) -> None:  # noqa: B027
        """May start on a kernel that `emit` will be given, while others are still being built."""

    def runtime_library(self, is_resizable: bool) -> Blob:
        """The native code, besides the kernels, that runs an executable."""
        return b""

    def emit(self, kernels: Kernels) -> Code:
        return self._code(kernels)

    def _code(self, kernels: Kernels) -> Code:
        texts, functions = self.sources(kernels)
        return Code([text.encode() for text in texts], functions)


class _GpuEmitter(Emitter):
    """Gives one program with a function for each kernel, or a shader for each."""

    def __init__(self, api: GpuApi, limits: Limits) -> None:
        language, self.suffix = LANGUAGES[api.backend]
        self._api, self._limits, self._render = api, limits, _renderer(language)

    def sources(self, kernels: Kernels) -> Sources:
        if self._api.backend in (GpuBackend.OPENGL, GpuBackend.VULKAN):
            return render_distinct(kernels, self._shader)
        source, functions = self._render.render_program(kernels)
        return [source], functions

    def _shader(self, kernel: Kernel) -> str:
        api, language = self._api, self._render
        sliced = kernel.sizes is not None or api.must_slice(
            kernel.effort, kernel.groups, self._limits
        )
        render = language.render_sliced if sliced else language.render_shader
        if api.backend is GpuBackend.VULKAN:
            return render(kernel)
        text = render(kernel, api.embedded)
        return text if api.readonly_buffers else language.without_readonly(text)


class CpuEmitter(Emitter):
    """Gives object files. It compiles no kernel twice, so one that is kept gets quicker."""

    suffix = ".ll"

    def __init__(self, processor: Processor) -> None:
        module = interrupts.import_late("delegate.compiler.object_files")  # only this needs LLVM
        self._processor, self._object_files = processor, module.ObjectFiles(processor)

    def sources(self, kernels: Kernels) -> Sources:
        source, functions = _renderer("llvm").render_module(kernels, self._processor.is_arm)
        return [source], functions

    def anticipate(self, kernel: Kernel) -> None:
        self._object_files.add(kernel)

    def _code(self, kernels: Kernels) -> Code:
        return self._object_files.code_for(kernels)

    def runtime_library(self, is_resizable: bool) -> Blob:
        return self._object_files.runtime_library(is_resizable)


class ForeignEmitter(Emitter):
    """Calls another package's compiler. Its language is not known, so it is shown as OpenCL C."""

    suffix = ".cl"

    def __init__(self, compiler: Callable[[Kernels], tuple[Sequence[Blob], list[int]]]) -> None:
        self._compiler = compiler

    def sources(self, kernels: Kernels) -> Sources:
        source, functions = _renderer("opencl").render_program(kernels)
        return [source], functions

    def _code(self, kernels: Kernels) -> Code:
        return Code(*self._compiler(kernels))


def emitter_for(platform: Processor | GpuApi | None, limits: Limits) -> Emitter:
    """A new emitter, whose code depends on nothing that was compiled before."""
    if platform is None:
        raise ValueError("the target names no platform to generate code for")
    if isinstance(platform, Processor):
        return CpuEmitter(platform)
    return _GpuEmitter(platform, limits)


_kept = cache(CpuEmitter)


def shared_emitter(platform: Processor | GpuApi, limits: Limits) -> Emitter:
    """The process's own emitter, through which other shapes and models reuse compiled kernels."""
    return _kept(platform) if isinstance(platform, Processor) else emitter_for(platform, limits)
