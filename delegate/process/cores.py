"""Which cores this process may use, how many it can keep busy, and jobs that run on them."""

import os
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Generic, TypeVar

from delegate.process import interrupts

ROOT = Path("/")
LITTLE = 0.6  # of the fastest core's capacity

Result = TypeVar("Result")


def core_count() -> int:
    """How many cores the process can keep busy.

    More threads than a container's quota would use it up early, and then all stand still.
    """
    allowed = len(_allowed())
    return max(min(allowed, int(_quota(ROOT) or allowed)), 1)


def big_cores() -> set[int]:
    """The allowed cores, less those that Linux says are much slower."""
    folder = ROOT / "sys/devices/system/cpu"
    capacities = {core: _numbers(folder / f"cpu{core}/cpu_capacity") for core in _allowed()}
    least = LITTLE * max(map(sum, capacities.values()))
    return {core for core, capacity in capacities.items() if sum(capacity) >= least}


def _allowed() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


@cache
def _quota(root: Path) -> float | None:
    """The process's CPU quota in cores, if it has one.

    It is the least of its control group's and those above, in either version of them.
    """
    quotas = []
    for _, controllers, group in (x.split(":", 2) for x in _text(root / "proc/self/cgroup")):
        if not controllers or "cpu" in controllers.split(","):
            mount, own = root / "sys/fs/cgroup" / controllers, Path(group.lstrip("/"))
            for folder in (mount / each for each in (own, *own.parents)):
                names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
                match [number for name in names for number in _numbers(folder / name)]:
                    case [time, period]:
                        quotas.append(max(time / period, 1))
    return min(quotas, default=None)


def _numbers(path: Path) -> list[int]:
    """The numbers in a file, less "max" and -1, which stand for no limit."""
    return [int(word) for line in _text(path) for word in line.split() if word.isdigit()]


def _text(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:
        return []


class Job(Generic[Result]):
    """Native work that does not hold the GIL, such as compiling, run on another core.

    It starts at once, on a thread of its own. A thread pool would refuse work at exit.
    """

    def __init__(self, work: Callable[[], Result]) -> None:
        self._work, self._results = work, list[Result]()
        self._thread = threading.Thread(target=self._attempt, name="delegate-job", daemon=False)
        with interrupts.suppress(RuntimeError):
            self._thread.start()

    def wait(self) -> None:
        if self._thread.is_alive():
            self._thread.join()

    def result(self) -> Result:
        """Waits for the work, and gives its result.

        The work is done here if the thread failed, never started, or was left behind by fork().
        """
        self.wait()
        if not self._results:
            self._results.append(self._work())
        return self._results[0]

    def _attempt(self) -> None:
        with interrupts.suppress(Exception):  # `result` raises it again, where it can be handled
            self._results.append(self._work())
