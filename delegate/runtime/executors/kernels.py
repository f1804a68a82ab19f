"""Runs a graph as generated kernels."""

from collections.abc import Mapping, Sequence
from ctypes import c_uint64
from dataclasses import replace

import numpy as np

from delegate import progress
from delegate.backends.base import IoType, KernelDevice, NativeCall, NativeProgram
from delegate.compiler.growth import grows
from delegate.compiler.tables import with_tables_as_inputs
from delegate.errors import require
from delegate.executable import Executable, TensorInfo
from delegate.executable.format import FormatError, parse, serialise
from delegate.graph import Array, Graph, fingerprint
from delegate.lowering.float16.policy import Precision
from delegate.lowering.float16.range_check import damaged_tensors
from delegate.lowering.pieces import cut_arrays, piece_bytes
from delegate.process import interrupts
from delegate.report import LayerProfile
from delegate.runtime.cache import Cache
from delegate.runtime.executors.base import Executor, Outputs, Settings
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
        if cached and not self._suits(cached):  # it was compiled for another example
            key += repr(graph.origin and graph.origin[1:3])
            executable = cached = _cached(cache, key)
        if executable is None:
            compiling = interrupts.import_late("delegate.runtime.executors.compiling")
            executable = compiling.compile_for(graph, device, settings, precision, zero_copy)
            progress.tell("loading %d launches on %s", len(executable.steps), device.info)
        self._sized = self._first_sized(executable)
        self._describe(self._sized, settings)
        self._piece_bytes = piece_bytes(target.limits)
        self._program = device.load(self._sized, settings.threads)
        with self._program.released_on_failure():
            self._program.warm_up()
            binary = self._program.driver_binary
            # If the model's file has been overwritten, the key names other weights than these.
            is_new = not cached and cache.is_enabled and fingerprint.afresh(graph) == digest
            if is_new or (cached and binary):
                kept = replace(executable, driver_binary=binary)
                cache.write(key, serialise(kept, with_weights=False))

    @property
    def launches(self) -> int:
        return sum(step.threads > 0 for step in self._sized.steps)

    @property
    def memory_bytes(self) -> int:
        everything = sum(self._sized.buffer_sizes[self._sized.zero_copy_buffers :])
        return everything - sum(self.weight_bytes.values())

    @property
    def weight_bytes(self) -> Mapping[str, int]:
        return {name: self._sized.buffer_sizes[at] for at, name in self._sized.digests.items()}

    def _suits(self, executable: Executable) -> bool:
        """Whether an executable from the cache can run the shapes at hand."""
        return True

    def _first_sized(self, executable: Executable) -> Executable:
        """The executable as the device is to load it."""
        return executable

    def _describe(self, executable: Executable, settings: Settings) -> None:
        self._errors, self._range_flags = executable.errors, executable.range_flags
        self._profiling = settings.profiling
        self._seconds, self._calls = np.zeros(len(executable.layers)), 0
        self._io_types = [
            *(_io_type(each, finite=False) for each in executable.input_tensors),
            *(_io_type(each, finite=executable.float16) for each in executable.output_tensors),
        ]
        tensors = (*executable.input_tensors, *executable.output_tensors)
        self._cuts = any(each.pieces > 1 for each in tensors)
        self._clear_status = np.zeros(executable.inputs[-1].nbytes, np.uint8).view(np.int32)
        self._status = self._clear_status.copy()

    def run(self, inputs: Sequence[Array], outputs: Outputs) -> set[int]:
        inputs = [*inputs, *self._tables]
        if self._cuts:
            inputs, outputs = (cut_arrays(each, self._piece_bytes) for each in (inputs, outputs))
        self._launch([*inputs, self._clear_status], [*outputs, self._status])
        return self._verdict()

    def _launch(self, sources: Sequence[Array], sinks: Sequence[Array]) -> None:
        program, layers = self._program, self._sized.layers
        if self._profiling:
            self._seconds += run_timed(program, Jumps(self._sized, program), layers, sources, sinks)
            self._calls += 1
        elif isinstance(program, NativeProgram):
            program.run_whole(sources, sinks)
        else:
            Jumps(self._sized, program).run(sources, sinks)

    def _verdict(self) -> set[int]:
        """Raises if a kernel has set an error flag, and gives the tensors that float16 damaged."""
        if not self._status.size:
            return set()
        flags = self._status.tolist()
        damaged = damaged_tensors(flags, self._range_flags)
        for word, message in self._errors.items():
            require(damaged or not flags[word], message)  # damage may be what caused it
        return damaged

    def native_call(self) -> NativeCall | None:
        if not isinstance(self._program, NativeProgram) or self._profiling or self._cuts:
            return None
        call = self._prepare_native_call(self._program)
        slots = list(call.slots)
        for table in self._tables:
            c_uint64.from_address(slots.pop(self._input_count)).value = table.ctypes.data
        return call._replace(slots=slots)

    def _prepare_native_call(self, program: NativeProgram) -> NativeCall:
        return program.native_call(self._io_types)

    def profile(self) -> tuple[LayerProfile, ...]:
        return tuple(
            LayerProfile(x.nodes, x.ops, x.schedule, x.operations, x.nbytes, spent / self._calls)
            for x, spent in zip(self._sized.layers, self._seconds.tolist(), strict=True)
            if self._calls
        )

    def release(self) -> None:
        self._program.release()


def _io_type(tensor: TensorInfo, finite: bool) -> IoType:
    return IoType.FINITE if finite and tensor.dtype == "float32" else IoType.STORED


def _is_zero_copy(graph: Graph, device: KernelDevice, settings: Settings) -> bool:
    """Whether kernels use the caller's memory. They cannot if a call runs by ranges of steps."""
    by_ranges = any(x.bodies for x in graph.nodes) and not device.target.limits.follows_jumps
    return device.shares_host_memory and not (by_ranges or settings.profiling or grows(graph))


def _cached(cache: Cache, key: str) -> Executable | None:
    content = cache.read(key)
    with interrupts.suppress(FormatError):  # its weights may have been cleared away
        return parse(content, cache.weights.find) if content else None
    return None
