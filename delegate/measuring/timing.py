"""Times whole calls, with the copies in and out."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from delegate.graph import Array
from delegate.runtime.executors.profiling import repeat_timed

Call = Callable[[], object]

ROUNDS = 3
SETTLE_SECONDS = 0.03  # lets the last contender's spinning threads go to sleep


@dataclass(frozen=True)
class Timing:
    median_ms: float
    p95_ms: float
    cpu_ms: float  # of all the process's threads, for each call


def call_of(interpreter: Any, inputs: Sequence[Array]) -> Call:
    sources = [detail["index"] for detail in interpreter.get_input_details()]
    sinks = [detail["index"] for detail in interpreter.get_output_details()]

    def call() -> list[Array]:
        for index, value in zip(sources, inputs, strict=True):
            interpreter.set_tensor(index, value)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in sinks]

    return call


def time_in_turns(calls: Sequence[Call], seconds_each: float = 0.5) -> list[Timing]:
    """Times several calls, which take turns.

    Taking turns spreads a drifting clock over all of them.
    """
    times: list[list[float]] = [[] for _ in calls]
    busy = [0.0] * len(calls)
    for _ in range(ROUNDS):
        for number, call in enumerate(calls):
            time.sleep(SETTLE_SECONDS)
            start = time.process_time()
            times[number] += repeat_timed(call, seconds_each / ROUNDS, fewest=1)
            busy[number] += time.process_time() - start
    return [
        Timing(
            float(np.median(own)) * 1e3, float(np.percentile(own, 95)) * 1e3, cpu / len(own) * 1e3
        )
        for own, cpu in zip(times, busy, strict=True)
    ]
