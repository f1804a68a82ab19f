"""Sizes and runs a call of a resizable executable, as `executable.sizing` specifies.

Nothing here knows the interpreter. A function that can fail returns whether it has.
"""

from delegate.codegen.native.abi import Call, Job, Step
from delegate.codegen.native.builder import Function, Record, Word
from delegate.codegen.native.resizing.abi import (
    Instruction,
    JobEntry,
    Patch,
    Port,
    Reading,
    Register,
    Resizer,
    Room,
    Scratch,
    ScratchUse,
    Stage,
    StepSize,
    Update,
)
from delegate.codegen.native.resizing.arithmetic import execute, register, saturating_product
from delegate.codegen.native.scheduler import CLAIMS, SHARED_EFFORT

FAILED = 1
ALIGNMENT = 64
HEADROOM = 8  # a buffer grows by one part in this many more than it must


def size_call(f: Function, address: Word) -> None:
    """Sizes the call for the inputs' present shapes and elements. If none is new, it only looks."""
    resizer = Record(Resizer, address)
    registers, stage = resizer.registers.load(), Record(Stage, resizer.whole_call.load())
    with f.records(Port, resizer.inputs, resizer.input_count) as port:
        dims = port.dims.load()
        with f.when(f.call(shape_differs, registers, port.address, dims)):
            resizer.is_sized.store(0)
            f.return_if(dims.cell.load_int32().differs_from(port.rank.load()), FAILED)
    with f.records(Reading, resizer.elements, resizer.element_count) as reading:
        element, result = _element(f, reading), register(registers, reading.result)
        with f.when(element.differs_from(result.load())):
            resizer.is_sized.store(0)
            result.store(element)
    f.return_if(resizer.is_sized.load(), 0)

    with f.records(Reading, resizer.extents, resizer.extent_count) as reading:
        dims = Record(Port, reading.port.load()).dims.load()
        register(registers, reading.result).store(_extent(dims, reading.position.load()))
    f.call(apply_update, registers, stage.update.load())
    refused = f.variable(f.call(guards_fail, registers, stage.address))
    with f.records(Port, resizer.inputs, resizer.input_count) as port:
        differs = f.call(shape_differs, registers, port.address, port.dims.load())
        refused.store(refused.load() | differs)
    _give_up_if(f, resizer, refused.load())
    may_share = f.variable(resizer.grows.load())
    with f.records(Job, resizer.jobs, resizer.job_count) as job:
        may_share.store(may_share.load() | job.shared.load())
    Record(Call, resizer.call.load()).pools.store(may_share.load().choose(resizer.pools.load(), 0))
    resizer.is_sized.store(1)


def run_resizable(f: Function, address: Word) -> Word:
    """Runs a call, and starts it again whenever a tensor outgrows its room."""
    resizer = Record(Resizer, address)
    registers, call = resizer.registers.load(), resizer.call.load()
    with f.loop() as leave_if:
        f.return_if(f.call(size_call, address), FAILED)
        _fit_buffers(f, resizer)
        f.call(apply_update, registers, resizer.restart.load())
        f.return_if(f.call(guards_fail, registers, resizer.stages.load()), FAILED)
        stopped = f.call(resizer.run_call.load(), call)
        leave_if(resizer.is_sized.load())
    return stopped


def follow_block(f: Function, address: Word, ended: Word, following: Word) -> Word:
    """Does what comes between two blocks, or after the last, and returns whether to stop."""
    resizer = Record(Resizer, address)
    registers, stages = resizer.registers.load(), resizer.stages.load()
    with f.when(update := Record.at(Stage, stages, ended).update.load()):
        f.call(apply_update, registers, update)
        _make_room(f, resizer)
    with f.when(following >= Record(Call, resizer.call.load()).block_count.load()):
        f.return_if((deliver := resizer.deliver.load()).equals(0), 0)
        f.return_if(deliver, f.call(deliver, resizer.receiver.load()))
    return f.call(guards_fail, registers, Record.at(Stage, stages, following).address)


def apply_update(f: Function, registers: Word, address: Word) -> None:
    update = Record(Update, address)
    with f.records(Instruction, update.instructions, update.instruction_count) as instruction:
        execute(f, registers, instruction)
    with f.records(Patch, update.patches, update.patch_count) as patch:
        a, b = (register(registers, each).load() for each in (patch.a, patch.b))
        patch.word.load().cell.store(a + b)
    with f.records(StepSize, update.step_sizes, update.step_size_count) as size:
        threads, effort = (register(registers, x).load() for x in (size.threads, size.effort))
        step = Record(Step, size.step.load())
        step.items.store(threads.signed_maximum(0))
        is_small = threads.is_less_than(2) | effort.is_less_than(SHARED_EFFORT)
        step.shared.store(is_small.choose(0, CLAIMS))
    with f.records(JobEntry, update.jobs, update.job_count) as entry:
        job, shared = Record(Job, entry.job.load()), f.variable(0)
        with f.records(Step, job.steps, job.step_count) as step, f.when(step.shared.load()):
            shared.store(1)
        job.shared.store(shared.load() & job.turns.load().differs_from(0))
        job.runs.store(0)  # its times were for other sizes
        job.is_alone.store(0)


