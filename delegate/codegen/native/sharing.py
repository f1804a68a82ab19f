"""Decides by timing whether a brief job is worth sharing between threads.

What sharing costs depends on how far apart the cores are, and on whether the helpers have gone to
sleep since the last call. Neither is known when compiling, and both change while a program runs. So
now and then a job runs a few times in its usual way, and a few times in the other.
"""

from delegate.codegen.native.builder import Function, Record, Word
from delegate.codegen.native.scheduler import Scheduler

# In runs, from one trial to the next. The period doubles while trials agree, and starts again when
# one does not, as another thread may have had the helper's core just then.
SHORTEST_PERIOD, LONGEST_PERIOD = 32, 1024
TRIAL, SETTLING = 12, 4  # runs of each way, and the first ones, which move data and wake helpers
BRIEF_JOBS_A_MILLISECOND = 4  # a longer job is always shared, as a trial would hold a call up
# Sharing has to lose one part in so many. A tie may only mean that no helper woke in time.
MARGIN = 8


def run_job(f: Function, scheduler: Scheduler, pool: Record, job: Record, mode: Word) -> None:
    """Runs a job that may be shared."""
    job.period.store(period := job.period.load().at_least(SHORTEST_PERIOD))
    run = (job.runs.load() >= period).choose(0, job.runs.load())
    job.runs.store(run + 1)
    is_second = (run // TRIAL).equals(1)
    timed = run.is_less_than(2 * TRIAL) & (run % TRIAL >= SETTLING)
    with f.when(run.equals(0)):
        job.alone_ticks.store(0)
        job.shared_ticks.store(0)
    start, alone = f.variable(0), job.is_alone.load().differs_from(is_second)
    with f.when(timed):
        start.store(scheduler.cpu.ticks(f))
    with f.when(alone):
        scheduler.run_alone(f, job)
    with f.when(alone.equals(0)):
        scheduler.run_together(f, pool, job, mode)
    with f.when(timed):
        ticks = scheduler.cpu.ticks(f) - start.load()
        job.alone_ticks.store(job.alone_ticks.load() + alone.choose(ticks, 0))
        job.shared_ticks.store(job.shared_ticks.load() + alone.choose(0, ticks))
        _decide(f, scheduler, job, run)


def _decide(f: Function, scheduler: Scheduler, job: Record, run: Word) -> None:
    alone, shared = job.alone_ticks.load(), job.shared_ticks.load()
    with f.when(run.equals(TRIAL - 1)):
        most = scheduler.cpu.ticks_a_millisecond(f) * (TRIAL - SETTLING)
        with f.when(shared * BRIEF_JOBS_A_MILLISECOND >= most):
            job.runs.store(2 * TRIAL)
    with f.when(run.equals(2 * TRIAL - 1)):
        is_alone = (alone + alone // MARGIN).is_less_than(shared)
        longer = (job.period.load() * 2).signed_minimum(LONGEST_PERIOD)
        job.period.store(is_alone.equals(job.is_alone.load()).choose(longer, SHORTEST_PERIOD))
        job.is_alone.store(is_alone)
