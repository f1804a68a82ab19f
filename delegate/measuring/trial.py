"""Runs a model on one choice of options, and decides whether its answer is right."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from delegate.factory import GpuDelegate
from delegate.graph import Array, Graph
from delegate.measuring import interpreters, layers
from delegate.measuring.comparison import QUANTIZED_TOLERANCE, UNSTABLE, Reference
from delegate.measuring.fusions import RANKING_OPS, first_wrong_fusion
from delegate.measuring.timing import call_of
from delegate.options import Options

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verdict:
    """Whether a trial's answer is right, and the differences on which that rests."""

    difference: float  # of the whole model's worst output
    allowed: float
    layers_checked: int
    problem: str | None
    # For a dynamic-range model, where each difference is from its weights as floats.
    stock_difference: float | None = None
    wrong_stock_layer: str | None = None


class Trial(GpuDelegate):
    """A delegate that has run the model once, and kept what each partition took and gave."""

    def __init__(self, reference: Reference, options: Options) -> None:
        super().__init__(options)
        self._reference, self._options = reference, options
        self._runs: dict[int, layers.Run] = {}
        try:
            interpreter = reference.load(self)
            self._runtime.observe(self._record)
            self.outputs = interpreters.infer(interpreter, reference.inputs)
        except BaseException:
            self.close()
            raise
        self._runtime.observe(None)
        self.call = call_of(interpreter, reference.inputs)

    def verdict(self, thorough: bool = False) -> Verdict:
        """Judges the answer.

        Where rounding piles up, the layers decide. Being thorough checks them in any case.
        """
        reference, float16 = self._reference, self._options.precision_loss_allowed
        gap = reference.compare(self.outputs, float16)
        ops = {node.op for run in self._runs.values() for node in run.nodes}
        ranks = not RANKING_OPS.isdisjoint(ops | {node.op for node in self.report.left})
        noisy = reference.is_quantized or reference.has_truth or float16 or ranks
        stock_difference = gap.spread if reference.has_truth else None
        verdict = Verdict(gap.difference, gap.allowed, 0, None, stock_difference)
        if not gap.is_allowed or gap.spread > UNSTABLE or (thorough and noisy):
            stock_is_far = (stock_difference or 0) > QUANTIZED_TOLERANCE
            verdict = self._check_layers(verdict, stock_too=thorough and stock_is_far)
        if not (verdict.problem or gap.is_allowed or (noisy and verdict.layers_checked)):
            return replace(verdict, problem="the outputs differ, though no layer does")
        return verdict

    def _check_layers(self, verdict: Verdict, stock_too: bool) -> Verdict:
        for run in self._runs.values():
            log.info("checking %d layers", len(run.nodes))
            verdict = replace(verdict, layers_checked=verdict.layers_checked + len(run.nodes))
            for options in self._devices_of(run):
                unfused = {**run.inputs, **layers.on_delegate(run.nodes, run.inputs, None, options)}
                problem = layers.first_wrong_layer(run, unfused, options)
                if problem := problem or first_wrong_fusion(run, unfused, options):
                    return replace(verdict, problem=problem)
            if stock_too and (node := layers.first_wrong_stock_layer(run, unfused)):
                verdict, stock_too = replace(verdict, wrong_stock_layer=str(node)), False
        return verdict

    def _devices_of(self, run: layers.Run) -> list[Options]:
        """Options that force the run's device, and any other with a partition of such indices."""
        report, indices = self.report, {node.index for node in run.nodes}
        own = [part for part in report.partitions if not indices.isdisjoint(part.nodes)]
        devices = dict.fromkeys((part.backend, part.device) for part in own or report.partitions)
        options = replace(self._options, min_nodes_per_partition=0, cache_allowed=False)
        return [replace(options, backend=backend, device=name) for backend, name in devices]

    def _record(self, graph: Graph, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        if graph.nodes and id(graph) not in self._runs:
            sides = (graph.inputs, inputs), (graph.outputs, outputs)
            given, made = ({x: v.copy() for x, v in zip(*side, strict=True)} for side in sides)
            self._runs[id(graph)] = layers.Run(graph.nodes, given, made)
