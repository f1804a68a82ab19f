"""An executable in the processor's memory, described to the native code that runs it."""

import ctypes
import itertools
from collections.abc import Sequence
from ctypes import addressof, sizeof
from typing import Any

import numpy as np

from delegate.backends.base import EndType, NativeCall, NativeProgram
from delegate.backends.cpu import objects
from delegate.backends.cpu import shared_state as native
from delegate.backends.cpu.calling import WORD_BYTES
from delegate.backends.cpu.pool import pools_of
from delegate.backends.cpu.processor import Processor
from delegate.backends.cpu.shared_state import Transfer
from delegate.graph import Array
from delegate.lowering.executable import Executable
from delegate.lowering.float16.range_check import Flag
from delegate.lowering.memory import Place
from delegate.lowering.plan import Block, spans_of
from delegate.process.memory import aligned_bytes, immortal

SHARED_EFFORT = 3000  # below this, waiting for each other costs threads more than they save
# A third of what is left makes few claims, and leaves little for the last thread to finish alone.
CLAIMS, UNEVEN_CLAIMS = 3, 16
NEVER_SET = addressof(immortal(ctypes.c_int32()))  # stands for a status word


class _Call:
    """A Call, and the arrays that it points to."""

    def __init__(self) -> None:
        self.record, self.arrays = native.Call(), dict[str, Any]()

    def set(self, name: str, layout: Any, rows: Sequence[Sequence[int]]) -> None:
        self.arrays[name] = array = (layout * len(rows))(*map(tuple, rows))
        setattr(self.record, f"{name}s", addressof(array))
        setattr(self.record, f"{name}_count", len(rows))

    @property
    def ends(self) -> list[native.End]:
        return [*self.arrays["input"], *self.arrays["output"]]


class CompiledProgram(NativeProgram):
    skips_empty_arrays = True

    def __init__(self, processor: Processor, executable: Executable, threads: int) -> None:
        super().__init__(executable)
        self._functions, self._unload = objects.load(processor, executable.code)
        self._pools, self._lent = pools_of(threads), executable.lent
        self._blocks, self._failures = executable.blocks, executable.failures
        self._watched = executable.watched
        sizes = executable.buffer_sizes
        shared = {i: np.frombuffer(x, np.uint8) for i, (_, x) in executable.shared_weights.items()}
        self._buffers = [
            shared[i] if i in shared else aligned_bytes(size if i >= self._lent else 0)
            for i, size in enumerate(sizes)
        ]
        self._bases = np.array([buffer.ctypes.data for buffer in self._buffers], np.int64)
        for place, content in executable.own_constants:
            self._view(place)[: len(content)] = np.frombuffer(content, np.uint8)
        self._link(executable, threads)
        plain = [EndType.STORED] * (len(self.inputs) + len(self.outputs))
        self._whole, self._part = self._call(plain), self._call(plain)
        self._part.set("alarm", native.Alarm, [])

    def _link(self, executable: Executable, threads: int) -> None:
        """Gives each step a table: the address of each binding, then its arguments."""
        words: list[int] = []
        starts, lent, bases = [], [], self._bases.tolist()
        for step in executable.steps:
            starts.append(len(words))
            places = enumerate(step.places, len(words))
            lent += [(at, place) for at, place in places if place.buffer < self._lent]
            words += [*(bases[x.buffer] + x.offset for x in step.places), *step.arguments]
        self._tables = np.array(words, np.int64)
        tables = self._tables.ctypes.data
        self._relocations = [(tables + at * WORD_BYTES, *self._locate(x)) for at, x in lent]
        claims = UNEVEN_CLAIMS if executable.is_uneven else CLAIMS
        self._shared = [
            claims * (threads > 1 and step.threads > 1 and step.effort >= SHARED_EFFORT)
            for step in executable.steps
        ]
        rows = [
            (self._functions[step.function], tables + start * WORD_BYTES, step.threads, shared)
            for step, start, shared in zip(executable.steps, starts, self._shared, strict=True)
        ]
        self._steps = (native.Step * len(rows))(*(native.Step(*row) for row in rows))

    def warm_up(self) -> None:
        """There is no driver."""

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], steps: range) -> None:
        self._part.set("block", native.Block, [self._block(steps, Block(steps.stop, 1))])
        self._run(self._part, inputs, outputs)

    def run_whole(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        if self._run(self._whole, inputs, outputs):
            status = outputs[-1].view(np.uint8)
            status[:] = self._view(self.outputs[-1])

    def native_call(self, types: Sequence[EndType]) -> NativeCall:
        status = len(self.inputs) - 1  # its place among the ends
        call = self._call([*types[:status], EndType.STORED, *types[status:], EndType.STORED])
        alarms = [(self._word(at), NEVER_SET) for at in self._failures.values()]
        for at in self._watched.values():  # the verdict of guard.damaged_tensors
            alarms.append((self._word(at + Flag.OVERFLOWED), NEVER_SET))
            alarms.append((self._word(at + Flag.TINY), self._word(at + Flag.HEALTHY)))
        call.set("alarm", native.Alarm, alarms)
        call.record.waits_for_pools = True
        if call.record.pools:
            self._pools.keep_one_idle()
        ends, zeros = call.ends[:-1], np.zeros(self.inputs[-1].nbytes, np.uint8)
        ends.pop(status).theirs = zeros.ctypes.data if zeros.size else 0
        slots = [addressof(end) + native.End.theirs.offset for end in ends]
        return NativeCall(self._pools.run_call, addressof(call.record), slots, (call, zeros))

    def release(self) -> None:
        self._buffers = []
        self._unload()

    def _run(self, call: _Call, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
        for name, arrays in (("input", inputs), ("output", outputs)):
            for end, array in itertools.zip_longest(call.arrays[name], arrays):
                end.theirs = array.ctypes.data if array is not None and array.size else 0
        return self._pools.run(call.record)

    def _call(self, types: Sequence[EndType]) -> _Call:
        ends, borrowed = [], set()
        for place, kind in zip([*self.inputs, *self.outputs], types, strict=True):
            transfer = Transfer.INT64 if kind is EndType.INT64 else Transfer.COPY
            if place.buffer < self._lent and place.buffer not in borrowed:
                transfer = Transfer.LEND
                borrowed.add(place.buffer)
            finite = kind is EndType.FINITE and place.nbytes > 0
            ends.append((0, *self._locate(place), place.nbytes, transfer, finite))
        call = _Call()
        call.set("input", native.End, ends[: len(self.inputs)])
        call.set("output", native.End, ends[len(self.inputs) :])
        call.set(
            "block", native.Block, list(map(self._block, spans_of(self._blocks), self._blocks))
        )
        call.set("relocation", native.Relocation, self._relocations)
        call.set(
            "alarm", native.Alarm, [(self._word(x), NEVER_SET) for x in self._failures.values()]
        )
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
        """The word that holds its buffer's address, and its offset."""
        return self._bases.ctypes.data + place.buffer * WORD_BYTES, place.offset

    def _word(self, number: int) -> int:
        """The address of a status word."""
        return self._view(self.outputs[-1]).ctypes.data + number * sizeof(ctypes.c_int32)

    def _view(self, place: Place) -> Array:
        return self._buffers[place.buffer][place.offset : place.offset + place.nbytes]
