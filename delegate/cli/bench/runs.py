"""Repeats a call as benchmark_model does, and sums it up in that tool's words."""

import sys
import time
from collections.abc import Callable

import numpy as np


def repeat(call: Callable[[], object], runs: int, seconds: float, most: float) -> list[int]:
    """Each call's microseconds. Both minimums are met, unless the time runs out."""
    times: list[int] = []
    begun = time.perf_counter()
    while not times or (
        (elapsed := time.perf_counter() - begun) < most and (len(times) < runs or elapsed < seconds)
    ):
        start = time.perf_counter_ns()
        call()
        times.append((time.perf_counter_ns() - start) // 1000)
    return times


def statistics(times: list[int]) -> dict[str, float]:
    low, median, high = (int(each) for each in np.percentile(times, (5, 50, 95), method="higher"))
    ends = {"first": times[0], "curr": times[-1], "min": min(times), "max": max(times)}
    spread = {"avg": float(np.mean(times)), "std": int(np.std(times))}
    return {"count": len(times), **ends, **spread, "p5": low, "median": median, "p95": high}


def summary(figures: dict[str, float]) -> str:
    keys = ["count", "curr", "p5", "median", "p95"] if figures["count"] == 1 else figures
    return " ".join(f"{key}={figures[key]:{'g' if key == 'avg' else 'd'}}" for key in keys)


def peak_megabytes() -> float:
    if sys.platform == "win32":
        return float("nan")
    import resource

    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
