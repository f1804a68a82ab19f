"""The work-stealing scheduler, with which several threads replay a list of steps.

1. The caller posts the steps as a job, and wakes any helper that sleeps.
2. Each thread goes through the steps by itself. It starts one when all earlier items are finished.
3. It takes items from its own share of the step, then steals from the others'. So a fast core does
   more, and a late thread is not waited for.
4. The caller withdraws the job, and returns when no helper is still reading it.

Items are numbered across all of a job's steps and turns. So counters only grow, and need no reset
in between.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import sizeof

from delegate.codegen.native.abi import Job, Pool, Step, Worker
from delegate.codegen.native.builder import Cell, Function, Operand, Order, Record, Word


class Architecture:
    """The few instructions that differ between processors. These defaults suit any of them."""

    flush_bits = 0  # of the floating-point mode, which flush denormals to zero

    def pause(self, f: Function) -> None:
        """Waits a moment, inside a spin."""

    def ticks(self, f: Function) -> Word:
        """A clock that runs at a steady rate, or else stands still."""
        return f.variable(0).load()

    def ticks_a_millisecond(self, f: Function) -> Word:
        """The clock's rate, within a factor of two."""
        return f.variable(0).load()

    def float_mode(self, f: Function) -> Word:
        return f.variable(0).load()

    def set_float_mode(self, f: Function, mode: Word) -> None:
        """Sets the floating-point mode of the thread that runs the code."""


class _X86(Architecture):
    flush_bits = 1 << 15 | 1 << 6  # MXCSR's FTZ and DAZ

    def pause(self, f: Function) -> None:
        f.emit("call void @llvm.x86.sse2.pause()")

    def ticks(self, f: Function) -> Word:
        return f.compute("call i64 @llvm.readcyclecounter()")

    def ticks_a_millisecond(self, f: Function) -> Word:
        return f.variable(2_500_000).load()

    def float_mode(self, f: Function) -> Word:
        mode = f.variable(0)
        f.emit(f"call void @llvm.x86.sse.stmxcsr(ptr {mode.pointer})")
        return mode.load()

    def set_float_mode(self, f: Function, mode: Word) -> None:
        f.emit(f"call void @llvm.x86.sse.ldmxcsr(ptr {f.variable(mode).pointer})")


class _Arm(Architecture):
    flush_bits = 1 << 24  # FPCR's FZ

    def pause(self, f: Function) -> None:
        f.emit("call void @llvm.aarch64.isb(i32 15)")

    def ticks(self, f: Function) -> Word:
        return self._register(f, "cntvct_el0")  # LLVM's own steady counter is always zero here

    def ticks_a_millisecond(self, f: Function) -> Word:
        return self._register(f, "cntfrq_el0") // 1000

    def _register(self, f: Function, name: str) -> Word:
        return f.compute(f'call i64 @llvm.read_volatile_register.i64(metadata !{{!"{name}"}})')

    def float_mode(self, f: Function) -> Word:
        return f.compute("call i64 @llvm.aarch64.get.fpcr()")

    def set_float_mode(self, f: Function, mode: Word) -> None:
        f.emit(f"call void @llvm.aarch64.set.fpcr(i64 {mode})")


def architecture_named(name: str) -> Architecture:
    return {"x86_64": _X86, "aarch64": _Arm}.get(name, Architecture)()


SHARED_EFFORT = 3000  # below this, waiting for each other costs threads more than they save
# A third of what is left makes few claims, and leaves little for the last thread to finish alone.
CLAIMS = 3
# An idle helper spins for the longer time only if that would have bridged the last gap between two
# jobs, as in a tight loop. Between a camera's frames it would just drain the battery.
FEW_SPINS, MANY_SPINS = 200, 8_000
SPINS_BEFORE_YIELD = 2_000
RELAXED, RELEASE, SEQ_CST = Order


