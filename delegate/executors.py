"""Runs a graph whose shapes are known: as kernels on a device, or as NumPy references."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from delegate import ops
from delegate.backends.base import Device, KernelDevice
from delegate.graph import Array, Graph, Tensor
from delegate.lowering.compile import lower_graph
from delegate.lowering.context import to_storage
from delegate.memory import plan_memory


class Executor(Protocol):
    launches: int
    memory_bytes: int

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Fills the outputs, which have the shapes and types of the graph's."""

    def release(self) -> None: ...


def build_executor(graph: Graph, device: Device) -> Executor:
    if isinstance(device, KernelDevice) and graph.nodes:
        return KernelExecutor(graph, device)
    return ReferenceExecutor(graph)


class KernelExecutor:
    def __init__(self, graph: Graph, device: KernelDevice) -> None:
        plan = lower_graph(graph, device.target)
        layout = plan_memory(plan, device.target.limits.buffer_bytes)
        self.launches, self.memory_bytes = len(plan.launches), sum(layout.buffer_sizes)
        self._program = device.load(plan, layout)
        try:
            # Drivers finish compiling at the first launch, which must not fall inside invoke().
            self._program.run([np.zeros(each.nbytes, np.uint8) for each in plan.inputs], None)
        except BaseException:
            self.release()
            raise

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        sources = [to_storage(each) if each.dtype == np.int64 else each for each in inputs]
        sinks = [np.empty(x.shape, np.int32) if x.dtype == np.int64 else x for x in outputs]
        self._program.run(sources, sinks)
        for sink, output in zip(sinks, outputs, strict=True):
            if sink is not output:
                output[...] = sink

    def release(self) -> None:
        self._program.release()


class ReferenceExecutor:
    launches = 0

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        last_reader = {tensor: node for node in graph.nodes for tensor in node.present_inputs}
        self._dead_after = [
            {each for each in node.present_inputs if last_reader[each] is node} - {*graph.outputs}
            for node in graph.nodes
        ]
        self.memory_bytes = sum(each.data.nbytes for each in last_reader if each.data is not None)

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        values: dict[Tensor, Array] = dict(zip(self._graph.inputs, inputs, strict=True))
        for node, dead in zip(self._graph.nodes, self._dead_after, strict=True):
            arguments = [tensor and values.get(tensor, tensor.data) for tensor in node.inputs]
            values.update(zip(node.outputs, ops.evaluate(node, arguments), strict=True))
            for tensor in dead:
                values.pop(tensor, None)
        for tensor, output in zip(self._graph.outputs, outputs, strict=True):
            output[...] = values[tensor]

    def release(self) -> None:
        pass
