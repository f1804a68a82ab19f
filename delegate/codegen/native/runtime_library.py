"""The runtime library, which runs a whole call: it copies in, runs the blocks and copies out.

Every CPU executable carries it, compiled for that executable's processor. It uses nothing of
Python's, so the interpreter can run it without the GIL.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import sizeof

from delegate.codegen.native import fast_path, sharing
from delegate.codegen.native.abi import (
    NO_MEMORY,
    WORD_BYTES,
    Block,
    Call,
    ErrorFlag,
    IoBinding,
    Job,
    Pool,
    PoolList,
    Relocation,
)
from delegate.codegen.native.builder import Cell, Definition, Function, Order, Record, Word
from delegate.codegen.native.resizing import calls as resizing_calls
from delegate.codegen.native.resizing import fast_path as resizing_fast_path
from delegate.codegen.native.scheduler import CLAIMS, Scheduler

SHARED_COPY_BYTES, PART_BYTES = 1 << 19, 1 << 16
EXPONENTS, CARRIES, SIGNS = 0x7F8000007F800000, 0x0080000000800000, -0x7FFFFFFF80000000


def source(architecture: str, is_resizable: bool) -> str:
    """The library's IR. Only a resizable executable waits for the resizing functions to compile."""
    functions: list[Definition] = list(fast_path.FUNCTIONS)
    if is_resizable:
        functions += [*resizing_calls.FUNCTIONS, *resizing_fast_path.FUNCTIONS]
    return "\n".join([core_source(architecture), *map(Function.define, functions)])


def core_source(architecture: str) -> str:
    """The IR of `run_call` and the scheduler, which is all that an exported library needs."""
    scheduler = Scheduler(architecture)

    def run_call(f: Function, address: Word) -> Word:
        """Runs a call, and returns whether it stopped short and so copied nothing out."""
        call = Record(Call, address)
        pool, stopped = _take_pool(f, call)
        result = f.variable(stopped)
        with f.when(stopped.equals(0)):
            result.store(_bind(f, call))
            with f.when(result.load().equals(0)):
                _copy(f, scheduler, pool, call.inputs, call.input_count, inwards=True)
                result.store(_run_blocks(f, scheduler, call, pool) | _is_not_finite(f, call))
            with f.when(result.load().equals(0)):
                _copy(f, scheduler, pool, call.outputs, call.output_count, inwards=False)
            with f.when(pool):
                Record(Pool, pool).taken.store(0, Order.RELEASE)
            _free_spares(f, call)
        return result.load()

    functions: list[Definition] = [run_call, copy_part, scheduler.help, scheduler.take_part]
    return "\n".join(map(Function.define, functions))


def _take_pool(f: Function, call: Record) -> tuple[Word, Word]:
    """Returns an idle thread pool or null, and whether to stop so that Python can start one."""
    found, stops = f.variable(0), f.variable(0)
    with f.when(address := call.pools.load()):
        pools = Record(PoolList, address)
        started = pools.started.load(Order.SEQ_CST)
        with f.each(0, started) as number, f.when(found.load().equals(0)):
            pool = (address + sizeof(PoolList) + number * WORD_BYTES).cell.load()
            with f.when(Record(Pool, pool).taken.exchange(1, Order.SEQ_CST).equals(0)):
                found.store(pool)
        can_grow = started.differs_from(pools.most.load())
        stops.store(found.load().equals(0) & can_grow & call.waits_for_pools.load())
    return found.load(), stops.load()


def _run_blocks(f: Function, scheduler: Scheduler, call: Record, pool: Word) -> Word:
    """Runs the blocks, and returns whether an error flag or the follower stopped them."""
    number, failed = f.variable(0), f.variable(0)
    with scheduler.flushing_denormals(f) as mode, f.loop() as leave_if:
        leave_if((number.load() >= call.block_count.load()) | failed.load())
        block = Record.at(Block, call.blocks.load(), number.load())
        with f.records(Job, block.jobs, block.job_count) as job:
            together = job.shared.load() & pool.differs_from(0)
            with f.when(together):
                sharing.run_job(f, scheduler, Record(Pool, pool), job, mode)
            with f.when(together.equals(0)):
                scheduler.run_alone(f, job)
        with f.records(ErrorFlag, call.error_flags, call.error_flag_count) as flag:
            raised, unless = (x.load().cell.load_int32() for x in (flag.raised, flag.unless))
            failed.store(failed.load() | (raised.differs_from(0) & unless.equals(0)))
        ended, goes_on = number.load(), block.condition.load().cell.load_int32()
        number.store(following := goes_on.choose(ended + 1, block.target.load()))
        with f.when(follow := call.follow.load()), f.when(failed.load().equals(0)):
            failed.store(f.call(follow, call.follower.load(), ended, following))
    return failed.load()


