"""Checks an exported library, by loading it as the stock interpreter's external delegate."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from delegate.errors import BackendUnavailableError, InputError
from delegate.gpu_backend import GpuBackend
from delegate.graph import Array
from delegate.measuring import interpreters
from delegate.measuring.comparison import FLOAT_TOLERANCE, UNSTABLE, Reference, difference
from delegate.measuring.structure import outline
from delegate.measuring.trial import Trial, Verdict
from delegate.options import Options

PASSED_ON = (
    *("precision_loss_allowed", "quantized_models_allowed", "dynamic_quantization_allowed"),
    *("max_delegated_partitions", "min_nodes_per_partition", "num_threads", "device"),
)


class ExportedLibrary:
    def __init__(self, path: Path, options: Options) -> None:
        name, self._options = str(path.resolve()), options
        try:  # the stock loader would lose the cause
            ctypes.CDLL(name).tflite_plugin_create_delegate  # noqa: B018
        except (AttributeError, OSError) as error:
            raise InputError(f"{path} is not a library for this machine: {error}") from None
        entries = {key: getattr(options, key) for key in PASSED_ON}
        entries["backend"] = str(options.backend)
        try:
            self._delegate = interpreters.stock_module().load_delegate(name, entries)
        except ValueError as error:
            raise BackendUnavailableError(str(error).strip().splitlines()[-1]) from None

    def partitions_in(self, content: bytes) -> int:
        subgraphs = outline(content, self._delegate)
        return sum(node.op == "DELEGATE" for nodes in subgraphs for node in nodes)

    def verdict(self, reference: Reference) -> Verdict:
        outputs = interpreters.infer(reference.load(self._delegate), reference.inputs)
        return judge(reference, outputs, self._options)


def judge(reference: Reference, outputs: Sequence[Array], options: Options) -> Verdict:
    """Judges the answer that a library gave under some options.

    Its layers cannot be seen. So where the outputs alone cannot show that it is right, it has to
    give the CPU backend's answer, whose layers are then checked. A GPU rounds in its own way, so
    it may be as far from that answer as the stock kernel sets are from each other.
    """
    gap = reference.compare(outputs, options.precision_loss_allowed)
    stock_difference = gap.spread if reference.has_truth else None
    verdict = Verdict(gap.difference, gap.allowed, 0, None, stock_difference)
    if gap.is_allowed and gap.spread <= UNSTABLE:
        return verdict
    on_gpu = options.backend in (GpuBackend.OPENCL, GpuBackend.OPENGL)
    allowed = max(FLOAT_TOLERANCE, gap.spread if on_gpu and math.isfinite(gap.spread) else 0)
    with Trial(reference, replace(options, backend=GpuBackend.CPU)) as trial:
        if max(map(difference, outputs, trial.outputs), default=0) <= allowed:
            return replace(trial.verdict(), difference=gap.difference)
    return replace(verdict, problem="its outputs are not the CPU backend's")
