"""Which cores this process may use, and how many of them it can keep busy."""

import os
from functools import cache
from pathlib import Path

ROOT = Path("/")
LITTLE = 0.6  # of the fastest core's capacity


def core_count() -> int:
    """More threads than a container's quota would use it up early, and then all stand still."""
    allowed = len(_allowed())
    return max(min(allowed, int(_quota(ROOT) or allowed)), 1)


def big_cores() -> set[int]:
    """All that are allowed, unless Linux says that some are much slower."""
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
    """In cores: the least of its control group's and those above, in either version of them."""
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
    """Less "max" and -1, which stand for no limit."""
    return [int(word) for line in _text(path) for word in line.split() if word.isdigit()]


def _text(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:
        return []
