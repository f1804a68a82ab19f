"""Gives each of PoCL's threads a core of its own.

They are woken while the caller still runs, so Linux queues two of them on one core, and a short
call ends before it moves either. POCL_AFFINITY would ignore the cores that the process may use.
"""

import os
import threading
from contextlib import suppress


def native_threads() -> set[int]:
    """Those that Python did not start. Empty where the system does not list them."""
    with suppress(OSError):
        ours = {thread.native_id for thread in threading.enumerate()}
        return {int(name) for name in os.listdir("/proc/self/task") if int(name) not in ours}
    return set()


def spread(started: set[int], compute_units: int) -> None:
    """Only if the threads that started with the driver are just one for each usable core."""
    if started and len(started) == compute_units == len(cores := os.sched_getaffinity(0)):
        for thread, core in zip(started, cores, strict=True):
            with suppress(OSError):
                os.sched_setaffinity(thread, {core})
