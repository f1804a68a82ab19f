"""Runs a graph on a device for our own purposes, on arrays that are not the interpreter's."""

from collections.abc import Callable, Sequence

from delegate.backends.base import Device
from delegate.graph import Array, Graph
from delegate.process.memory import aligned_array
from delegate.runtime.executors import Float16History, Settings, build_executor
from delegate.symbolic.integers import example_shape


class Runner:
    """A graph that is built for one device.

    What it learns of float16's limits stays here, as its inputs may be made up.
    """

    def __init__(self, graph: Graph, device: Device, settings: Settings) -> None:
        history = Float16History(is_rehearsal=True) if settings.precision.float16 else None
        self._graph, self._executor = graph, build_executor(graph, device, settings, history)

    def caller(self, inputs: Sequence[Array]) -> Callable[[], list[Array]]:
        """A call on those inputs. Its arrays are aligned as an interpreter's, and are reused."""
        sources = [aligned_array(each.shape, each.dtype) for each in inputs]
        sinks = [
            aligned_array(example_shape(each.shape), each.dtype) for each in self._graph.outputs
        ]
        for source, value in zip(sources, inputs, strict=True):
            source[...] = value

        def call() -> list[Array]:
            self._executor.run(sources, sinks)
            return sinks

        return call

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self.caller(inputs)()

    def release(self) -> None:
        self._executor.release()

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
