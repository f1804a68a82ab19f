"""Describes a resizable executable to the runtime library, which then sizes each call by itself."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from ctypes import PYFUNCTYPE, addressof, c_int32, c_void_p
from typing import Any

import numpy as np

from delegate.backends.base import IoType, NativeCall, Ports
from delegate.backends.cpu.linking import NEVER_SET, Linked, slots_of
from delegate.backends.cpu.pool import Pools, resizing_library
from delegate.backends.cpu.registers import Instruction, Registers
from delegate.backends.cpu.scratch import ScratchBuffer
from delegate.backends.cpu.structs import Struct, array_of, field_address
from delegate.codegen.native.abi import WORD_BYTES
from delegate.codegen.native.resizing import abi as native
from delegate.executable import WHOLE_CALL, Executable, TensorInfo
from delegate.executable.formulas import Formula, Operator

Patch = tuple[int, int, int]  # the address of a word, and the two registers whose sum it holds


class Resizer:
    """A native call that takes many shapes. It has steps of its own, and the program's buffers.

    The executable is linked as it stands, with registers' numbers where sizes belong. Each such
    word then gets a patch, which is applied once and again whenever its registers change.
    """

    def __init__(
        self,
        executable: Executable,
        sized: Executable,
        types: Sequence[IoType],
        functions: Sequence[int],
        bases: Sequence[int],
        scratch: Mapping[int, ScratchBuffer],
        pools: Pools,
    ) -> None:
        self.types, self._memory = tuple(types), list[Any]()
        x, status_bytes = executable, sized.inputs[-1].nbytes
        # At most: each buffer's address, the status's and each of its words', turns and values.
        spare = len(bases) + status_bytes + len(x.repeats) + len(x.assignments) + 1
        self._registers = registers = Registers(x.formulas, spare)
        # The buffers' addresses are registers too, so that a patch can add an offset to one.
        self._bases = [registers.add(Formula(Operator.CONSTANT, each)) for each in bases]
        own_bases = registers.values[self._bases[0] :][: len(bases)]
        self._linked = linked = Linked(x, functions, own_bases, pools)
        self._call = call = linked.unattended_call(types, status_bytes)
        self._turns = {
            range(each.first, each.end): registers.add(
                Formula(Operator.MAXIMUM, each.turns, registers.zero)
            )
            for each in x.repeats
        }
        self._patches = [*self._step_patches(x), *self._io_patches(x), *self._status_patches(x)]
        self._step_sizes = [
            (addressof(step), each.threads, each.effort if pools.workers > 1 else registers.zero)
            for step, each in zip(linked.steps, x.steps, strict=True)
        ]
        registers.keep_only(self._wanted(x))

        library = resizing_library(x.runtime_library)
        self._struct = struct = Struct(native.Resizer(call.address, pools.run_call))
        record = struct.record
        record.registers = registers.address
        record.pools = pools.address if pools.workers > 1 else 0
        record.jobs, record.job_count = addressof(linked.jobs), len(linked.jobs)
        _, growing = registers.affected_by(registers.of_kind(Operator.STATE))
        work = [*self._turns.values(), *(at for y in x.steps for at in (y.threads, y.effort))]
        record.grows = not growing.isdisjoint(work)
        ports = self._describe_ports(x, sized, growing)
        self._describe_memory(x, scratch)
        self._describe_stages(x)
        call.record.follow = library.address_of("follow_block")
        call.record.follower = struct.address
        self._apply_every_patch(library.address_of("apply_update"))

        memory = struct, call, linked, registers, self._memory, scratch
        run, find = library.address_of("run_resizable"), library.address_of
        self.native_call = NativeCall(run, struct.address, slots_of(call), memory, find, ports)

    def _apply_every_patch(self, apply_update: int) -> None:
        """Gives the constant registers and their words the values that no later update touches."""
        registers = self._registers
        rooms = registers.of_kind(Operator.ROOM)  # they would keep what made-up shapes need
        update = self._update(set(range(len(registers.formulas))).difference(rooms))
        PYFUNCTYPE(None, c_void_p, c_void_p)(apply_update)(registers.address, update.address)
        self._memory.remove(update)

    def _step_patches(self, executable: Executable) -> Iterator[Patch]:
        linked, zero = self._linked, self._registers.zero
        relocations = {each.word: each for each in self._call.arrays["relocation"]}
        for step, own in zip(executable.steps, linked.steps, strict=True):
            sums = [(self._bases[place.buffer], place.offset) for place in step.places]
            sums += [(argument, zero) for argument in step.arguments]
            for word, (a, b) in zip(itertools.count(own.table, WORD_BYTES), sums):
                if word != own.counter:
                    yield word, a, b
                if word in relocations:
                    yield field_address(relocations[word], "offset"), b, zero
        for span, job in zip(linked.job_spans, linked.jobs, strict=True):
            if span in self._turns:
                yield field_address(job, "turns"), self._turns[span], zero

    def _io_patches(self, executable: Executable) -> Iterator[Patch]:
        bindings = [*self._call.arrays["input"], *self._call.arrays["output"]]
        for binding, place in zip(bindings, [*executable.inputs, *executable.outputs], strict=True):
            yield field_address(binding, "offset"), place.offset, self._registers.zero
            yield field_address(binding, "nbytes"), place.nbytes, self._registers.zero

    def _status_patches(self, executable: Executable) -> Iterator[Patch]:
        """Patches each word that points at a status word."""
        registers, place, arrays = self._registers, executable.outputs[-1], self._call.arrays
        status = registers.add(Formula(Operator.ADD, self._bases[place.buffer], place.offset))
        fields = [(block, "condition") for block in arrays["block"]]
        fields += itertools.product(arrays["error_flag"], ("raised", "unless"))
        distances: dict[int, int] = {}
        for struct, name in fields:
            if (address := getattr(struct, name)) != NEVER_SET:
                distance = address - self._linked.status_address
                if distance not in distances:
                    distances[distance] = registers.add(Formula(Operator.CONSTANT, distance))
                yield field_address(struct, name), status, distances[distance]

    def _wanted(self, executable: Executable) -> Iterator[int]:
        """The registers that a call reads."""
        for _, *pair in (*self._patches, *self._step_sizes, *executable.assignments):
            yield from pair
        for tensor in (*executable.input_tensors, *executable.output_tensors):
            yield from tensor.shape
        yield from (register for _, register in executable.guards)
        yield from executable.buffer_sizes
        yield from self._registers.of_kind(Operator.ROOM)

    def _describe_ports(
        self, executable: Executable, sized: Executable, growing: set[int]
    ) -> Ports:
        """Each input starts with the shape that it has now, which suits one that never changes."""
        slots = iter(slots_of(self._call))

        def port(tensor: TensorInfo, dims: Sequence[int] = ()) -> tuple[int, ...]:
            arrays = (self._keep((c_int32 * len(x))(*x)) for x in (dims, tensor.shape))
            itemsize, is_late = np.dtype(tensor.dtype).itemsize, bool(growing & {*tensor.shape})
            return *arrays, len(tensor.shape), itemsize, next(slots), is_late

        dims = [(len(each.shape), *each.shape) for each in sized.input_tensors]
        self._struct.set("input", native.Port, map(port, executable.input_tensors, dims))
        outputs = array_of(native.Port, map(port, executable.output_tensors))
        self._keep(outputs)
        ports = Ports(*([*map(addressof, x)] for x in (self._struct.arrays["input"], outputs)))
        for name, operator in (("extent", Operator.EXTENT), ("element", Operator.ELEMENT)):
            found = [(at, executable.formulas[at]) for at in self._registers.of_kind(operator)]
            self._struct.set(
                name, native.Reading, [(ports.inputs[y.a], y.b, at) for at, y in found]
            )
        return ports

    def _describe_memory(
        self, executable: Executable, scratch: Mapping[int, ScratchBuffer]
    ) -> None:
        rooms = [(at, executable.formulas[at].a) for at in self._registers.of_kind(Operator.ROOM)]
        self._struct.set("room", native.Room, rooms)
        uses = [
            (addressof(each.record), executable.buffer_sizes[at], self._bases[at])
            for at, each in scratch.items()
        ]
        self._struct.set("scratch_use", native.ScratchUse, uses)
        self._struct.record.move = self._update({self._bases[at] for at in scratch}).address

    def _describe_stages(self, executable: Executable) -> None:
        registers, record = self._registers, self._struct.record

        def stage(block: int, update: Struct | None) -> tuple[int, ...]:
            guards = [register for at, register in executable.guards if at == block]
            array = self._keep((c_int32 * len(guards))(*guards))
            return array, len(guards), update.address if update else 0

        states = registers.of_kind(Operator.STATE)
        zeroing = [registers.copy(state, registers.zero) for state in states]
        record.restart = self._update({*states}, zeroing).address
        sources = registers.of_kind(Operator.EXTENT, Operator.ELEMENT, Operator.ROOM)
        whole = stage(WHOLE_CALL, self._update({*sources, *states}, zeroing))
        record.whole_call = self._keep(native.Stage(*whole))
        blocks = range(len(executable.blocks))
        stages = [stage(block, self._assignments(executable, block)) for block in blocks]
        record.stages = self._keep(array_of(native.Stage, stages))

    def _assignments(self, executable: Executable, block: int) -> Struct | None:
        """The update that ends a block. It saves every value first, as one may be another STATE."""
        registers = self._registers
        values = {state: value for at, state, value in executable.assignments if at == block}
        saved = {state: registers.add(Formula(Operator.CONSTANT)) for state in values}
        copies = [registers.copy(saved[state], value) for state, value in values.items()]
        copies += itertools.starmap(registers.copy, saved.items())
        return self._update(values, copies) if values else None

    def _update(self, changed: Collection[int], first: Sequence[Instruction] = ()) -> Struct:
        """The update for a change to some registers, which the `first` instructions may make."""
        instructions, affected = self._registers.affected_by(changed)
        is_resized = [not affected.isdisjoint(each[1:]) for each in self._step_sizes]
        jobs = [
            (addressof(job),)
            for span, job in zip(self._linked.job_spans, self._linked.jobs, strict=True)
            if any(is_resized[span.start : span.stop]) or self._turns.get(span) in affected
        ]
        patches = [each for each in self._patches if each[1] in affected or each[2] in affected]
        self._memory.append(update := Struct(native.Update()))
        update.set("instruction", native.Instruction, [*first, *instructions])
        update.set("patch", native.Patch, patches)
        update.set("step_size", native.StepSize, itertools.compress(self._step_sizes, is_resized))
        update.set("job", native.JobEntry, jobs)
        return update

    def _keep(self, memory: Any) -> int:
        self._memory.append(memory)
        return addressof(memory)
