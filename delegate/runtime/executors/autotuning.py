"""Autotuning: times other schedules for each distinct layer, and remembers the winners."""

import json
import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from delegate import ops
from delegate.backends.base import KernelDevice
from delegate.compiler.compile import CompileOptions, compile
from delegate.compiler.lower import fuse
from delegate.errors import DeviceError
from delegate.graph import Array, Graph, fingerprint
from delegate.lowering.pieces import cut_arrays, piece_bytes
from delegate.lowering.storage import STORAGE, stored_size, to_storage
from delegate.ops.linear.base import Weighted
from delegate.process import interrupts
from delegate.runtime.cache import Cache
from delegate.runtime.executors.jumps import Jumps
from delegate.runtime.executors.profiling import run_timed, sample_inputs
from delegate.targets.target import Schedule, Target

log = logging.getLogger(__name__)

BUDGET_SECONDS = 30.0  # no candidate starts after this
SECONDS_PER_CANDIDATE = 0.3
MIN_ROUNDS, MAX_ROUNDS = 2, 25
MARGIN = 0.95  # a smaller gain is as likely to be noise


def autotune(
    graph: Graph, target: Target, options: CompileOptions, device: KernelDevice, cache: Cache
) -> dict[str, Schedule]:
    """The best schedule for each layer that has weights, by the layer's fingerprint."""
    fused = fuse(graph, target, options.precision, options.debugging.fusion)
    names = {
        tuple(member.index for member in node.members): fingerprint.of_layer(node)
        for node in fused.nodes
        if isinstance(ops.lookup(node), Weighted)
    }
    key = repr(("tuning", device.identity, target, options.precision.float16))
    winners = _remembered(cache, key)
    if untuned := {nodes: name for nodes, name in names.items() if name not in winners}:
        found = _search(_Subject(graph, target, options, device, untuned))
        winners |= found
        cache.write(key, [json.dumps(_remembered(cache, key) | found).encode()])
    schedules = {each.name: each for each in (target.schedule, *target.alternatives())}
    return {name: schedules[winners[name]] for name in names.values()}


class _Subject(NamedTuple):
    """A graph that is being tuned for a device."""

    graph: Graph
    target: Target
    options: CompileOptions
    device: KernelDevice
    layers: Mapping[tuple[int, ...], str]  # the fingerprint of each, by its nodes


def _remembered(cache: Cache, key: str) -> dict[str, str]:
    return json.loads(bytes(cache.read(key) or b"{}"))


def _search(subject: _Subject) -> dict[str, str]:
    deadline, usual = time.monotonic() + BUDGET_SECONDS, subject.target.schedule
    best = dict.fromkeys(subject.layers.values(), (MARGIN, usual.name))
    with ExitStack() as cleanup:
        baseline = _Trial(subject, usual, cleanup)
        for schedule in subject.target.alternatives():
            if time.monotonic() > deadline:
                break
            log.info("tuning %d layers: trying %s", len(best), schedule.name)
            try:
                with ExitStack() as brief:
                    ratios = _race(_Trial(subject, schedule, brief), baseline)
            except DeviceError as error:  # it may need more registers or memory than there are
                interrupts.reraise(error)
                log.info("%s cannot run: %s", schedule.name, str(error))
                continue
            for name, ratio in ratios.items():
                best[name] = min(best[name], (ratio, schedule.name))
    return {name: winner for name, (_, winner) in best.items()}


class _Trial:
    """The whole graph, with one schedule for all the layers that are being tuned."""

    def __init__(self, subject: _Subject, schedule: Schedule, cleanup: ExitStack) -> None:
        schedules = dict.fromkeys(subject.layers.values(), schedule)
        options = replace(subject.options, schedules=schedules)
        executable = compile(subject.graph, subject.target, options)
        self.name, self._layers = schedule.name, executable.layers
        self._names = subject.layers
        self._program = subject.device.load(executable, subject.target.schedule.workers)
        cleanup.callback(self._program.release)
        self._jumps = Jumps(executable, self._program)
        status, size = (
            np.zeros(executable.inputs[-1].nbytes, np.uint8),
            piece_bytes(subject.target.limits),
        )
        inputs = list(map(to_storage, sample_inputs(subject.graph.inputs)))
        self.outputs = [
            np.empty(stored_size(x), STORAGE[x.dtype].value) for x in subject.graph.outputs
        ]
        self._sources = [*cut_arrays(inputs, size), status]
        self._sinks = [*cut_arrays(self.outputs, size), status.copy()]

    def run(self) -> dict[str, float]:
        seconds = run_timed(self._program, self._jumps, self._layers, self._sources, self._sinks)
        totals: dict[str, float] = defaultdict(float)
        for layer, spent in zip(self._layers, seconds, strict=True):
            if layer.nodes in self._names:
                totals[self._names[layer.nodes]] += spent
        return totals


def _race(trial: _Trial, baseline: _Trial) -> dict[str, float]:
    """Each layer's time over the baseline's. They take turns, as a device's clock drifts."""
    rounds = [(trial.run(), baseline.run())]  # this one also warms the driver up
    if not all(map(_agree, trial.outputs, baseline.outputs)):
        log.error("the schedule %s gives another answer, which is a bug; not using it", trial.name)
        return {}
    end = time.monotonic() + SECONDS_PER_CANDIDATE
    while len(rounds) <= MIN_ROUNDS or (len(rounds) < MAX_ROUNDS and time.monotonic() < end):
        rounds.append((trial.run(), baseline.run()))
    return {
        name: statistics.median(ours[name] / usual[name] for ours, usual in rounds[1:])
        for name in rounds[0][0]
    }


def _agree(got: Array, want: Array) -> bool:
    """Whether two answers differ only by rounding, as all schedules add the same products."""
    if want.dtype.kind != "f":
        return bool((abs(got.astype(np.int64) - want) <= 1).all())
    largest = np.abs(want[np.isfinite(want)]).max(initial=0)
    return bool(np.allclose(got, want, rtol=0, atol=1e-3 * largest, equal_nan=True))
