"""Compiles kernels into object files: each only once, and on other cores while more are built."""

import hashlib
from collections import deque
from collections.abc import Sequence
from functools import cache, partial
from weakref import WeakKeyDictionary

from delegate.codegen.kernel import Kernel
from delegate.codegen.native import runtime_library
from delegate.codegen.native.toolchain import PARALLEL_COMPILES, compile_module
from delegate.codegen.render.llvm import module_of, render_function
from delegate.executable import Code
from delegate.process import forking
from delegate.process.cores import Job
from delegate.progress import counted
from delegate.targets.target import Processor

# Of LLVM IR. A larger module would keep the other cores waiting, and heed Ctrl-C later.
MODULE_CHARACTERS = 150_000
REMEMBERED_KERNELS = 4096


class _Module:
    def __init__(self) -> None:
        self.functions: dict[str, str] = {}
        self.declarations: set[str] = set()
        self.job: Job[bytes] | None = None

    def compile(self, processor: Processor) -> bytes:
        return compile_module(processor, module_of(self.functions, self.declarations))


class ObjectFiles:
    """The kernels compiled so far. Each is named by its text, so equal ones are found again."""

    def __init__(self, processor: Processor) -> None:
        self._processor, self._lock = processor, forking.renewed_lock()
        self._found: WeakKeyDictionary[Kernel, tuple[str, _Module]] = WeakKeyDictionary()
        self._modules: dict[str, _Module] = {}  # by function
        self._open, self._running = _Module(), deque[Job[bytes]]()

    def add(self, kernel: Kernel) -> tuple[str, _Module]:
        with self._lock:
            if kernel not in self._found:
                text = render_function(kernel, self._open.declarations, self._processor.is_arm)
                # An exported library links the kernels of several processors.
                named = f"{self._processor}{text}".encode()
                name = "kernel_" + hashlib.sha256(named).hexdigest()[:24]
                if name not in self._modules:
                    self._open.functions[name] = text
                module = self._modules[name] = self._modules.pop(name, self._open)
                self._found[kernel] = name, module
                if len(self._modules) > REMEMBERED_KERNELS:
                    del self._modules[next(iter(self._modules))]
                if sum(map(len, self._open.functions.values())) >= MODULE_CHARACTERS:
                    self._job_of(self._open)
            return self._found[kernel]

    def runtime_library(self, is_resizable: bool) -> bytes:
        if (last := self._open).functions:  # another core compiles the last kernels meanwhile
            self._job_of(last)
        return _runtime_library(self._processor, is_resizable)

    def code_for(self, kernels: Sequence[Kernel]) -> Code:
        found = [self.add(kernel) for kernel in counted(kernels, "compiling launch")]
        functions = {function: number for number, function in enumerate(dict.fromkeys(found))}
        modules = list(dict.fromkeys(module for _, module in functions))
        jobs = list(map(self._job_of, modules))
        files = [job.result() for job in counted(jobs, "compiling part")]
        for module in modules:  # no sooner, as a forked child may have to compile them itself
            module.functions = {}
        return Code(files, [functions[x] for x in found], [name for name, _ in functions])

    def _job_of(self, module: _Module) -> Job[bytes]:
        with self._lock:
            if module is self._open:
                self._open = _Module()
            while not module.job and len(self._running) >= PARALLEL_COMPILES:
                self._running.popleft().wait()
            if not module.job:
                module.job = Job(partial(module.compile, self._processor))
                self._running.append(module.job)
            return module.job


@cache
def _runtime_library(processor: Processor, is_resizable: bool) -> bytes:
    return compile_module(processor, runtime_library.source(processor.architecture, is_resizable))
