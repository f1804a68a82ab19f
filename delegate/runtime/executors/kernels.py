"""Runs a graph as generated kernels."""

from collections.abc import Sequence
from ctypes import c_uint64
from dataclasses import replace

import numpy as np

from delegate import progress
from delegate.backends.base import IoType, KernelDevice, NativeCall, NativeProgram
from delegate.compiler.tables import with_tables_as_inputs
from delegate.errors import require
from delegate.executable import Executable, TensorInfo
from delegate.executable.format import FormatError, parse, serialise
from delegate.graph import Array, Graph, fingerprint
from delegate.lowering.float16.policy import Precision
from delegate.lowering.float16.range_check import damaged_tensors
from delegate.lowering.pieces import cut_arrays, piece_bytes
from delegate.lowering.storage import to_storage
from delegate.process import interrupts
from delegate.report import LayerProfile
from delegate.runtime.cache import Cache
from delegate.runtime.executors.base import Executor, Settings
from delegate.runtime.executors.jumps import Jumps
from delegate.runtime.executors.profiling import run_timed


class KernelExecutor(Executor):
    def __init__(
        self, graph: Graph, device: KernelDevice, settings: Settings, precision: Precision
    ) -> None:
        self._tables, self._input_count = list[Array](), len(graph.inputs)
        zero_copy, cache = _is_zero_copy(graph, device, settings), settings.cache
        if zero_copy and device.binds_any_address:
            graph, self._tables = with_tables_as_inputs(graph)
        digest, target = fingerprint.of_graph(graph), device.target_for(settings.threads)
        choices = device.identity, target, precision, zero_copy, settings.tuning
        key = repr(("program", digest, *choices))
        executable = cached = _cached(cache, key)
        if executable is None:
            compiling = interrupts.import_late("delegate.runtime.executors.compiling")
            executable = compiling.compile_for(graph, device, settings, precision, zero_copy)
            progress.tell("loading %d launches on %s", len(executable.steps), device.info)
        self._describe(executable, settings)
        self._piece_bytes = piece_bytes(target.limits)
        self._program = device.load(executable, settings.threads)
        with self._program.released_on_failure():
            self._jumps = Jumps(executable, self._program)
            self._program.warm_up()
            binary = self._program.driver_binary
            # If the model's file has been overwritten, the key names other weights than these.
            is_new = not cached and cache.is_enabled and fingerprint.afresh(graph) == digest
            if is_new or (cached and binary):
                kept = replace(executable, driver_binary=binary)
                cache.write(key, serialise(kept, with_weights=False))

    def _describe(self, executable: Executable, settings: Settings) -> None:
        sizes, self.launches = executable.buffer_sizes, len(executable.steps)
        self.weight_bytes = {name: sizes[at] for at, name in executable.digests.items()}
        everything = sum(sizes[executable.zero_copy_buffers :])
        self.memory_bytes = everything - sum(self.weight_bytes.values())
        self._errors, self._range_flags = executable.errors, executable.range_flags
        self._layers, self._profiling = executable.layers, settings.profiling
        self._seconds, self._calls = np.zeros(len(self._layers)), 0
        self._io_types = [
            *(_io_type(each, finite=False) for each in executable.input_tensors),
            *(_io_type(each, finite=executable.float16) for each in executable.output_tensors),
        ]
        self._narrows = IoType.INT64 in self._io_types
        tensors = (*executable.input_tensors, *executable.output_tensors)
        self._cuts = any(each.pieces > 1 for each in tensors)
        self._clear_status = np.zeros(executable.inputs[-1].nbytes, np.uint8).view(np.int32)
        self._status = self._clear_status.copy()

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
        damaged = damaged_tensors(flags, self._range_flags)
        for word, message in self._errors.items():
            require(damaged or not flags[word], message)  # damage may be what caused it
        return damaged

    def native_call(self) -> NativeCall | None:
        if not isinstance(self._program, NativeProgram) or self._profiling or self._cuts:
            return None
        call = self._program.native_call(self._io_types)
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


def _io_type(tensor: TensorInfo, finite: bool) -> IoType:
    if tensor.dtype == "int64":
        return IoType.INT64
    return IoType.FINITE if finite and tensor.dtype == "float32" else IoType.STORED


def _is_zero_copy(graph: Graph, device: KernelDevice, settings: Settings) -> bool:
    """Whether kernels use the caller's memory. They cannot if a call runs by ranges of steps."""
    by_ranges = any(x.bodies for x in graph.nodes) and not device.target.limits.follows_jumps
    return device.shares_host_memory and not (by_ranges or settings.profiling)


def _cached(cache: Cache, key: str) -> Executable | None:
    content = cache.read(key)
    with interrupts.suppress(FormatError):  # its weights may have been cleared away
        return parse(content, cache.weights.find) if content else None
    return None