def _bind(f: Function, call: Record) -> Word:
    """Points the zero-copy buffers at the caller's memory. It returns zero or NO_MEMORY.

    A caller may give one buffer as an input and an output. Kernels then write to a spare one.
    """
    moved, failure = f.variable(0), f.variable(0)

    def bind(io: Record, address: Word) -> None:
        base = io.base.load().cell
        with f.when(address.differs_from(base.load())):
            base.store(address)
            moved.store(1)

    with _zero_copy(f, call.inputs, call.input_count) as io:
        bind(io, io.external.load())
    with _zero_copy(f, call.outputs, call.output_count) as io:
        with f.when(_overlaps_an_input(f, call, io)):
            io.spare.store(f.call(call.malloc.load(), io.nbytes.load()))
            failure.store(io.spare.load().choose(failure.load(), NO_MEMORY))
        bind(io, io.spare.load().choose(io.spare.load(), io.external.load()))
    with f.when(moved.load()), f.records(Relocation, call.relocations, call.relocation_count) as x:
        x.word.load().cell.store(x.base.load().cell.load() + x.offset.load())
    return failure.load()


@contextmanager
def _zero_copy(f: Function, bindings: Cell, count: Cell) -> Iterator[Record]:
    with (
        f.records(IoBinding, bindings, count) as io,
        f.when(io.is_zero_copy.load() & io.external.load().differs_from(0)),
    ):
        yield io


def _overlaps_an_input(f: Function, call: Record, output: Record) -> Word:
    """Whether an output would overwrite an input, other than one that it is meant to update."""
    found, start, nbytes = f.variable(0), output.external.load(), output.nbytes.load()
    with f.records(IoBinding, call.inputs, call.input_count) as io:
        first = io.external.load()
        apart = (first >= start + nbytes) | (start >= first + io.nbytes.load())
        with f.when(apart.equals(0) & first.differs_from(0) & nbytes.differs_from(0)):
            is_updated = first.equals(start) & io.base.load().equals(output.base.load())
            found.store(found.load() | is_updated.equals(0))
    return found.load()


def _free_spares(f: Function, call: Record) -> None:
    with f.records(IoBinding, call.outputs, call.output_count) as io, f.when(io.spare.load()):
        f.call(call.free.load(), io.spare.load())
        io.spare.store(0)


def _copy(
    f: Function, scheduler: Scheduler, pool: Word, bindings: Cell, count: Cell, inwards: bool
) -> None:
    """Copies the inputs or the outputs that kernels do not use where they lie."""
    with f.records(IoBinding, bindings, count) as io:
        external, ours, nbytes = io.external.load(), _own_address(io), io.nbytes.load()
        target, source = (ours, external) if inwards else (external, ours)
        with f.when(external.differs_from(0) & external.differs_from(ours)):
            together = pool.differs_from(0) & (nbytes >= SHARED_COPY_BYTES)
            with f.when(together):
                table, parts = f.array(target, source, nbytes), (nbytes - 1) // PART_BYTES + 1
                step = f.array(f.address_of(copy_part), table, parts, CLAIMS, 0)
                job = Record(Job, f.array(step, 1, 1, 1))
                scheduler.run_together(f, Record(Pool, pool), job, scheduler.cpu.float_mode(f))
            with f.when(together.equals(0)):
                f.copy(target, source, nbytes)


def copy_part(f: Function, table: Word, part: Word) -> None:
    target, source, nbytes = ((table + x * WORD_BYTES).cell.load() for x in range(3))
    start = part * PART_BYTES
    f.copy(target + start, source + start, (nbytes - start).signed_minimum(PART_BYTES))


def _is_not_finite(f: Function, call: Record) -> Word:
    """Whether an output that must be finite is not.

    Adding one to an exponent of all ones carries into the sign. A word holds two floats.
    """
    signs = f.variable(0)

    def add(floats: Word) -> None:
        signs.store(signs.load() | ((floats & EXPONENTS) + CARRIES))

    with f.records(IoBinding, call.outputs, call.output_count) as io, f.when(io.finite.load()):
        first, nbytes = _own_address(io), io.nbytes.load()
        with f.each(0, nbytes // WORD_BYTES) as pair:
            add((first + pair * WORD_BYTES).cell.load())
        with f.when(nbytes):
            add((first + nbytes - 4).cell.load_int32() & 0xFFFFFFFF)
    return (signs.load() & SIGNS).differs_from(0)


def _own_address(io: Record) -> Word:
    return io.base.load().cell.load() + io.offset.load()