def guards_fail(f: Function, registers: Word, address: Word) -> None:
    stage = Record(Stage, address)
    with f.records(Register, stage.guards, stage.guard_count) as guard:
        f.return_if(register(registers, guard.number).load().is_less_than(0), FAILED)


def shape_differs(f: Function, registers: Word, address: Word, dims: Word) -> None:
    """Returns whether the dims are other than the registers' shape for a port."""
    port = Record(Port, address)
    f.return_if(dims.cell.load_int32().differs_from(rank := port.rank.load()), 1)
    with f.each(0, rank) as axis:
        f.return_if(_extent(dims, axis).differs_from(wanted_extent(registers, port, axis)), 1)


def grow_scratch(f: Function, address: Word, nbytes: Word) -> None:
    """Makes a buffer large enough. It frees first, so that the two never take memory at once."""
    scratch = Record(Scratch, address)
    f.return_if((scratch.nbytes.load() >= nbytes) & scratch.memory.load().differs_from(0), 0)
    f.return_if(nbytes.is_less_than(0), FAILED)
    f.call(scratch.free.load(), scratch.memory.load())
    ample = nbytes + nbytes // HEADROOM
    scratch.memory.store(memory := f.call(scratch.allocate.load(), ample + ALIGNMENT))
    scratch.start.store((memory + (ALIGNMENT - 1)) & -ALIGNMENT)
    scratch.nbytes.store(memory.choose(ample, 0))
    f.return_if(memory.equals(0), FAILED)


FUNCTIONS = (
    *(size_call, run_resizable, follow_block),
    *(apply_update, guards_fail, shape_differs, grow_scratch),
)


def wanted_extent(registers: Word, port: Record, axis: Word) -> Word:
    return register(registers, Record.at(Register, port.shape.load(), axis).number).load()


def element_count(f: Function, dims: Word) -> Word:
    count = f.variable(1)
    with f.each(0, dims.cell.load_int32()) as axis:
        count.store(count.load() * _extent(dims, axis))
    return count.load()


def _extent(dims: Word, axis: Word) -> Word:
    return (dims + (axis + 1) * 4).cell.load_int32()


def _element(f: Function, reading: Record) -> Word:
    """An element of an input. One of a single byte is a truth."""
    port, position = Record(Port, reading.port.load()), reading.position.load()
    value, itemsize = f.variable(0), port.itemsize.load()
    with f.when(position.is_less_than(element_count(f, port.dims.load()))):
        cell = (port.slot.load().cell.load() + position * itemsize).cell
        with f.when(itemsize.equals(1)):
            value.store(cell.load_byte().differs_from(0))
        with f.when(itemsize.equals(4)):
            value.store(cell.load_int32())
        with f.when(itemsize.equals(8)):
            value.store(cell.load())
    return value.load()


def _fit_buffers(f: Function, resizer: Record) -> None:
    """Grows the scratch buffers, and follows any that has moved, here or in the host's hands."""
    registers, moved = resizer.registers.load(), f.variable(0)
    with f.records(ScratchUse, resizer.scratch_uses, resizer.scratch_use_count) as use:
        nbytes = register(registers, use.nbytes).load()
        _give_up_if(f, resizer, f.call(grow_scratch, use.scratch.load(), nbytes))
    with f.records(ScratchUse, resizer.scratch_uses, resizer.scratch_use_count) as use:
        start, base = (
            Record(Scratch, use.scratch.load()).start.load(),
            register(registers, use.base),
        )
        moved.store(moved.load() | start.differs_from(base.load()))
        base.store(start)
    with f.when(moved.load()):
        f.call(apply_update, registers, resizer.move.load())


def _make_room(f: Function, resizer: Record) -> None:
    """Doubles the rooms and stops the call, if a tensor has outgrown its own."""
    registers = resizer.registers.load()
    with f.records(Room, resizer.rooms, resizer.room_count) as each:
        room, need = (register(registers, x).load() for x in (each.room, each.need))
        with f.when(room.is_less_than(need)):
            resizer.is_sized.store(0)
    outgrown = resizer.is_sized.load().equals(0)
    with f.when(outgrown), f.records(Room, resizer.rooms, resizer.room_count) as each:
        doubled = saturating_product(f, register(registers, each.need).load(), 2)
        cell = register(registers, each.room)
        cell.store(doubled.signed_maximum(cell.load()))
    f.return_if(outgrown, FAILED)


def _give_up_if(f: Function, resizer: Record, condition: Word) -> None:
    """Fails, and empties the rooms, so that one call that is too large does not doom the rest."""
    with f.when(condition):
        resizer.is_sized.store(0)
        with f.records(Room, resizer.rooms, resizer.room_count) as each:
            register(resizer.registers.load(), each.room).store(0)
    f.return_if(condition, FAILED)
