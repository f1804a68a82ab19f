"""Runs a graph as generated kernels."""

from collections.abc import Sequence
from ctypes import c_uint64
from dataclasses import replace

import numpy as np

from delegate.backends.base import EndType, KernelDevice, NativeCall, NativeProgram
from delegate.compiler.tables import with_tables_as_inputs
from delegate.errors import require
from delegate.graph import Array, Graph, Tensor, fingerprint
from delegate.lowering.executable import Executable
from delegate.lowering.float16.policy import Precision
from delegate.lowering.float16.range_check import damaged_tensors
from delegate.lowering.pieces import cut_arrays, piece_bytes
from delegate.lowering.storage import stored_bytes, to_storage
from delegate.process import interrupts
from delegate.report import LayerProfile
from delegate.runtime.executors.base import Executor
from delegate.runtime.executors.jumps import Jumps
from delegate.runtime.executors.profiling import run_timed
from delegate.runtime.executors.settings import Settings


class KernelExecutor(Executor):
    def __init__(
        self, graph: Graph, device: KernelDevice, settings: Settings, precision: Precision
    ) -> None:
        self._tables, self._input_count = list[Array](), len(graph.inputs)
        if device.runs_natively and _lends(graph, device, settings):
            graph, self._tables = with_tables_as_inputs(graph)
        key, executable = _obtain(graph, device, settings, precision)
        self.launches = len(executable.steps)
        self.weight_bytes = {name: executable.buffer_sizes[at] for at, name in executable.digests}
        everything = sum(executable.buffer_sizes[executable.lent :])
        self.memory_bytes = everything - sum(self.weight_bytes.values())
        self._failures, self._watched = executable.failures, executable.watched
        self._layers, self._profiling = executable.layers, settings.profiling
        self._seconds, self._calls = np.zeros(len(self._layers)), 0
        ends = (*graph.inputs, *graph.outputs)
        self._narrows = any(each.dtype == "int64" for each in ends)
        self._piece_bytes = piece_bytes(device.target.limits)
        self._cuts = any(stored_bytes(x) > self._piece_bytes for x in ends)
        self._clear_status = np.zeros(executable.inputs[-1].nbytes, np.uint8).view(np.int32)
        self._status = self._clear_status.copy()
        self._end_types = [
            *(_end_type(each, finite=False) for each in graph.inputs),
            *(_end_type(each, finite=precision.float16) for each in graph.outputs),
        ]
        self._program = device.load(executable, settings.threads)
        with self._program.released_on_failure():
            self._jumps = Jumps(executable, self._program)
            self._program.warm_up()
            if key and (code := self._program.rebuilt_code):
                settings.cache.write(key, replace(executable, code=code).serialise())

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> set[int]:
        if not self._narrows:
            return self._run_stored(inputs, outputs)
        sources = [to_storage(each) if each.dtype == np.int64 else each for each in inputs]
        sinks = [np.empty(x.shape, np.int32) if x.dtype == np.int64 else x for x in outputs]
        damaged = self._run_stored(sources, sinks)
        for sink, output in zip(sinks, outputs, strict=True):
            if sink is not output:
                output[...] = sink
        return damaged

    def _run_stored(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> set[int]:
        inputs = [*inputs, *self._tables]
        if self._cuts:
            inputs, outputs = (cut_arrays(each, self._piece_bytes) for each in (inputs, outputs))
        status = self._status
        sources, sinks = [*inputs, self._clear_status], [*outputs, status]
        if self._profiling:
            self._seconds += run_timed(self._program, self._jumps, self._layers, sources, sinks)
            self._calls += 1
        elif isinstance(self._program, NativeProgram):
            self._program.run_whole(sources, sinks)
        else:
            self._jumps.run(sources, sinks)
        if not status.size:
            return set()
        flags = status.tolist()
        damaged = damaged_tensors(flags, self._watched)
        for message, word in self._failures.items():
            require(damaged or not flags[word], message)  # damage may be what caused it
        return damaged

    def native_call(self) -> NativeCall | None:
        if not isinstance(self._program, NativeProgram) or self._profiling or self._cuts:
            return None
        call = self._program.native_call(self._end_types)
        slots = list(call.slots)
        for table in self._tables:
            c_uint64.from_address(slots.pop(self._input_count)).value = table.ctypes.data
        return call._replace(slots=slots)

    def profile(self) -> tuple[LayerProfile, ...]:
        return tuple(
            LayerProfile(x.nodes, x.ops, x.schedule, x.operations, x.nbytes, spent / self._calls)
            for x, spent in zip(self._layers, self._seconds.tolist(), strict=True)
            if self._calls
        )

    def release(self) -> None:
        self._program.release()


def _end_type(tensor: Tensor, finite: bool) -> EndType:
    if tensor.dtype == "int64":
        return EndType.INT64
    return EndType.FINITE if finite and tensor.dtype == "float32" else EndType.STORED


def _lends(graph: Graph, device: KernelDevice, settings: Settings) -> bool:
    """A program that runs by ranges of steps is not given the caller's memory each time."""
    by_ranges = any(node.bodies for node in graph.nodes) and not device.runs_natively
    return device.shares_host_memory and not (by_ranges or settings.profiling)


def _obtain(
    graph: Graph, device: KernelDevice, settings: Settings, precision: Precision
) -> tuple[str | None, Executable]:
    """The graph's executable, from the cache or newly compiled, after its key if it has one."""
    target = device.target_for(settings.threads)
    lend = _lends(graph, device, settings)
    choices = device.identity, target, precision, lend, settings.tuning
    digest = fingerprint.of_graph(graph)
    key = repr(("program", digest, *choices))
    cache = settings.cache
    if (content := cache.read(key)) and (found := Executable.parse(content, cache.weights.find)):
        return key, found
    compiling = interrupts.import_late("delegate.runtime.executors.compiling")
    executable = compiling.compile_graph(graph, device, settings, precision, lend)
    # If the model's file has been overwritten, the key names other weights than were compiled.
    if not cache.is_enabled or fingerprint.afresh(graph) != digest:
        return None, executable
    cache.write(key, executable.serialise())
    return key, executable
