"""Works out the inputs on which a library checks a GPU, and how far rounding may move each output.

The tolerances are measured, by running the CPU on inputs that are slightly perturbed.
library/audition.c makes the same inputs, and compares in the same way.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from delegate import ops
from delegate.backends import registry
from delegate.errors import ModelError
from delegate.export.digest import random_words
from delegate.gpu_backend import GpuBackend
from delegate.graph import Array, Graph, Shape, Tensor, provenance
from delegate.lowering import numerics
from delegate.lowering.float16.policy import Precision
from delegate.measuring.comparison import difference
from delegate.ops.control import may_never_end
from delegate.options import Options
from delegate.runtime import checking
from delegate.runtime.cache import Cache
from delegate.runtime.checking import FLOAT32_WHOLE, ROUNDED_WHOLE, Tolerance
from delegate.runtime.executors import Settings
from delegate.runtime.runner import Runner
from delegate.runtime.variants import Variant
from delegate.symbolic import typical

PERTURBED_RUNS, SPREAD_FACTOR = 4, 4
UNMEASURED_SPREAD = 0.125  # where rounding piles up, and no input can be made up
ATTEMPTS = 3


class Fill(NamedTuple):
    """Random numbers of `unit` bytes, whose bits are one of `span` integers from `low` up."""

    unit: int
    low: int
    span: int


class TrialInput(NamedTuple):
    shape: Shape
    values: bytes  # if they decide a shape
    nbytes: int
    fill: Fill


class TrialOutput(NamedTuple):
    tensor: Tensor
    is_continuous: bool
    # Of its norm, in float32 and in float16. None where no answer could be called wrong.
    shares: tuple[float | None, ...]


@dataclass(frozen=True)
class Trial:
    work: int
    inputs: Sequence[TrialInput] | None  # None if the first call's have to do
    outputs: Sequence[TrialOutput]

    @property
    def is_telling(self) -> bool:
        """Whether it can show that a GPU is wrong."""
        return any(each.shares[0] is not None for each in self.outputs)


def _fill_of(tensor: Tensor, attempt: int) -> Fill:
    """The later attempts are gentler, for a model that noise saturates or an index upsets."""
    dtype = np.dtype(tensor.dtype)
    if dtype.kind in "fc":
        real = np.dtype(np.float32) if dtype.kind == "c" else dtype
        ends = np.array([(1 / 8, 1), (1 / 64, 1 / 4), (16, 255)][attempt], real)
        low, high = ends.view(f"i{real.itemsize}").tolist()
        return Fill(real.itemsize, low, high - low)
    if not numerics.quantization_of(tensor) and (attempt or dtype.name not in ("int8", "uint8")):
        return Fill(dtype.itemsize, *[(0, 2), (1, 1), (0, 1)][attempt])
    count = min(256**dtype.itemsize, 1 << 16) >> 2 * attempt
    return Fill(dtype.itemsize, (0 if dtype.kind == "i" else 128) - count // 2, count)


def _made_up(tensor: Tensor, shape: Shape, fill: Fill, position: int) -> Array:
    count = math.prod(shape) * np.dtype(tensor.dtype).itemsize // fill.unit
    bits = (random_words(position << 32, count) % np.uint64(fill.span)).astype(np.int64) + fill.low
    return bits.astype(f"i{fill.unit}").view(tensor.dtype).reshape(shape)


def _share(spread: float, is_rounded: bool, is_continuous: bool) -> float | None:
    if is_rounded and not (is_continuous or spread):  # it may yet jump, and by any amount
        return None
    share = (ROUNDED_WHOLE if is_rounded else FLOAT32_WHOLE).floats + SPREAD_FACTOR * spread
    # The steps are coarse, so that the exporting machine's last digits seldom show in a library.
    share = 2 ** (math.ceil(4 * math.log2(share)) / 4) if share < 1 else 1
    return share if share < 1 else None


class Examiner:
    """The maker of one call's trial. `rounds_inputs` says that the library's CPU kernels do."""

    def __init__(self, whole: Graph, variant: Variant, rounds_inputs: bool, float16: bool) -> None:
        self._whole, self._variant, self._graph = whole, variant, variant.graph
        self._rounds_inputs = rounds_inputs
        is_rounded = rounds_inputs or any(map(checking.rounds, self._graph.nodes))
        self._roundings = is_rounded, is_rounded or float16
        self._work = typical(ops.work_of(self._graph))
        self._jumpy: set[Tensor] = set()
        for node in self._graph.nodes:
            if not (checking.is_continuous(node) and self._jumpy.isdisjoint(node.present_inputs)):
                self._jumpy.update(node.outputs)

    def trial(self) -> Trial:
        """The first trial on made-up inputs that is telling, or else one on a call's own."""
        if not may_never_end(self._graph):
            with provenance.recording(None):
                trials = self._made_up_trials()
                if first := next(trials, None):
                    return (
                        first
                        if first.is_telling
                        else next((x for x in trials if x.is_telling), first)
                    )
        count = len(self._graph.outputs)
        return self._with_spreads(None, [[0.0] * count, [UNMEASURED_SPREAD] * count], False)

    def _made_up_trials(self) -> Iterator[Trial]:
        variant, tensors = self._variant, self._whole.inputs
        with self._runner(self._rounds_inputs) as runner:
            for attempt in range(ATTEMPTS):
                fills = [_fill_of(each, attempt) for each in tensors]
                arrays = [*map(_made_up, tensors, variant.shapes, fills, range(len(fills)))]
                values = [variant.fixed.get(at, each) for at, each in enumerate(arrays)]
                try:
                    spreads = self._spreads(runner, values)
                except ModelError:  # an index may be out of range
                    continue
                inputs = [
                    TrialInput(x.shape, x.tobytes() * (at in variant.fixed), x.nbytes, fills[at])
                    for at, x in enumerate(values)
                ]
                yield self._with_spreads(inputs, spreads, True)

    def _runner(self, rounds_inputs: bool) -> Runner:
        device = registry.get_backend(GpuBackend.CPU).all_devices()[0]
        device.open()
        precision = Precision(dynamic_quantization=rounds_inputs)
        return Runner(
            self._graph, device, Settings(Cache(Options(cache_allowed=False)), 1, precision)
        )

    def _spreads(self, runner: Runner, values: Sequence[Array]) -> list[list[float]]:
        """How far each output moves, with the last digits of the inputs and with coarser ones."""
        variant, random = self._variant, np.random.default_rng(0)
        positions = variant.input_positions
        answer = runner.run([values[at] for at in positions])

        def moved(by: Tolerance) -> list[Array]:
            return [
                values[at]
                if at in variant.fixed
                else checking.perturbed(self._whole.inputs[at], values[at], by, True, random)
                for at in positions
            ]

        def spread(others: Sequence[Sequence[Array]]) -> list[float]:
            return [
                max(difference(each[at], answer[at], *quantization_step(x)) for each in others)
                for at, x in enumerate(self._graph.outputs)
            ]

        def runs(by: Tolerance) -> list[list[Array]]:
            return [runner.run(moved(by)) for _ in range(PERTURBED_RUNS)]

        fine = [answer] if all(self._roundings) else runs(FLOAT32_WHOLE)
        coarse = runs(ROUNDED_WHOLE) if any(self._roundings) else [answer]
        if self._rounds_inputs:  # a GPU does not
            with self._runner(rounds_inputs=False) as exact:
                coarse.append(exact.run([values[at] for at in positions]))
        return [spread(fine), spread(coarse)]

    def _with_spreads(
        self, inputs: Sequence[TrialInput] | None, spreads: list[list[float]], is_measured: bool
    ) -> Trial:
        computed, outputs = iter(enumerate(self._graph.outputs)), []
        for tensor in self._variant.outputs:
            if tensor.data is not None:
                outputs.append(TrialOutput(tensor, True, (None, None)))
                continue
            at, result = next(computed)
            is_continuous = result not in self._jumpy
            shares = (
                _share(spreads[x][at] * (is_measured or is_continuous), x, is_continuous)
                for x in self._roundings
            )
            outputs.append(TrialOutput(tensor, is_continuous, tuple(shares)))
        return Trial(self._work, inputs, outputs)


def quantization_step(tensor: Tensor) -> tuple[int, int]:
    """By how much each of a tensor's numbers may be off, and which of them stands for zero."""
    return int(bool(numerics.quantization_of(tensor))), numerics.zero_of(tensor)
