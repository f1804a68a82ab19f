"""An executable in the processor's memory, described to the native code that runs it."""

import ctypes
import itertools
from collections.abc import Sequence
from ctypes import addressof, sizeof
from typing import Any

import numpy as np

from delegate.backends.base import IoType, NativeCall, NativeProgram
from delegate.backends.cpu.host import host_processor
from delegate.backends.cpu.pool import pools_of
from delegate.codegen.native import abi as native
from delegate.codegen.native.abi import Transfer
from delegate.codegen.native.runtime_library import WORD_BYTES
from delegate.codegen.native.toolchain import load_objects
from delegate.executable import Block, Executable, Place, RangeFlag, spans_of
from delegate.graph import Array
from delegate.process.memory import aligned_bytes, immortal

SHARED_EFFORT = 3000  # below this, waiting for each other costs threads more than they save
# A third of what is left makes few claims, and leaves little for the last thread to finish alone.
CLAIMS = 3
NEVER_SET = addressof(immortal(ctypes.c_int32()))  # stands for a status word


class _Call:
    """The struct of one native call, and the arrays that it points to."""

    def __init__(self) -> None:
        self.record, self.arrays = native.Call(), dict[str, Any]()

    def set(self, name: str, layout: Any, rows: Sequence[Sequence[int]]) -> None:
        self.arrays[name] = array = (layout * len(rows))(*map(tuple, rows))
        setattr(self.record, f"{name}s", addressof(array))
        setattr(self.record, f"{name}_count", len(rows))

    @property
    def bindings(self) -> list[native.IoBinding]:
        return [*self.arrays["input"], *self.arrays["output"]]


