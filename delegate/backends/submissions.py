"""Divides a program into submissions that end well before a GPU's watchdog would reset it.

Mali, Adreno and V3D allow a job about half a second, and Windows two.
"""

from collections.abc import Iterator, Sequence

from delegate.executable import Step
from delegate.sizes import ceil_div
from delegate.targets.target import GpuApi, Target


def api_of(target: Target) -> GpuApi:
    assert isinstance(target.platform, GpuApi)
    return target.platform


def slices(step: Step, target: Target) -> list[Step]:
    """The launches of a step. If it is sliced, each has its first group as one more argument."""
    api, limits = api_of(target), target.limits
    if not api.must_slice(step.effort, step.groups, limits):
        return [step]
    groups = min(
        max(step.groups * api.most_effort // max(step.effort, 1), 1), limits.groups_per_axis
    )
    part = step._replace(threads=groups * step.group_size)
    part = part._replace(effort=ceil_div(step.effort * groups, step.groups))
    starts = range(0, step.groups, groups)
    last = part._replace(threads=step.threads - starts[-1] * step.group_size)
    parts = [*[part] * (len(starts) - 1), last]
    return [x._replace(arguments=(*x.arguments, at)) for x, at in zip(parts, starts, strict=True)]


def batches(efforts: Sequence[int], target: Target) -> Iterator[slice]:
    """Divides launches into submissions, of which there is always at least one."""
    start, total, most = 0, 0, api_of(target).most_effort
    for position, effort in enumerate(efforts):
        if total and total + effort > most:
            yield slice(start, position)
            start, total = position, 0
        total += effort
    yield slice(start, len(efforts))
