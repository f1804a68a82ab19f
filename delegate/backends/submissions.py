"""What the GPU backends share: buffers that grow, and submissions that end in good time.

A GPU's watchdog resets it if a job takes too long. Mali, Adreno and V3D allow about half a second,
and Windows two.
"""

from abc import abstractmethod
from collections.abc import Container, Iterator, Sequence

from delegate.backends.base import Program
from delegate.executable import ALIGNMENT, Executable, Step
from delegate.sizes import ceil_div
from delegate.targets.target import GpuApi, Target


def aligned(nbytes: int) -> int:
    return ceil_div(nbytes, ALIGNMENT) * ALIGNMENT


class GrowingProgram(Program):
    """A program whose buffers grow to fit the sizes that it takes, and never shrink."""

    def __init__(self, executable: Executable, target: Target) -> None:
        super().__init__(executable)
        self._largest_buffer = target.limits.buffer_bytes
        self._capacities: dict[int, int] = {}  # by buffer

    @abstractmethod
    def _reallocate(self, buffer: int, nbytes: int) -> None:
        """Frees a buffer's memory if it has any, and then gives it new memory."""

    def _reserve(self, buffer: int, nbytes: int) -> None:
        """Makes a buffer large enough. One that grows gets a quarter more, as it may grow again."""
        if nbytes <= self._capacities.get(buffer, 0):
            return
        if buffer in self._capacities:
            nbytes = max(nbytes, min(aligned(nbytes + nbytes // 4), self._largest_buffer))
        self._capacities[buffer] = 0  # if there is no memory, smaller sizes can still be taken
        self._reallocate(buffer, nbytes)
        self._capacities[buffer] = nbytes

    def _fit(self, sized: Executable, borrowed: Container[int]) -> None:
        """Takes an executable's inputs and outputs, and reserves each buffer that is its own."""
        self.inputs, self.outputs, self.step_count = sized.inputs, sized.outputs, len(sized.steps)
        for buffer, nbytes in enumerate(sized.buffer_sizes):
            if buffer not in borrowed:
                self._reserve(buffer, nbytes)


def api_of(target: Target) -> GpuApi:
    assert isinstance(target.platform, GpuApi)
    return target.platform


def slices(step: Step, target: Target, is_resizable: bool) -> list[Step]:
    """The launches of a step. If it is sliced, each has its first group as one more argument.

    There is always at least one, which has no threads if the step has none.
    """
    api, limits = api_of(target), target.limits
    if not (step.threads and api.must_slice(step.effort, step.groups, limits)):
        return [step._replace(arguments=(*step.arguments, 0)) if is_resizable else step]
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
