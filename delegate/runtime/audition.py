"""Tries a graph on a device, for its time and for its answer. The cache keeps each result."""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import replace

from delegate.backends import registry
from delegate.backends.base import Device
from delegate.errors import ModelError, reason_for
from delegate.gpu_backend import GpuBackend
from delegate.graph import Array, Graph, fingerprint
from delegate.ops.control import may_never_end
from delegate.process import interrupts
from delegate.process.cores import core_count
from delegate.process.forking import cached_property
from delegate.runtime.cache import RETRY_SECONDS
from delegate.runtime.candidates import Candidate
from delegate.runtime.executors import Settings
from delegate.runtime.executors.profiling import repeat_timed, sample_inputs
from delegate.runtime.runner import Runner

log = logging.getLogger(__name__)

SECONDS_EACH = 0.2


class NeedsInputsError(Exception):
    """Made-up inputs do not suit the graph, and there has been no call yet."""


class Audition:
    """A trial of one graph on devices, which times or checks it.

    `inputs` are those of a call, if there has been one.
    """

    def __init__(
        self, graph: Graph, inputs: Sequence[Array] | None, settings: Settings, cpu_competes: bool
    ) -> None:
        self._graph, self._given = graph, inputs
        self._settings = replace(settings, tuning=False, profiling=False)
        self._on_cpu = self._settings if cpu_competes else self._settings.uncached

    def seconds_of(self, candidate: Candidate) -> float | str:
        """The median time of a call, with its copies in and out; or why the device failed."""
        threads = min(self._settings.threads, core_count()) if candidate.is_cpu else 0
        try:
            key = self._key("seconds", candidate, threads)
            if (result := self._settings.cache.recall(key)) is not None:
                return result
            device = candidate.open()
        except Exception as error:  # not remembered, as fork() may be the cause
            interrupts.reraise(error)
            return f"it did not start: {error}"
        inputs = self._inputs
        log.info("timing %s", candidate.info)
        try:
            with Runner(self._graph, device, self._settings) as runner:
                call = runner.caller(inputs)
                call()
                result = statistics.median(repeat_timed(call, SECONDS_EACH, fewest=1))
        except Exception as error:
            interrupts.reraise(error)
            self._settings.cache.remember(key, reason_for(error), RETRY_SECONDS)
            return reason_for(error)
        self._settings.cache.remember(key, result)
        return result

    def fault_of(self, candidate: Candidate, retries: bool) -> str | None:
        """How the device's answer is wrong, or why it failed. `retries` doubts an earlier fault."""
        key, cache = self._key("fault", candidate), self._settings.cache
        if (fault := cache.recall(key)) == "" or (fault and not retries):
            return fault or None
        inputs = self._inputs
        log.info("comparing %s with the CPU", candidate.info)
        checking = interrupts.import_late("delegate.runtime.checking")
        try:
            checker = checking.Checker(candidate.open(), self._oracle, self._settings)
            fault = checker.fault(self._graph, inputs)
        except Exception as error:
            interrupts.reraise(error)
            return reason_for(error)
        cache.remember(key, fault or "")
        return fault

    def _key(self, kind: str, candidate: Candidate, *more: object) -> str:
        return repr((kind, self._digest, candidate.identity, self._settings.precision, *more))

    @cached_property
    def _digest(self) -> str:
        return fingerprint.of_graph(self._graph)

    @cached_property
    def _oracle(self) -> Device:
        """The CPU's compiled kernels if they work here, or else the NumPy references."""
        *compiled, references = registry.get_backend(GpuBackend.CPU).all_devices()
        for device in compiled:
            with interrupts.suppress(Exception):
                device.open()
                Runner(Graph((), (), ()), device, self._settings.uncached).release()
                return device
        return references

    @cached_property
    def _inputs(self) -> Sequence[Array]:
        """The inputs to try: seeded ones where they will do, as a first call is often all zeros."""
        if self._given is None and may_never_end(self._graph):
            raise NeedsInputsError
        with Runner(self._graph, self._oracle, self._on_cpu) as runner:
            if not may_never_end(self._graph):
                with interrupts.suppress(ModelError):  # an index may be out of range
                    runner.run(seeded := sample_inputs(self._graph.inputs))
                    return seeded
            if self._given is None:
                raise NeedsInputsError
            runner.run(self._given)  # if the call itself is at fault, no device is
            return self._given
