"""Runs a graph as generated kernels."""

from collections.abc import Sequence, Set

import numpy as np

from delegate import float16
from delegate.backends.base import KernelDevice
from delegate.errors import require
from delegate.executors.base import Executor
from delegate.graph import Array, Graph
from delegate.lowering.compile import lower_graph
from delegate.lowering.storage import to_storage
from delegate.memory import plan_memory


class KernelExecutor(Executor):
    def __init__(self, graph: Graph, device: KernelDevice, keep_float32: Set[int] | None) -> None:
        plan = lower_graph(graph, device.target, keep_float32)
        layout = plan_memory(plan, device.target.limits.buffer_bytes)
        self.launches, self.memory_bytes = len(plan.launches), sum(layout.buffer_sizes)
        self._failures, self._watched = plan.failures, plan.watched
        self._clear_status = np.zeros(plan.status.nbytes, np.uint8).view(np.int32)
        self._program = device.load(plan, layout)
        try:
            # Drivers finish compiling at the first launch, which must not fall inside invoke().
            self._program.run([np.zeros(each.nbytes, np.uint8) for each in plan.inputs], None)
        except BaseException:
            self.release()
            raise

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> set[int]:
        sources = [to_storage(each) if each.dtype == np.int64 else each for each in inputs]
        sinks = [np.empty(x.shape, np.int32) if x.dtype == np.int64 else x for x in outputs]
        status = np.empty_like(self._clear_status)
        self._program.run([*sources, self._clear_status], [*sinks, status])
        for sink, output in zip(sinks, outputs, strict=True):
            if sink is not output:
                output[...] = sink
        watched = self._watched.items()
        damaged = {index for index, word in watched if float16.flags_show_damage(status[word:])}
        for message, word in self._failures.items():
            require(damaged or not status[word], message)  # damage may be what caused it
        return damaged

    def release(self) -> None:
        self._program.release()
