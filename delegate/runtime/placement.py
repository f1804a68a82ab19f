"""Chooses a partition's device before its first answer, by timing and checking the candidates."""

from collections.abc import Sequence

from delegate import ops
from delegate.errors import DeviceError
from delegate.graph import Array, Graph, fingerprint
from delegate.process.forking import cached_property
from delegate.runtime.audition import Audition, NeedsInputsError
from delegate.runtime.candidates import Candidate
from delegate.runtime.executors import Settings
from delegate.runtime.selection import Selector
from delegate.symbolic import typical

# A call on a GPU costs about this much with no work in it, and a slow core takes as long over
# that many operations.
LAUNCH_SECONDS, LAUNCH_WORK = 200e-6, 1_000_000


class Placement:
    """The choice of a device for one partition.

    Once it has answered it stays, so one input has one answer.
    """

    def __init__(self, whole: Graph, selector: Selector, settings: Settings) -> None:
        self.candidate = selector.first
        self.work = -1  # of the shapes that it was chosen for, if it has been
        self.is_open = True  # whether another shape, or a call's inputs, may change the choice
        self._is_idle = True  # with nothing to compute, as for an empty batch, nothing is shown
        self._whole, self._selector, self._settings = whole, selector, settings

    def choose(self, graph: Graph, inputs: Sequence[Array] | None) -> bool:
        """Chooses for the graph's shapes. False if that has to wait for a call's inputs."""
        self.work = typical(ops.work_of(graph))
        self._is_idle = not any(each.size for each in graph.outputs)
        audition = Audition(graph, inputs, self._settings, self._selector.is_auto)
        while self._is_in_doubt():
            if settled := self._selector.settled.get(self._identity):
                self.candidate, self.is_open = settled, False
                return True
            try:
                if self._passes(audition):
                    return True
            except NeedsInputsError:
                return False
        self.is_open = False
        return True

    def fault_in(self, graph: Graph) -> str | None:
        """How the chosen device is wrong on a plan with free axes, whose kernels are new to it."""
        if self._is_trusted(self.candidate):
            return None
        try:
            return Audition(graph, None, self._settings, False).fault_of(self.candidate, False)
        except NeedsInputsError:
            return None

    def settle(self) -> None:
        """Makes the choice final.

        The delegate remembers it, as a resize may make the partition anew.
        """
        if self.is_open and not self._is_idle:
            self._selector.settled[self._identity] = self.candidate
            self.is_open = False

    def move_on(self, reason: str) -> None:
        """Gives up the device, or raises DeviceError if there is no other."""
        self._give_up(self.candidate, reason)
        self.is_open = True

    def forget_graph(self) -> None:
        self._whole = Graph((), (), ())

    @cached_property
    def _identity(self) -> str:
        return fingerprint.of_graph(self._whole, with_shapes=False)

    def _is_in_doubt(self) -> bool:
        self.candidate = self._selector.first
        return not self._is_trusted(self.candidate)

    def _is_trusted(self, candidate: Candidate) -> bool:
        """Whether a candidate needs no audition.

        The CPU needs none, and nor does a software driver that the options have taken.
        """
        trusted = candidate.is_cpu or (candidate.info.is_software and not self._selector.is_auto)
        return trusted or not (self._settings.auditions and candidate.runs_kernels)

    def _passes(self, audition: Audition) -> bool:
        """Takes the best candidate, or else gives one up."""
        if self._is_idle and not self._selector.is_auto:
            return True
        best = self._fastest(audition) if self._selector.is_auto else self.candidate
        if best is None:
            return False
        self.candidate = best
        if best.is_cpu or not (fault := audition.fault_of(best, self._selector.is_forced)):
            return True
        self._give_up(best, fault)
        return False

    def _fastest(self, audition: Audition) -> Candidate | None:
        """Finds the fastest candidate, or gives None if one has failed and been given up."""
        selector, times = self._selector, dict[Candidate, float]()
        if self.work < LAUNCH_WORK and (cpu := selector.cpu()):
            selector.pass_over(selector.first, "the work is too small to pay for a launch")
            return cpu
        for each in sorted(selector.remaining(), key=lambda each: not each.is_cpu):
            if isinstance(seconds := audition.seconds_of(each), str):
                self._give_up(each, seconds)
                return None
            if each.is_cpu and seconds < LAUNCH_SECONDS:
                selector.pass_over(selector.first, "the CPU takes less time than a launch would")
                return each
            times[each] = seconds
        winner = min(times, key=times.__getitem__)
        for each, seconds in times.items():
            if each is not winner:
                ratio = seconds / times[winner]
                selector.pass_over(each, f"it took {ratio:.2f} times as long as {winner.info}")
        return winner

    def _give_up(self, candidate: Candidate, reason: str) -> None:
        if not self._selector.move_on(candidate, reason):
            raise DeviceError(f"{candidate.info} failed: {reason}")
