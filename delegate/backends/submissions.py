"""Divides a program into submissions that end well before a GPU's watchdog would reset it.

Mali, Adreno and V3D allow a job about half a second, and Windows two.
"""

from collections.abc import Iterator, Sequence

from delegate.codegen.kernel import Kernel
from delegate.lowering.executable import Step
from delegate.report import DeviceKind
from delegate.sizes import ceil_div
from delegate.targets.target import Limits

# An estimate of a tenth of a second's work on the slowest GPUs: 0.4 GFLOP of a float product.
MOST_EFFORT = 50_000_000
DISCRETE_SPEEDUP = 16


def most_effort(kind: DeviceKind) -> int:
    return MOST_EFFORT * (DISCRETE_SPEEDUP if kind is DeviceKind.DISCRETE_GPU else 1)


def is_sliced(work: Kernel | Step, most: int, limits: Limits) -> bool:
    """Whether it has too much effort or too many groups for one launch."""
    return work.effort > most or work.groups > limits.groups_per_axis


def slices(step: Step, most: int, limits: Limits) -> list[Step]:
    """The launches of a step. If it is sliced, each has its first group as one more argument."""
    if not is_sliced(step, most, limits):
        return [step]
    groups = min(max(step.groups * most // max(step.effort, 1), 1), limits.groups_per_axis)
    part = step._replace(threads=groups * step.group_size)
    part = part._replace(effort=ceil_div(step.effort * groups, step.groups))
    starts = range(0, step.groups, groups)
    last = part._replace(threads=step.threads - starts[-1] * step.group_size)
    parts = [*[part] * (len(starts) - 1), last]
    return [x._replace(arguments=(*x.arguments, at)) for x, at in zip(parts, starts, strict=True)]


def batches(efforts: Sequence[int], most: int) -> Iterator[slice]:
    """Runs of launches, of which there is always at least one."""
    start = total = 0
    for position, effort in enumerate(efforts):
        if total and total + effort > most:
            yield slice(start, position)
            start, total = position, 0
        total += effort
    yield slice(start, len(efforts))
