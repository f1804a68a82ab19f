"""The processor, as a device whose kernels LLVM compiles."""

from collections.abc import Sequence
from dataclasses import replace

from delegate.backends.base import KernelDevice, Program, describe
from delegate.backends.cpu.objects import ObjectFiles
from delegate.backends.cpu.processor import COMPILER, Processor
from delegate.backends.cpu.program import CompiledProgram
from delegate.codegen.kernel import Kernel
from delegate.codegen.render.llvm import render_module
from delegate.gpu_backend import GpuBackend
from delegate.lowering.executable import Blob, Executable
from delegate.process.cores import core_count
from delegate.report import DeviceKind
from delegate.targets.target import Target


class CompiledDevice(KernelDevice):
    source_suffix = ".ll"
    shares_host_memory = runs_natively = True

    def __init__(self, processor: Processor) -> None:
        name = f"{processor.architecture} CPU ({processor.name})"
        super().__init__(
            replace(describe(GpuBackend.CPU, name, COMPILER, DeviceKind.CPU), is_slow=False)
        )
        self.processor, self.target = processor, processor.target
        self._object_files = ObjectFiles(processor)

    def check_process(self) -> None:
        """A child starts its own helper threads."""

    @property
    def identity(self) -> str:
        return repr((self.processor, COMPILER))

    def target_for(self, threads: int) -> Target:
        schedule = replace(self.target.schedule, workers=min(threads, core_count()))
        return replace(self.target, schedule=schedule)

    def generated_source(self, kernels: Sequence[Kernel]) -> tuple[list[str], list[int]]:
        source, functions = render_module(kernels, self.processor.is_arm)
        return [source], functions

    def anticipate(self, kernel: Kernel) -> None:
        self._object_files.add(kernel)

    def compile(self, kernels: Sequence[Kernel]) -> tuple[list[Blob], list[int]]:
        return self._object_files.code_for(kernels)

    def load(self, executable: Executable, threads: int) -> Program:
        return CompiledProgram(self.processor, executable, min(threads, core_count()))
