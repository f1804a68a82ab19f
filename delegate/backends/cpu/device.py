"""Runs compiled kernels on the processor: a whole partition in one native call."""

import ctypes
import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from delegate.backends.base import KernelDevice, Program, describe
from delegate.backends.cpu.cores import core_count
from delegate.backends.cpu.pool import aligned_bytes, pools_of
from delegate.backends.cpu.processor import COMPILER, Processor
from delegate.backends.cpu.shared_state import Step
from delegate.codegen.kernel import Kernel
from delegate.codegen.render.llvm import render_module
from delegate.codegen.target import Target
from delegate.gpu_backend import GpuBackend
from delegate.graph import Array
from delegate.lowering.executable import Blob, Executable
from delegate.lowering.memory import Place
from delegate.report import DeviceKind

SHARED_EFFORT = 3000  # below this, waiting for each other costs threads more than they save
WORD_BYTES, STEP_BYTES = 8, ctypes.sizeof(Step)


class CompiledDevice(KernelDevice):
    source_suffix = ".ll"
    shares_host_memory = True

    def __init__(self, processor: Processor) -> None:
        name = f"{processor.architecture} CPU ({processor.name})"
        super().__init__(
            replace(describe(GpuBackend.CPU, name, COMPILER, DeviceKind.CPU), is_slow=False)
        )
        self.processor, self.target = processor, processor.target

    def check_process(self) -> None:
        """A child starts its own helper threads."""

    @property
    def identity(self) -> str:
        return repr((self.processor, COMPILER))

    def target_for(self, threads: int) -> Target:
        schedule = replace(self.target.schedule, workers=min(threads, core_count()))
        return replace(self.target, schedule=schedule)

    def generated_source(self, kernels: Sequence[Kernel]) -> tuple[list[str], list[int]]:
        source, functions = render_module(kernels)
        return [source], functions

    def compile(self, kernels: Sequence[Kernel]) -> tuple[list[Blob], list[int]]:
        (source,), functions = self.generated_source(kernels)
        return [self.processor.compile(source)], functions

    def load(self, executable: Executable, threads: int) -> Program:
        return CompiledProgram(self.processor, executable, min(threads, core_count()))


class CompiledProgram(Program):
    def __init__(self, processor: Processor, executable: Executable, threads: int) -> None:
        super().__init__(executable)
        self._pools, self._lent = pools_of(threads), executable.lent
        self._code = processor.load(bytes(executable.code[0]))
        sizes = executable.buffer_sizes
        self._buffers = [aligned_bytes(n if i >= self._lent else 0) for i, n in enumerate(sizes)]
        for place, content in executable.constants:
            self._view(place)[: len(content)] = np.frombuffer(content, np.uint8)

        # Each word of the tables is an offset into a buffer. An argument's buffer starts at zero.
        words: list[tuple[int, int]] = []
        starts = []
        for step in executable.steps:
            starts.append(len(words))
            words += [(place.buffer, place.offset) for place in step.places]
            words += [(len(sizes), number) for number in step.arguments]
        self._bases, self._offsets = np.array(words, np.int64).reshape(-1, 2).T
        self._tables = np.zeros(len(words), np.int64)
        functions = {step.function for step in executable.steps}
        addresses = {n: self._code.address_of(f"kernel{n}") for n in functions}
        tables = self._tables.ctypes.data
        self._shared = [
            threads > 1 and step.threads > 1 and step.effort >= SHARED_EFFORT
            for step in executable.steps
        ]
        rows = [
            Step(addresses[step.function], tables + start * WORD_BYTES, step.threads, shared)
            for step, start, shared in zip(executable.steps, starts, self._shared, strict=True)
        ]
        self._steps = (Step * len(rows))(*rows)
        self._first_step = ctypes.addressof(self._steps)
        self._bound: list[Array] = []
        self._bind((), ())

    def warm_up(self) -> None:
        """There is no driver."""

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], steps: range) -> None:
        arrays = [*inputs, *outputs]
        if len(arrays) != len(self._bound) or not all(map(operator.is_, arrays, self._bound)):
            self._bind(inputs, outputs)
        for source, sink in self._copies_in:
            sink[...] = source
        if steps:
            first = self._first_step + steps.start * STEP_BYTES
            self._pools.run(first, len(steps), True in self._shared[steps.start : steps.stop])
        for source, sink in self._copies_out:
            sink[...] = source

    def _bind(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Makes the caller's arrays the lent buffers, and lists the copies that remain."""
        lenders: dict[int, Array] = {}

        def pairs(arrays: Sequence[Array], places: Sequence[Place]) -> list[tuple[Array, Array]]:
            copied = []
            for array, place in zip(arrays, places, strict=False):
                if not array.size:
                    continue
                own = np.frombuffer(array, np.uint8)
                if place.buffer < self._lent and place.buffer not in lenders:
                    lenders[place.buffer] = self._buffers[place.buffer] = own
                else:
                    copied.append((own, self._view(place)))
            return copied

        first_time, self._bound = not self._tables.any(), []
        self._copies_in = pairs(inputs, self.inputs)
        self._copies_out = [(ours, theirs) for theirs, ours in pairs(outputs, self.outputs)]
        if lenders or first_time:
            bases = np.array([*(buffer.ctypes.data for buffer in self._buffers), 0], np.int64)
            self._tables[:] = bases[self._bases] + self._offsets
        self._bound = [*inputs, *outputs]

    def _view(self, place: Place) -> Array:
        return self._buffers[place.buffer][place.offset : place.offset + place.nbytes]

    def release(self) -> None:
        self._buffers, self._bound, self._copies_in, self._copies_out = [], [], [], []
        self._code.close()
