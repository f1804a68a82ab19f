"""Times a program's layers where they stand, so that each meets the caches as it really does."""

import bisect
import itertools
import time
from collections.abc import Callable, Sequence

import numpy as np

from delegate.backends.base import Program
from delegate.executable import Layer
from delegate.graph import Array, Tensor
from delegate.process import interrupts
from delegate.runtime.executors.jumps import Jumps
from delegate.symbolic.integers import example_shape


def repeat_timed(action: Callable[[], object], seconds: float, fewest: int = 3) -> list[float]:
    """The time of each call, over at least that long."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < fewest or time.perf_counter() < end:
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return times


def run_timed(
    program: Program,
    jumps: Jumps,
    layers: Sequence[Layer],
    inputs: Sequence[Array],
    outputs: Sequence[Array],
) -> list[float]:
    """Runs the program with a wait after each layer, and returns each one's seconds."""
    program.run(inputs, (), range(0))
    seconds = np.zeros(len(layers))
    for steps, sinks in jumps.walk(outputs):
        seconds += time_steps(program, layers, steps)
        if sinks:
            program.run((), sinks, range(0))
    program.run((), outputs, range(0))
    return seconds.tolist()


def time_steps(program: Program, layers: Sequence[Layer], steps: range) -> list[float]:
    """Runs some steps, and returns the seconds that each layer spent in them."""
    edges = list(itertools.accumulate((layer.launches for layer in layers), initial=0))
    seconds, first = [0.0] * len(layers), steps.start
    while first < steps.stop:
        layer = bisect.bisect_right(edges, first) - 1
        end, start = min(edges[layer + 1], steps.stop), time.perf_counter()
        program.run((), (), range(first, end))
        seconds[layer] += time.perf_counter() - start
        first = end
    return seconds


def sample_inputs(graph_inputs: Sequence[Tensor]) -> list[Array]:
    """Seeded values to try a graph with. Wide integers are 0 or 1, as they may be indices."""
    random = interrupts.import_late("numpy.random").default_rng(0)
    scales = {"uint8": 255, "int8": 127, "int16": 32767, "bool": 2, "int32": 2, "int64": 2}
    units = ((random.random(example_shape(x.shape)), x.dtype) for x in graph_inputs)
    return [np.asarray(unit * scales.get(dtype, 1)).astype(dtype) for unit, dtype in units]
