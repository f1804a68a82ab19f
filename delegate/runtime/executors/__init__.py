"""Runs a graph that has been specialised: as kernels on a device, or as NumPy references."""

from delegate.backends.base import Device, KernelDevice
from delegate.graph import Graph
from delegate.lowering.float16.policy import Precision
from delegate.runtime.executors.base import Executor, Settings
from delegate.runtime.executors.interpreting import InterpretingExecutor
from delegate.runtime.executors.kernels import KernelExecutor
from delegate.runtime.executors.references import ReferenceExecutor
from delegate.runtime.executors.resizable import ResizableExecutor
from delegate.runtime.executors.safe_float16 import Float16History, SafeFloat16Executor

__all__ = ["Executor", "Float16History", "Settings", "build_executor"]


def build_executor(
    graph: Graph, device: Device, settings: Settings, float16: Float16History | None
) -> Executor:
    def build(precision: Precision) -> Executor:
        if graph.origin and isinstance(device, KernelDevice) and device.resizes:
            return ResizableExecutor(graph, device, settings, precision)
        if graph.origin:
            return InterpretingExecutor(graph.origin.whole)
        # Where everything has folded away, there is nothing to send to a device.
        if isinstance(device, KernelDevice) and (graph.nodes or device.target.limits.follows_jumps):
            return KernelExecutor(graph, device, settings, precision)
        return ReferenceExecutor(graph, precision)

    if float16 is None:
        return build(settings.precision.in_float32)
    if isinstance(device, KernelDevice) and not device.target.limits.float16:
        float16.abandoned = True
    return SafeFloat16Executor(graph, build, settings.precision, float16)
