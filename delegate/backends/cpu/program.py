"""An executable in the processor's memory: its code and buffers, and the ways to call it."""

import ctypes
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from delegate.backends.base import SPARE_PAGE, IoType, NativeCall, NativeProgram
from delegate.backends.cpu.host import load_objects
from delegate.backends.cpu.linking import Linked, slots_of
from delegate.backends.cpu.pool import pools_of, resizing_library
from delegate.backends.cpu.resizer import Resizer
from delegate.backends.cpu.scratch import ScratchBuffer
from delegate.backends.cpu.structs import Struct
from delegate.executable import Executable
from delegate.graph import Array
from delegate.process.memory import aligned_bytes


class CompiledProgram(NativeProgram):
    def __init__(self, executable: Executable, threads: int) -> None:
        super().__init__(executable)
        self._code = load_objects(*executable.code)
        self._functions = list(map(self._code.address_of, executable.symbols))
        self._pools = pools_of(executable.runtime_library, threads)
        self._resizer: Resizer | None = None
        self._allocate(executable)
        self._link(executable)

    def _allocate(self, executable: Executable) -> None:
        constants = [(place, np.frombuffer(x, np.uint8)) for place, x in executable.constants]
        shared = {place.buffer: x for place, x in constants if place.buffer in executable.digests}
        sizes, constant = executable.buffer_sizes, {place.buffer for place, _ in constants}
        own = range(executable.zero_copy_buffers, len(sizes))
        scratch = [at for at in own if at not in constant]
        self._growing = {
            at: ScratchBuffer(resizing_library(executable.runtime_library))
            for at in scratch
            if executable.is_resizable
        }
        self._fixed = {
            at: shared[at] if at in shared else aligned_bytes(sizes[at])
            for at in own
            if at not in self._growing
        }
        self._fixed_scratch_bytes = sum(sizes[at] for at in scratch if at in self._fixed)
        for place, content in constants:
            if place.buffer not in shared:
                self._fixed[place.buffer][place.offset :][: len(content)] = content

    def _link(self, executable: Executable) -> None:
        bases = np.full(len(executable.buffer_sizes), SPARE_PAGE, np.int64)
        for at, array in self._fixed.items():
            bases[at] = array.ctypes.data
        for at, buffer in self._growing.items():
            bases[at] = buffer.fit(executable.buffer_sizes[at])
        linked = Linked(executable, self._functions, bases, self._pools)
        whole, part = linked.call(), linked.call()
        sized = replace(executable, code=(), constants=()) if executable.is_resizable else None
        # All at once, or an interrupt could leave a call that points into freed tables.
        self._linked, self._whole, self._part, self._sized = linked, whole, part, sized
        self.inputs, self.outputs = executable.inputs, executable.outputs
        self.step_count = len(executable.steps)

    @property
    def scratch_bytes(self) -> int:
        return self._fixed_scratch_bytes + sum(x.record.nbytes for x in self._growing.values())

    def warm_up(self) -> None:
        """Does nothing, as the code is already compiled."""

    def resize(self, sized: Executable) -> None:
        self._link(sized)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], steps: range) -> None:
        self._follow_buffers()
        self._linked.confine(self._part, steps)
        self._run(self._part, inputs, outputs)

    def run_whole(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        self._follow_buffers()
        if self._run(self._whole, inputs, outputs):
            status = ctypes.string_at(self._linked.status_address, self.outputs[-1].nbytes)
            outputs[-1].view(np.uint8)[:] = np.frombuffer(status, np.uint8)

    def native_call(
        self, types: Sequence[IoType], resizable: Executable | None = None
    ) -> NativeCall:
        pools = self._pools
        if resizable:
            if pools.workers > 1:  # another shape may have work to share
                pools.keep_one_idle()
            return self._resizer_for(resizable, types).native_call
        self._follow_buffers()
        call = self._linked.unattended_call(types, self.inputs[-1].nbytes)
        if call.record.pools:
            pools.keep_one_idle()
        memory, find = (call, self._linked), pools.library.address_of
        return NativeCall(pools.run_call, call.address, slots_of(call), memory, find)

    def release(self) -> None:
        self._fixed, self._growing, self._resizer = {}, {}, None
        self._code.close()

    def _resizer_for(self, resizable: Executable, types: Sequence[IoType]) -> Resizer:
        """Builds the program's one resizer when it is first needed, as that takes milliseconds."""
        assert self._sized, "the program is not resizable"
        if not self._resizer or self._resizer.types != tuple(types):
            bases = self._linked.bases.tolist()
            parts = self._functions, bases, self._growing, self._pools
            self._resizer = Resizer(resizable, self._sized, types, *parts)
        return self._resizer

    def _follow_buffers(self) -> None:
        """Links again if native code has moved a buffer."""
        if self._sized:
            sizes, bases = self._sized.buffer_sizes, self._linked.bases
            if any(x.fit(sizes[at]) != bases[at] for at, x in self._growing.items()):
                self._link(self._sized)

    def _run(self, call: Struct, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
        for name, arrays in (("input", inputs), ("output", outputs)):
            for io, array in itertools.zip_longest(call.arrays[name], arrays):
                io.external = array.ctypes.data if array is not None and array.size else 0
        return self._pools.run(call.record)
