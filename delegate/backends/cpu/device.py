"""The processor, as a device that runs compiled kernels."""

from dataclasses import replace

from delegate.backends.base import KernelDevice, Program, describe
from delegate.backends.cpu.host import compiler
from delegate.backends.cpu.program import CompiledProgram
from delegate.executable import Executable
from delegate.gpu_backend import GpuBackend
from delegate.process.cores import core_count
from delegate.report import DeviceKind
from delegate.targets.cpu import cpu_target
from delegate.targets.target import Processor, Target


class CompiledDevice(KernelDevice):
    resizes = True
    shares_host_memory = binds_any_address = True

    def __init__(self, processor: Processor) -> None:
        name = f"{processor.architecture} CPU ({processor.name})"
        super().__init__(
            replace(describe(GpuBackend.CPU, name, compiler(), DeviceKind.CPU), is_slow=False)
        )
        self.processor, self.target = processor, cpu_target(processor)

    def check_process(self) -> None:
        """Allows a forked child, which starts helper threads of its own."""

    @property
    def identity(self) -> str:
        return repr((self.processor, compiler()))

    def target_for(self, threads: int) -> Target:
        schedule = replace(self.target.schedule, workers=min(threads, core_count()))
        return replace(self.target, schedule=schedule)

    def load(self, executable: Executable, threads: int) -> Program:
        self.check_platform(executable)
        return CompiledProgram(executable, min(threads, core_count()))
