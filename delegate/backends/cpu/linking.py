"""An executable's steps, described with addresses for the native code that runs them."""

import ctypes
import itertools
from collections.abc import Sequence
from ctypes import addressof, sizeof

import numpy as np

from delegate.backends.base import IoType
from delegate.backends.cpu.pool import Pools
from delegate.backends.cpu.structs import Struct, array_of, field_address
from delegate.codegen.native import abi as native
from delegate.codegen.native.abi import WORD_BYTES
from delegate.codegen.native.scheduler import CLAIMS, SHARED_EFFORT
from delegate.executable import Executable, Place, RangeFlag, spans_of
from delegate.graph import Array
from delegate.process.memory import FREE, MALLOC, immortal

NEVER_SET = addressof(immortal(ctypes.c_int32()))  # stands for a status word


class Linked:
    """The tables, steps, jobs and blocks of an executable, and the calls that run them.

    `bases` has the address of each buffer. A call writes those of the zero-copy ones.
    """

    def __init__(
        self, executable: Executable, functions: Sequence[int], bases: Array, pools: Pools
    ) -> None:
        self._inputs, self._outputs = executable.inputs, executable.outputs
        self._errors, self._range_flags = list(executable.errors), executable.range_flags
        self._zero_copy, self.bases, self._pools = executable.zero_copy_buffers, bases, pools
        self.status_address = int(bases[self._outputs[-1].buffer]) + self._outputs[-1].offset
        self._link_steps(executable, functions)
        self._link_blocks(executable)

    def _link_steps(self, executable: Executable, functions: Sequence[int]) -> None:
        """Gives each step a table: the address of each binding, then its arguments."""
        words: list[int] = []
        starts, moving, bases = [], [], self.bases.tolist()
        for step in executable.steps:
            starts.append(len(words))
            places = enumerate(step.places, len(words))
            moving += [(at, place) for at, place in places if place.buffer < self._zero_copy]
            words += [*(bases[x.buffer] + x.offset for x in step.places), *step.arguments]
        self._tables = np.array(words, np.int64)
        tables = self._tables.ctypes.data
        self._relocations = [(tables + at * WORD_BYTES, *self._locate(x)) for at, x in moving]
        self._shared = [
            CLAIMS * (self._pools.workers > 1 and x.threads > 1 and x.effort >= SHARED_EFFORT)
            for x in executable.steps
        ]
        rows = [
            (functions[step.function], tables + start * WORD_BYTES, max(step.threads, 0), shared)
            for step, start, shared in zip(executable.steps, starts, self._shared, strict=True)
        ]
        self.steps = array_of(native.Step, rows)
        for at in (at for repeat in executable.repeats for at in repeat.counting):
            first_argument = len(executable.steps[at].places) * WORD_BYTES
            self.steps[at].counter = self.steps[at].table + first_argument

    def _link_blocks(self, executable: Executable) -> None:
        """Cuts each block into jobs, so that a repeat has one to itself."""
        edges = {at for repeat in executable.repeats for at in (repeat.first, repeat.end)}
        cuts = [
            sorted({span.start, span.stop, *filter(span.__contains__, edges)})
            for span in spans_of(executable.blocks)
        ]
        spans = [[*itertools.starmap(range, itertools.pairwise(each))] for each in cuts]
        self.job_spans = [*itertools.chain(*spans)]
        self.jobs = array_of(native.Job, map(self._job, self.job_spans))
        self._blocks, first = [], addressof(self.jobs)
        for block, own in zip(executable.blocks, spans, strict=True):
            condition = NEVER_SET if block.condition is None else self._word(block.condition)
            self._blocks.append((first, len(own), condition, block.target))
            first += len(own) * sizeof(native.Job)

    def call(self, types: Sequence[IoType] | None = None) -> Struct:
        """A call of every block, given the type of each input and output but the status."""
        places, status = [*self._inputs, *self._outputs], len(self._inputs) - 1
        kinds = [IoType.STORED] * len(places)
        if types is not None:
            kinds = [*types[:status], IoType.STORED, *types[status:], IoType.STORED]
        # A buffer that holds an input and an output is the output's, as kernels may write to it.
        owners = {place.buffer: at for at, place in enumerate(places)}
        bindings = []
        for at, (place, kind) in enumerate(zip(places, kinds, strict=True)):
            is_zero_copy = place.buffer < self._zero_copy and owners[place.buffer] == at
            bindings.append(
                (0, *self._locate(place), place.nbytes, is_zero_copy, kind is IoType.FINITE)
            )
        call = Struct(native.Call(malloc=MALLOC, free=FREE))
        call.record.pools = self._pools.address if any(self._shared) else 0
        call.set("input", native.IoBinding, bindings[: len(self._inputs)])
        call.set("output", native.IoBinding, bindings[len(self._inputs) :])
        call.set("block", native.Block, self._blocks)
        call.set("relocation", native.Relocation, self._relocations)
        call.set("error_flag", native.ErrorFlag, [(self._word(x), NEVER_SET) for x in self._errors])
        return call

    def confine(self, call: Struct, steps: range) -> None:
        """Makes a call run just those steps, and heed no error flag."""
        job = call.arrays["job"] = native.Job(*self._job(steps))
        call.set("block", native.Block, [(addressof(job), 1, NEVER_SET, 1)])
        call.set("error_flag", native.ErrorFlag, [])

    def unattended_call(self, types: Sequence[IoType], status_bytes: int) -> Struct:
        """A call that clears the status itself, and stops on anything that Python must see."""
        call = self.call(types)
        error_flags = [(self._word(at), NEVER_SET) for at in self._errors]
        for at in self._range_flags.values():  # the verdict of range_check.damaged_tensors
            tiny, healthy = (self._word(at + x) for x in (RangeFlag.TINY, RangeFlag.HEALTHY))
            error_flags += [(self._word(at + RangeFlag.OVERFLOWED), NEVER_SET), (tiny, healthy)]
        call.set("error_flag", native.ErrorFlag, error_flags)
        call.record.waits_for_pools = True
        zeros = call.arrays["zeros"] = ctypes.create_string_buffer(status_bytes)
        call.arrays["input"][-1].external = addressof(zeros) if status_bytes else 0
        return call

    def _job(self, steps: range) -> tuple[int, ...]:
        first = addressof(self.steps) + steps.start * sizeof(native.Step)
        return first, len(steps), 1, any(self._shared[steps.start : steps.stop])

    def _locate(self, place: Place) -> tuple[int, int]:
        """The address of the word that holds a place's buffer, and the place's offset."""
        return self.bases.ctypes.data + place.buffer * WORD_BYTES, place.offset

    def _word(self, number: int) -> int:
        """The address of a status word."""
        return self.status_address + number * sizeof(ctypes.c_int32)


def slots_of(call: Struct) -> list[int]:
    """The words that take the address of each input and then of each output, but the status."""
    bindings = [*call.arrays["input"][:-1], *call.arrays["output"][:-1]]
    return [field_address(each, "external") for each in bindings]