class CompiledProgram(NativeProgram):
    def __init__(self, executable: Executable, threads: int) -> None:
        super().__init__(executable)
        self._code = load_objects(host_processor(), *map(bytes, executable.code))
        self._functions = list(map(self._code.address_of, executable.symbols))
        self._pools, self._zero_copy = (
            pools_of(executable.runtime_library, threads),
            executable.zero_copy_buffers,
        )
        self._blocks, self._errors = executable.blocks, list(executable.errors)
        self._range_flags = executable.range_flags
        sizes = executable.buffer_sizes
        constants = [(place, np.frombuffer(x, np.uint8)) for place, x in executable.constants]
        shared = {place.buffer: x for place, x in constants if place.buffer in executable.digests}
        self._buffers = [
            shared[i] if i in shared else aligned_bytes(size if i >= self._zero_copy else 0)
            for i, size in enumerate(sizes)
        ]
        self._bases = np.array([buffer.ctypes.data for buffer in self._buffers], np.int64)
        for place, content in constants:
            if place.buffer not in shared:
                self._view(place)[: len(content)] = content
        self._link(executable, threads)
        plain = [IoType.STORED] * (len(self.inputs) + len(self.outputs))
        self._whole, self._part = self._call(plain), self._call(plain)
        self._part.set("error_flag", native.ErrorFlag, [])

    def _link(self, executable: Executable, threads: int) -> None:
        """Gives each step a table: the address of each binding, then its arguments."""
        words: list[int] = []
        starts, moving, bases = [], [], self._bases.tolist()
        for step in executable.steps:
            starts.append(len(words))
            places = enumerate(step.places, len(words))
            moving += [(at, place) for at, place in places if place.buffer < self._zero_copy]
            words += [*(bases[x.buffer] + x.offset for x in step.places), *step.arguments]
        self._tables = np.array(words, np.int64)
        tables = self._tables.ctypes.data
        self._relocations = [(tables + at * WORD_BYTES, *self._locate(x)) for at, x in moving]
        self._shared = [
            CLAIMS * (threads > 1 and step.threads > 1 and step.effort >= SHARED_EFFORT)
            for step in executable.steps
        ]
        rows = [
            (self._functions[step.function], tables + start * WORD_BYTES, step.threads, shared)
            for step, start, shared in zip(executable.steps, starts, self._shared, strict=True)
        ]
        self._steps = (native.Step * len(rows))(*(native.Step(*row) for row in rows))

    def warm_up(self) -> None:
        """Does nothing, as the code is already compiled."""

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], steps: range) -> None:
        self._part.set("block", native.Block, [self._block(steps, Block(steps.stop, 1))])
        self._run(self._part, inputs, outputs)

    def run_whole(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        if self._run(self._whole, inputs, outputs):
            status = outputs[-1].view(np.uint8)
            status[:] = self._view(self.outputs[-1])

    def native_call(self, types: Sequence[IoType]) -> NativeCall:
        status = len(self.inputs) - 1  # its place among the bindings
        call = self._call([*types[:status], IoType.STORED, *types[status:], IoType.STORED])
        error_flags = [(self._word(at), NEVER_SET) for at in self._errors]
        for at in self._range_flags.values():  # the verdict of range_check.damaged_tensors
            error_flags.append((self._word(at + RangeFlag.OVERFLOWED), NEVER_SET))
            error_flags.append(
                (self._word(at + RangeFlag.TINY), self._word(at + RangeFlag.HEALTHY))
            )
        call.set("error_flag", native.ErrorFlag, error_flags)
        call.record.waits_for_pools = True
        if call.record.pools:
            self._pools.keep_one_idle()
        bindings, zeros = call.bindings[:-1], np.zeros(self.inputs[-1].nbytes, np.uint8)
        bindings.pop(status).external = zeros.ctypes.data if zeros.size else 0
        slots = [addressof(io) + native.IoBinding.external.offset for io in bindings]
        function, find = self._pools.run_call, self._pools.library.address_of
        return NativeCall(function, addressof(call.record), slots, (call, zeros), find)

    def release(self) -> None:
        self._buffers = []
        self._code.close()

    def _run(self, call: _Call, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
        for name, arrays in (("input", inputs), ("output", outputs)):
            for io, array in itertools.zip_longest(call.arrays[name], arrays):
                io.external = array.ctypes.data if array is not None and array.size else 0
        return self._pools.run(call.record)

    def _call(self, types: Sequence[IoType]) -> _Call:
        bindings, bound = [], set()
        for place, kind in zip([*self.inputs, *self.outputs], types, strict=True):
            transfer = Transfer.INT64 if kind is IoType.INT64 else Transfer.COPY
            if place.buffer < self._zero_copy and place.buffer not in bound:
                transfer = Transfer.ZERO_COPY
                bound.add(place.buffer)
            finite = kind is IoType.FINITE and place.nbytes > 0
            bindings.append((0, *self._locate(place), place.nbytes, transfer, finite))
        call = _Call()
        call.set("input", native.IoBinding, bindings[: len(self.inputs)])
        call.set("output", native.IoBinding, bindings[len(self.inputs) :])
        call.set(
            "block", native.Block, list(map(self._block, spans_of(self._blocks), self._blocks))
        )
        call.set("relocation", native.Relocation, self._relocations)
        call.set("error_flag", native.ErrorFlag, [(self._word(x), NEVER_SET) for x in self._errors])
        call.record.pools = self._pools.address if any(self._shared) else 0
        return call

    def _block(self, steps: range, block: Block) -> tuple[int, ...]:
        first = addressof(self._steps) + steps.start * sizeof(native.Step)
        condition = NEVER_SET if block.condition is None else self._word(block.condition)
        return (
            first,
            len(steps),
            any(self._shared[steps.start : steps.stop]),
            condition,
            block.target,
        )

    def _locate(self, place: Place) -> tuple[int, int]:
        """The address of the word that holds a place's buffer, and the place's offset."""
        return self._bases.ctypes.data + place.buffer * WORD_BYTES, place.offset

    def _word(self, number: int) -> int:
        """The address of a status word."""
        return self._view(self.outputs[-1]).ctypes.data + number * sizeof(ctypes.c_int32)

    def _view(self, place: Place) -> Array:
        return self._buffers[place.buffer][place.offset : place.offset + place.nbytes]
