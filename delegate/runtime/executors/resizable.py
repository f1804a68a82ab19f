"""Runs a graph with symbolic shapes as kernels that take their sizes as arguments."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from delegate.backends.base import KernelDevice, NativeCall, NativeProgram
from delegate.compiler.shape_arithmetic import TYPES
from delegate.errors import DeviceError
from delegate.executable import Executable, spans_of
from delegate.executable.sizing import Sizing
from delegate.graph import Array, Graph, Shape
from delegate.lowering.float16.policy import Precision
from delegate.lowering.pieces import cut_arrays
from delegate.runtime.executors.base import Outputs, Settings
from delegate.runtime.executors.interpreting import InterpretingExecutor
from delegate.runtime.executors.kernels import KernelExecutor
from delegate.runtime.executors.profiling import time_steps

log = logging.getLogger(__name__)


class ResizableExecutor(KernelExecutor):
    def __init__(
        self, graph: Graph, device: KernelDevice, settings: Settings, precision: Precision
    ) -> None:
        assert graph.origin
        self._whole, self._shapes, self._values, _ = graph.origin
        self._is_stale = False  # whether the program has yet to be given the present sizes
        super().__init__(graph, device, settings, precision)

    def resize(self, shapes: Sequence[Shape], values: Mapping[int, Array]) -> list[Shape] | None:
        if tuple(shapes) != self._shapes or values:
            self._shapes, self._values, self._is_stale = tuple(shapes), values, True
            self._fits = self._start(self._sizing)
        outputs = self._sizing.executable.output_tensors
        return [*map(self._sizing.shape_of, outputs)] if self._fits else None

    def run(self, inputs: Sequence[Array], outputs: Outputs) -> set[int]:
        if self._sizing.executable.assignments:
            return self._run_growing(inputs, outputs)
        if self._is_stale:
            self._load_sizes()
        return super().run(inputs, outputs)

    @property
    def memory_bytes(self) -> int:
        # The fast path may have grown the buffers since they were last sized here.
        grown = self._program.scratch_bytes if isinstance(self._program, NativeProgram) else 0
        return max(grown, super().memory_bytes)

    def native_call(self) -> NativeCall | None:
        readable = all(each.dtype.name in TYPES for each in self._values.values())
        return super().native_call() if readable else None

    def _prepare_native_call(self, program: NativeProgram) -> NativeCall:
        self._is_stale = True  # native code gives the program other sizes
        return program.native_call(self._io_types, self._sizing.executable)

    def _suits(self, executable: Executable) -> bool:
        return self._start(Sizing(executable))

    def _first_sized(self, executable: Executable) -> Executable:
        self._sizing = Sizing(executable)
        self._fits = self._start(self._sizing)
        if not self._fits:
            raise DeviceError("its tensors do not fit the device's buffers")
        return self._sizing.sized()

    def _start(self, sizing: Sizing) -> bool:
        return sizing.start([*self._shapes, *(each.shape for each in self._tables)], self._values)

    def _load_sizes(self) -> None:
        self._sized, self._is_stale = self._sizing.sized(), False
        self._program.resize(self._sized)

    def _run_growing(self, inputs: Sequence[Array], outputs: Outputs) -> set[int]:
        """Runs a call whose loop grows tensors, and starts again if they outgrow their room."""
        sources = [*cut_arrays(inputs, self._piece_bytes), self._clear_status]
        ended = False
        while self._start(self._sizing):
            self._load_sizes()
            if (ended := self._run_blocks(sources)) or not self._sizing.make_room():
                break
        if not ended:
            log.info("a loop has reached shapes that its kernels cannot take")
            return InterpretingExecutor(self._whole).run(inputs, outputs)
        self._calls += self._profiling
        for position, tensor in enumerate(self._sized.output_tensors):
            if outputs[position].shape != tensor.shape:
                outputs[position] = np.empty(tensor.shape, tensor.dtype)
        self._program.run((), [*cut_arrays(outputs, self._piece_bytes), self._status], range(0))
        return self._verdict()

    def _run_blocks(self, sources: Sequence[Array]) -> bool:
        """Follows the jumps, and says whether the call ended, if only in an error."""
        sizing, program, number = self._sizing, self._program, 0
        status: list[Array] = [*[np.empty(0)] * (len(self._sized.outputs) - 1), self._status]
        program.run(sources, (), range(0))
        while number < len(self._sized.blocks):
            if not sizing.admits(number):
                return False
            block, steps = self._sized.blocks[number], spans_of(self._sized.blocks)[number]
            if self._profiling:
                self._seconds += time_steps(program, self._sized.layers, steps)
            program.run((), status, range(0) if self._profiling else steps)
            if self._status[list(self._errors)].any():  # the loop might never end
                return True
            if sizing.assign(number):
                if sizing.is_cramped:
                    return False
                self._load_sizes()
            goes_on = block.condition is not None and self._status[block.condition]
            number = number + 1 if goes_on else block.target
        return True
