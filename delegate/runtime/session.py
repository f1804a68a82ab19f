"""A session runs one partition: it compiles for the present shapes on the chosen device."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from delegate.backends.base import KernelDevice, NativeCall
from delegate.compiler.generalise import Free
from delegate.compiler.shaping import shaping_inputs
from delegate.errors import DeviceError, ModelError, reason_for
from delegate.graph import Array, Graph, Shape, Tensor
from delegate.lowering.float16.policy import FULL_PRECISION
from delegate.ops.control import may_never_end
from delegate.process import forking, interrupts
from delegate.report import LayerProfile
from delegate.runtime.executors import Executor, Float16History, Settings, build_executor
from delegate.runtime.executors.base import Outputs
from delegate.runtime.executors.interpreting import InterpretingExecutor
from delegate.runtime.executors.references import ReferenceExecutor
from delegate.runtime.placement import Placement
from delegate.runtime.reuse import Spares
from delegate.runtime.selection import Selector
from delegate.runtime.variants import FIRST_FEW, MAX_PLANS, ShapeHistory, Variant

log = logging.getLogger(__name__)

Observer = Callable[[Graph, Sequence[Array], Sequence[Array]], None]  # sees each call


class NativeRoute(NamedTuple):
    """What the native fast path needs to answer a call. Keys count the inputs, then the outputs."""

    call: NativeCall
    slots: dict[int, int]
    expected: dict[int, Array]  # the values of the inputs that it was compiled for
    constants: dict[int, Array]  # outputs


class FastPath(Protocol):
    """The native fast path, by which the interpreter runs a program with no Python."""

    def open(self, route: NativeRoute) -> None: ...

    def close(self) -> None:
        """Sends calls back to Python, and returns once none is on the fast path."""


class PartitionRunner(Protocol):
    """What the interpreter's node needs of a session."""

    graph: Graph
    output_shapes: list[Shape]
    has_late_outputs: bool  # a loop decides their shapes, so `run` replaces their arrays
    fast_path: FastPath | None

    @property
    def needs_input_values(self) -> bool: ...

    def prepare(self, shapes: Sequence[Shape], values: Sequence[Array] = ()) -> None: ...

    def compile(self) -> None: ...

    def run(self, inputs: Sequence[Array], outputs: Outputs, may_compile: bool) -> None: ...

    def close(self) -> None: ...


