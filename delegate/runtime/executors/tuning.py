"""Times other schedules for each distinct layer, and remembers the winners."""

import json
import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack

import numpy as np

from delegate import ops
from delegate.compiler.compile import Compiler
from delegate.errors import DeviceError
from delegate.graph import Array, Node, fingerprint
from delegate.lowering.pieces import cut_arrays, piece_bytes
from delegate.lowering.storage import STORAGE, stored_size, to_storage
from delegate.ops.linear.base import Weighted
from delegate.process import interrupts
from delegate.runtime.cache import Cache
from delegate.runtime.executors.jumps import Jumps
from delegate.runtime.executors.profiling import run_timed, sample_inputs
from delegate.targets.target import Schedule

log = logging.getLogger(__name__)

BUDGET_SECONDS = 30.0  # no candidate starts after this
SECONDS_PER_CANDIDATE = 0.3
MIN_ROUNDS, MAX_ROUNDS = 2, 25
MARGIN = 0.95  # a smaller gain is as likely to be noise


def tune(compiler: Compiler, cache: Cache) -> dict[Node, Schedule]:
    """The best schedule for each layer that has weights."""
    target, weighted = compiler.target, compiler.graph.nodes
    names = {x: fingerprint.of_layer(x) for x in weighted if isinstance(ops.lookup(x), Weighted)}
    key = repr(("tuning", compiler.device.identity, target, compiler.precision.float16))
    winners = _remembered(cache, key)
    if untuned := {node: name for node, name in names.items() if name not in winners}:
        found = _search(compiler, untuned)
        winners |= found
        cache.write(key, [json.dumps(_remembered(cache, key) | found).encode()])
    schedules = {each.name: each for each in (target.schedule, *target.alternatives())}
    return {node: schedules[winners[name]] for node, name in names.items()}


def _remembered(cache: Cache, key: str) -> dict[str, str]:
    return json.loads(bytes(cache.read(key) or b"{}"))


def _search(compiler: Compiler, layers: Mapping[Node, str]) -> dict[str, str]:
    deadline, usual = time.monotonic() + BUDGET_SECONDS, compiler.target.schedule
    best = dict.fromkeys(layers.values(), (MARGIN, usual.name))
    with ExitStack() as cleanup:
        baseline = _Trial(compiler, layers, usual, cleanup)
        for schedule in compiler.target.alternatives():
            if time.monotonic() > deadline:
                break
            log.info("tuning %d layers: trying %s", len(best), schedule.name)
            try:
                with ExitStack() as brief:
                    ratios = _race(_Trial(compiler, layers, schedule, brief), baseline)
            except DeviceError as error:  # it may need more registers or memory than there are
                interrupts.reraise(error)
                log.info("%s cannot run: %s", schedule.name, str(error))
                continue
            for name, ratio in ratios.items():
                best[name] = min(best[name], (ratio, schedule.name))
    return {name: winner for name, (_, winner) in best.items()}


class _Trial:
    """The whole graph, with one schedule for all the layers that are being tuned."""

    def __init__(
        self, compiler: Compiler, layers: Mapping[Node, str], schedule: Schedule, cleanup: ExitStack
    ) -> None:
        executable = compiler.compile(dict.fromkeys(layers, schedule))
        self.name, self._layers = schedule.name, executable.layers
        self._names = {tuple(x.index for x in node.members): layers[node] for node in layers}
        self._program = compiler.device.load(executable, compiler.target.schedule.workers)
        cleanup.callback(self._program.release)
        self._jumps = Jumps(executable, self._program)
        status, size = (
            np.zeros(executable.inputs[-1].nbytes, np.uint8),
            piece_bytes(compiler.target.limits),
        )
        inputs = list(map(to_storage, sample_inputs(compiler.graph.inputs)))
        self.outputs = [
            np.empty(stored_size(x), STORAGE[x.dtype].value) for x in compiler.graph.outputs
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
    """Schedules add the same products, so only a compiler's own rounding may differ."""
    if want.dtype.kind != "f":
        return bool((abs(got.astype(np.int64) - want) <= 1).all())
    largest = np.abs(want[np.isfinite(want)]).max(initial=0)
    return bool(np.allclose(got, want, rtol=0, atol=1e-3 * largest, equal_nan=True))
