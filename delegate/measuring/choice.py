"""Chooses a device for a model by running it on each."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from delegate.backends import registry
from delegate.errors import BackendUnavailableError
from delegate.gpu_backend import GpuBackend
from delegate.graph import Array
from delegate.measuring import interpreters
from delegate.measuring.comparison import Reference
from delegate.measuring.interpreters import Model, read_model
from delegate.measuring.timing import Call, call_of, time_in_turns
from delegate.options import Options
from delegate.process import interrupts
from delegate.process.cores import core_count

log = logging.getLogger(__name__)

PLAIN = "the plain interpreter"


@dataclass(frozen=True)
class Contender:
    """One device or delegate in a ranking, with its time or its problem."""

    label: str
    options: Options | None  # None where it is not this delegate
    milliseconds: float | None  # the median call. None where there is a problem.
    problem: str | None = None


@dataclass(frozen=True)
class Ranking:
    """The result of `choose_backend`: every contender, and which is the fastest."""

    contenders: tuple[Contender, ...]  # the fastest first, and those with a problem last

    @property
    def best_options(self) -> Options | None:
        """The options of the fastest choice, or None when that is not this delegate."""
        return self.contenders[0].options

    @property
    def advice(self) -> str:
        label = self.contenders[0].label
        return f"{'no delegate' if label == PLAIN else label} is the fastest choice"

    def __str__(self) -> str:
        lines = [
            f"{'-':>12}  {x.label}: {x.problem}"
            if x.problem
            else f"{x.milliseconds:9.3f} ms  {x.label}"
            for x in self.contenders
        ]
        return "\n".join([*lines, self.advice])


def choose_backend(
    model: Model,
    options: Options | None = None,
    *,
    inputs: Sequence[Array] | None = None,
    other_delegates: Mapping[str, Any] | None = None,
) -> Ranking:
    """Times a model, given as a path or as bytes, on every device and on the plain interpreter.

    Each device gets `options`, with its own `backend` and `device`. A wrong answer does not count.
    """
    options = options or Options()
    options = replace(options, num_threads=options.num_threads or core_count())
    reference = Reference(read_model(model), options.num_threads or 1, inputs)
    return rank(reference, [*each_device(options), *(other_delegates or {}).items()])


def rank(reference: Reference, entries: Sequence[tuple[str, Any]]) -> Ranking:
    """Checks and times each entry beside the plain interpreter.

    Each entry is a label, with our options or else another delegate.
    """
    entrants: list[tuple[str, Options | None, Call]] = []
    entrants.append((PLAIN, None, call_of(reference.stock, reference.inputs)))
    failed = []
    with ExitStack() as cleanup:
        for label, entry in entries:
            log.info("trying %s", label)
            own = entry if isinstance(entry, Options) else None
            try:
                call = _ours(reference, own, cleanup) if own else _other_delegate(reference, entry)
                entrants.append((label, own, call))
            except (RuntimeError, ValueError) as error:
                interrupts.reraise(error)
                failed.append(Contender(label, own, None, str(error)))
        log.info("timing %d contenders", len(entrants))
        timings = time_in_turns([call for _, _, call in entrants])
    timed = [Contender(*x[:2], time.median_ms) for x, time in zip(entrants, timings, strict=True)]
    return Ranking((*sorted(timed, key=lambda each: each.milliseconds or 0), *failed))


def each_device(options: Options) -> Iterator[tuple[str, Options]]:
    """Each device's label, and the options that force it."""
    for backend in registry.list_backends():
        try:
            devices = backend.devices()
        except BackendUnavailableError:
            continue
        # The CPU's second device is NumPy on the same processor.
        for number, info in enumerate(devices[:1] if backend.name is GpuBackend.CPU else devices):
            yield str(info), replace(options, backend=backend.name, device=number)


def _ours(reference: Reference, options: Options, cleanup: ExitStack) -> Call:
    from delegate.measuring.trial import Trial  # it needs flatbuffers, and the library does not

    trial = Trial(reference, options)
    cleanup.callback(trial.close)
    problem = trial.verdict().problem if trial.report.partitions else "no node was delegated"
    if problem:
        raise RuntimeError(problem)
    return trial.call


def _other_delegate(reference: Reference, delegate: Any) -> Call:
    interpreter = reference.load(delegate)
    gap = reference.compare(interpreters.infer(interpreter, reference.inputs), float16=True)
    if not gap.is_allowed:
        raise RuntimeError(f"its answer differs by {gap.difference:.1e}")
    return call_of(interpreter, reference.inputs)