class Session:
    def __init__(
        self,
        graph: Graph,
        selector: Selector,
        settings: Settings,
        history: ShapeHistory | None = None,
        spares: Spares | None = None,
    ) -> None:
        self.fast_path: FastPath | None = None
        self._observer: Observer | None = None
        self.graph, self.placement = graph, Placement(graph, selector, settings)
        self.output_shapes: list[Shape] = []
        self.has_late_outputs = False
        self.float16 = Float16History() if settings.precision.float16 else None
        self.launches, self.main_type = 0, main_type(graph)
        self.closed = False
        self._settings = settings
        self._placed: Variant | None = None  # the one that the device was chosen for
        self._shaping_inputs = shaping_inputs(graph)
        self._history = history or ShapeHistory()
        self._spares = None if self.float16 else spares  # float16 learns from each session's inputs
        self._variants: list[Variant] = []  # the latest first
        self._unfit: list[Free] = []  # the free axes for which no plan could be made
        self._current: Variant | None = None
        self._lock = forking.renewed_lock()  # close() may come from any thread

    @property
    def needs_input_values(self) -> bool:
        """Whether a shape arrives as data, so that `prepare` has to wait for the inputs."""
        return bool(self._shaping_inputs)

    @property
    def memory_bytes(self) -> int:
        executors = [each.executor for each in self._variants if each.executor]
        weights = dict(pair for each in executors for pair in each.weight_bytes.items())
        return sum(each.memory_bytes for each in executors) + sum(weights.values())

    def profile(self) -> tuple[LayerProfile, ...]:
        executor = self._current and self._current.executor
        return executor.profile() if executor else ()

    def observe(self, observer: Observer | None) -> None:
        with self._lock:
            self._close_fast_path()
            self._observer = observer

    def prepare(self, shapes: Sequence[Shape], values: Sequence[Array] = ()) -> None:
        fixed = {position: values[position].copy() for position in self._shaping_inputs}
        with self._lock:
            self._check_open()
            self._history.note(shapes, fixed, is_first=not self._variants)
            # The fast path may have given a plan with free axes other shapes since.
            if (current := self._current) and not current.free and current.suits(shapes, fixed):
                return
            self._close_fast_path()
            self._current = None
            self._take(*self._variant_for(shapes, fixed))

    def compile(self) -> None:
        """Does the slow work now, and not in the first `run`."""
        with self._lock:
            variant = self._generalised(self._prepared())
            self._on_first_working_device(variant, lambda executor: None, None)
            self._open_fast_path()

    def run(self, inputs: Sequence[Array], outputs: Outputs, may_compile: bool) -> None:
        with self._lock:
            self._close_fast_path()  # running may replace the program
            variant = self._prepared()
            if may_compile:
                variant = self._generalised(variant)
            sources = [inputs[position] for position in variant.input_positions]
            computed = [at for at, tensor in enumerate(variant.outputs) if tensor.data is None]
            sinks = [outputs[position] for position in computed]
            if may_compile or (variant.executor and self._is_placed(variant)):
                self._on_first_working_device(variant, lambda x: x.run(sources, sinks), sources)
                self.placement.settle()
                variant.calls += 1
            elif variant.graph.origin:  # the nodes after ours will still run, and need real values
                InterpretingExecutor(self.graph).run(sources, sinks)
            else:
                ReferenceExecutor(variant.graph, FULL_PRECISION).run(sources, sinks)
            if self._observer and not variant.graph.origin:
                self._observer(variant.graph, sources, sinks)
            for position, sink in zip(computed, sinks, strict=True):
                outputs[position] = sink
            for tensor, output in zip(variant.outputs, outputs, strict=True):
                if tensor.data is not None:
                    output[...] = tensor.data
            self._open_fast_path()

    def close(self) -> None:
        with self._lock:
            self._close_fast_path()
            self.closed, self._current, self._placed, self.fast_path = True, None, None, None
            while self._variants:
                self._retire(self._variants.pop())
            self.graph = Graph((), (), ())  # its constants are views of the interpreter's memory
            self._spares = None
            self.placement.forget_graph()

    def _variant_for(
        self, shapes: Sequence[Shape], fixed: dict[int, Array]
    ) -> tuple[Variant, list[Shape]]:
        for variant in self._variants:
            # An observer is shown a graph with the call's own shapes.
            if variant.free and self._observer:
                continue
            if (output_shapes := variant.output_shapes(shapes, fixed)) is not None:
                return variant, output_shapes
        spare = self._spares and self._is_on_the_cpu and self._spares.take(shapes, fixed)
        variant = spare or Variant(self.graph, shapes, fixed)
        return variant, [each.shape for each in variant.outputs]

    def _take(self, variant: Variant, output_shapes: list[Shape]) -> None:
        """Makes a variant the current one, and releases those that are not worth their memory."""
        self._current, self.output_shapes = variant, output_shapes
        self.has_late_outputs = variant.has_late_outputs

        def is_kept(other: Variant) -> bool:
            # If shapes keep changing, a plan with free axes will take over from the fixed ones.
            if not other.free:
                return bool(self._unfit)
            return not (variant.free and other.free.keys() < variant.free.keys())

        others = [each for each in self._variants if each is not variant]
        self._variants = [variant, *filter(is_kept, others)][:MAX_PLANS]
        for each in others:
            if each not in self._variants:
                self._retire(each)

    @property
    def _is_on_the_cpu(self) -> bool:
        return self.placement.candidate.is_cpu and self.placement.candidate.runs_kernels

    def _retire(self, variant: Variant) -> None:
        """Leaves a variant to a later session, or releases it. A GPU's memory is never kept."""
        is_plain = variant.executor and not variant.graph.origin
        if self._spares and self._is_on_the_cpu and is_plain:
            self._spares.give(variant)
        else:
            variant.release()

    def _generalised(self, variant: Variant) -> Variant:
        """Gives a new shape a plan with free axes, once the first few have had their own."""
        is_due = self._history.changes >= FIRST_FEW and variant.executor is None
        if not is_due or self._observer:
            return variant
        if not self._is_placed(variant):  # a partition that is made anew finds its earlier choice
            self._place(variant, None)
        if self.placement.is_open:
            return variant
        shapes, fixed = variant.shapes, variant.fixed
        free, device = (
            self._history.free(self.graph, shapes, fixed),
            self.placement.candidate.open(),
        )
        if not isinstance(device, KernelDevice) or free in self._unfit:
            return variant
        try:
            if not device.resizes:
                raise DeviceError("its device cannot resize a program")
            if not free:
                raise ModelError("what changes is not a size")
            general = Variant(self.graph, shapes, fixed, free)
            if fault := self.placement.fault_in(general.graph):
                raise DeviceError(fault)
            settings = replace(self._settings, tuning=False)  # it times layers at fixed shapes
            general.executor = build_executor(general.graph, device, settings, self.float16)
        except Exception as error:  # a plan for just these shapes does not depend on any of that
            interrupts.reraise(error)
            log.info("compiling for shapes %s alone, since %s", shapes, reason_for(error))
            self._unfit.append(free)
            return variant
        self._take(general, self.output_shapes)
        return general

    def _open_fast_path(self) -> None:
        variant = self._prepared()
        # While the choice is open, the first answer has to be noticed.
        if not (self.fast_path and variant.executor) or self._observer or self.placement.is_open:
            return
        if call := variant.executor.native_call():
            outputs = list(enumerate(variant.outputs, len(self.graph.inputs)))
            positions = [*variant.input_positions, *(at for at, x in outputs if x.data is None)]
            constants = {at: each.data for at, each in outputs if each.data is not None}
            slots = dict(zip(positions, call.slots, strict=True))
            expected = {} if variant.graph.origin else dict(variant.fixed)  # or else it has guards
            self.fast_path.open(NativeRoute(call, slots, expected, constants))

    def _close_fast_path(self) -> None:
        if self.fast_path:
            self.fast_path.close()

    def _on_first_working_device(
        self, variant: Variant, action: Callable[[Executor], object], inputs: Sequence[Array] | None
    ) -> None:
        """Compiles if need be, then acts. Until the first answer, a failure moves on."""
        timed = self._settings.tuning and variant.executor is None
        if timed and (variant.graph.origin or may_never_end(variant.graph)):
            self._settings = replace(self._settings, tuning=False)
        while True:
            if not self._is_placed(variant):
                self._place(variant, inputs)
            try:
                if variant.executor is None:
                    device, settings = self.placement.candidate.open(), self._settings
                    variant.executor = build_executor(variant.graph, device, settings, self.float16)
                action(variant.executor)
                self.launches = variant.executor.launches
                return
            except ModelError:
                raise
            except Exception as error:
                interrupts.reraise(error)
                if variant.calls or variant.free:
                    info = self.placement.candidate.info
                    raise DeviceError(f"{info} failed: {reason_for(error)}") from error
                self.placement.move_on(reason_for(error))
                self._placed = None

    def _is_placed(self, variant: Variant) -> bool:
        return not self.placement.is_open or self._placed is variant

    def _place(self, variant: Variant, inputs: Sequence[Array] | None) -> None:
        before = self.placement.candidate
        try:
            self._placed = variant if self.placement.choose(variant.graph, inputs) else None
        finally:
            if self.placement.candidate is not before:
                self._release_executors()

    def _prepared(self) -> Variant:
        self._check_open()
        if self._current is None:
            raise ModelError("the partition is not prepared: call allocate_tensors()")
        return self._current

    def _release_executors(self) -> None:
        for variant in self._variants:
            variant.release()

    def _check_open(self) -> None:
        if self.closed:
            raise DeviceError("the delegate has been closed")


def main_type(graph: Graph) -> str:
    """The commonest type of its results. Indices and flags count only if there is nothing else."""
    results = list(_results(graph))
    real = [each for each in results if each.quantization or each.dtype.startswith("float")]
    counts = Counter(each.dtype for each in real or results)
    return max(counts, key=counts.__getitem__, default="float32")


def _results(graph: Graph) -> Iterator[Tensor]:
    for node in graph.nodes:
        yield from (each for each in node.outputs if each.data is None)
        for body in node.bodies:
            yield from _results(body)
