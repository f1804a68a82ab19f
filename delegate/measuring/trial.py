"""Runs a model on one choice of options, and decides whether its answer is right."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from delegate.factory import GpuDelegate
from delegate.graph import Array, Graph
from delegate.measuring import interpreters, layers
from delegate.measuring.comparison import Reference
from delegate.measuring.timing import call_of
from delegate.options import Options

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verdict:
    difference: float  # of the whole model's worst output
    allowed: float
    layers_checked: int
    problem: str | None


class Trial(GpuDelegate):
    """A delegate that has run the model once, and kept what each partition took and gave."""

    def __init__(self, reference: Reference, options: Options) -> None:
        super().__init__(options)
        self._reference, self._options = reference, options
        self._runs: dict[int, layers.Run] = {}
        try:
            interpreter = reference.load(self)
            self._runtime.observe(self._record)
            self._outputs = interpreters.infer(interpreter, reference.inputs)
        except BaseException:
            self.close()
            raise
        self._runtime.observe(None)
        self.call = call_of(interpreter, reference.inputs)

    def verdict(self, thorough: bool = False) -> Verdict:
        """Where rounding piles up, the layers decide. Being thorough checks them in any case."""
        reference, float16 = self._reference, self._options.precision_loss_allowed
        gap, noisy = reference.compare(self._outputs, float16), reference.is_quantized or float16
        checked, problem = 0, None
        if not gap.is_allowed or (thorough and noisy):
            checked, problem = self._check_layers()
        if not (problem or gap.is_allowed or (noisy and checked)):
            problem = "the outputs differ, though no layer does"
        return Verdict(gap.difference, gap.allowed, checked, problem)

    def _check_layers(self) -> tuple[int, str | None]:
        device, checked = self.report.device, 0
        options = replace(self._options, backend=device.backend, device=device.name)
        options = replace(options, min_nodes_per_partition=0, cache_allowed=False)
        for run in self._runs.values():
            log.info("checking %d layers", len(run.nodes))
            checked += len(run.nodes)
            if fault := layers.first_fault(run, options):
                return checked, fault
        return checked, None

    def _record(self, graph: Graph, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        if graph.nodes and id(graph) not in self._runs:
            ends = (graph.inputs, inputs), (graph.outputs, outputs)
            given, made = ({x: v.copy() for x, v in zip(*end, strict=True)} for end in ends)
            self._runs[id(graph)] = layers.Run(graph.nodes, given, made)