class Scheduler:
    """The generator of the scheduler. Its methods run once, to write the code."""

    def __init__(self, architecture: str) -> None:
        self.cpu = architecture_named(architecture)

    def run_alone(self, f: Function, job: Record) -> None:
        with _each_step(f, job) as (step, turn):
            _run_items(f, step, turn, 0, step.items.load())

    def run_together(self, f: Function, pool: Record, job: Record, mode: Word) -> None:
        """Runs the job on a pool, whose helpers take the floating-point `mode`."""
        _post(f, pool, job, mode)
        total = f.call(self.take_part, pool.address, 0, job.address)
        self._wait(f, pool, until=lambda: pool.finished.load(SEQ_CST) >= total)
        # The job may be freed once we return. A helper that enters after this finds none.
        pool.job.store(0, SEQ_CST)
        self._wait(f, pool, until=lambda: pool.inside.load(SEQ_CST).equals(0))

    def help(self, f: Function, address: Word) -> None:
        """Serves jobs until the pool closes, as the main function of a helper thread."""
        own, served, patience = Record(Worker, address), f.variable(0), f.variable(FEW_SPINS)
        pool = Record(Pool, own.pool.load())
        with f.loop() as leave_if:
            served.store(self._next_job(f, pool, own, served.load(), patience))
            leave_if(pool.is_closing.load(SEQ_CST))
            pool.inside.add(1, SEQ_CST)
            with f.when(job := pool.job.load(SEQ_CST)):
                self.cpu.set_float_mode(f, pool.float_mode.load())
                f.call(self.take_part, pool.address, own.number.load(), job)
            pool.inside.add(-1, SEQ_CST)

    def take_part(self, f: Function, address: Word, me: Word, job: Word) -> Word:
        """Runs one thread's part of every step, and returns the number of items in them all."""
        pool, numbered = Record(Pool, address), f.variable(0)
        with _each_step(f, Record(Job, job)) as (step, turn):
            base, items, shared = numbered.load(), step.items.load(), step.shared.load()
            with f.when(shared | me.equals(0)):
                self._wait(f, pool, until=lambda: pool.finished.load(SEQ_CST) >= base)
                with f.when(shared):
                    _share_step(f, pool, me, step, turn, base)
                with f.when(shared.equals(0)):
                    _run_items(f, step, turn, 0, items)
                    pool.finished.add(items, RELEASE)
            numbered.store(base + items)
        return numbered.load()

    def _wait(self, f: Function, pool: Record, until: Callable[[], Word]) -> None:
        spins = f.variable(0)
        with f.loop() as leave_if:
            leave_if(until())
            self.cpu.pause(f)
            spins.store(spun := spins.load() + 1)
            with f.when(spun >= SPINS_BEFORE_YIELD):  # the awaited thread may need this core
                f.call(pool.give_way.load())

    def _next_job(self, f: Function, pool: Record, own: Record, last: Word, patience: Cell) -> Word:
        """Spins `patience` times, then sleeps, until there is another serial number."""
        spins, start = f.variable(0), self.cpu.ticks(f)
        with f.loop() as leave_if:
            serial = pool.serial.load(SEQ_CST)
            leave_if(serial.differs_from(last))
            self.cpu.pause(f)
            spins.store(spun := spins.load() + 1)
            with f.when(spun >= patience.load()):
                spinning = self.cpu.ticks(f) - start
                _sleep(f, pool, own, last)
                was_brief = spinning * MANY_SPINS >= (self.cpu.ticks(f) - start) * spun
                patience.store(was_brief.choose(MANY_SPINS, FEW_SPINS))
        return serial

    @contextmanager
    def flushing_denormals(self, f: Function) -> Iterator[Word]:
        """Flushes denormals to zero inside the block, as one can cost a hundred times as much."""
        before = self.cpu.float_mode(f)
        self.cpu.set_float_mode(f, flushing := before | self.cpu.flush_bits)
        yield flushing
        self.cpu.set_float_mode(f, before)


@contextmanager
def _each_step(f: Function, job: Record) -> Iterator[tuple[Record, Word]]:
    with f.each(0, job.turns.load()) as turn, f.records(Step, job.steps, job.step_count) as step:
        yield step, turn


def _post(f: Function, pool: Record, job: Record, float_mode: Word) -> None:
    workers = pool.workers.load()
    pool.finished.store(0)
    with f.each(0, workers) as number:
        _worker(pool, number).cursor.store(0)
    pool.float_mode.store(float_mode)
    pool.job.store(job.address, SEQ_CST)
    pool.serial.add(1, SEQ_CST)
    with f.each(1, workers) as number:
        helper = _worker(pool, number)
        with f.when(helper.asleep.exchange(0, SEQ_CST)):
            f.call(pool.release.load(), helper.lock.load())


def _sleep(f: Function, pool: Record, own: Record, last: Word) -> None:
    """Sleeps until the next job.

    It raises its flag before it looks again, so it sees the job or the caller sees the flag.
    """
    own.asleep.store(1, SEQ_CST)
    waits = f.variable(1)
    with f.when(pool.serial.load(SEQ_CST).differs_from(last)):
        # A caller that has taken the flag will release the lock, which must then be taken again.
        waits.store(own.asleep.exchange(0, SEQ_CST).equals(0))
    with f.when(waits.load()):
        f.call(pool.acquire.load(), own.lock.load(), 1)


def _share_step(f: Function, pool: Record, me: Word, step: Record, turn: Word, base: Word) -> None:
    """Drains the thread's own share, then steals from the others' until the step is finished."""
    workers, items, visits = pool.workers.load(), step.items.load(), f.variable(0)
    with f.loop() as leave_if:
        owner = (me + visits.load()) % workers
        first, end = (base + items * edge // workers for edge in (owner, owner + 1))
        with f.when(ran := _drain(f, _worker(pool, owner), step, turn, base, first, end)):
            pool.finished.add(ran, RELEASE)
        visits.store(tried := visits.load() + 1)
        leave_if((tried >= workers) | (pool.finished.load(RELAXED) >= base + items))


def _drain(
    f: Function, owner: Record, step: Record, turn: Word, base: Word, first: Word, end: Word
) -> Word:
    """Runs what is left of one thread's share, and returns how many items that was."""
    ran = f.variable(0)
    with f.loop() as leave_if:
        cursor = owner.cursor.load(RELAXED)
        start = cursor.at_least(first)
        leave_if(start >= end)
        taken = (end - start - 1) // step.shared.load() + 1
        with f.when(owner.cursor.compare_exchange(cursor, start + taken)):
            _run_items(f, step, turn, start - base, start - base + taken)
            ran.store(ran.load() + taken)
    return ran.load()


def _run_items(f: Function, step: Record, turn: Word, first: Operand, end: Word) -> None:
    """Runs items that this thread has claimed.

    No thread can start another turn until they are finished, so any that has some may set the turn.
    """
    with (
        f.when(counter := step.counter.load()),
        f.when(counter.cell.load(RELAXED).differs_from(turn)),
    ):
        counter.cell.store(turn, RELAXED)
    function, table = step.function.load(), step.table.load()
    with f.each(first, end) as item:
        f.call(function, table, item)


def _worker(pool: Record, number: Operand) -> Record:
    return Record(Worker, pool.address + sizeof(Pool) + number * sizeof(Worker))
