"""A delegate node in the interpreter: passes its tensors to and from a session."""

import math
from collections.abc import Sequence
from ctypes import addressof, c_uint64

import numpy as np

from delegate.backends.base import Ports
from delegate.codegen.native.abi import TensorLink
from delegate.codegen.native.resizing.abi import PortLink
from delegate.graph import Array, Shape, Tensor
from delegate.partition.resources import Accesses
from delegate.process.interrupts import CallAttempt
from delegate.process.memory import aligned_array
from delegate.runtime.reuse import Known
from delegate.runtime.session import NativeRoute, PartitionRunner
from delegate.runtime.variables import Variables
from delegate.tflite import capi
from delegate.tflite.fast_path import NativeFastPath
from delegate.tflite.inner_tensors import KeptTensors
from delegate.tflite.subgraph import Subgraph


class DelegateNode:
    """One partition's node, which also opens and closes its session's fast path.

    Resource variables come after the interpreter's tensors.
    """

    def __init__(
        self,
        subgraph: Subgraph,
        session: PartitionRunner,
        fast_path: NativeFastPath,
        variables: Variables,
        accesses: Accesses,
        kept: KeptTensors,
        known: Known,
    ) -> None:
        self.subgraph, self.session, self.fast_path, self.kept = subgraph, session, fast_path, kept
        self._variables, self._accesses, self._known = variables, accesses, known
        self._inputs, self._outputs = session.graph.inputs, session.graph.outputs
        self._held = {x: variables.value(y) for x, y in (accesses.read | accesses.written).items()}
        self._input_shapes: list[Shape] = []
        self._indices = [x.index for x in (*self._inputs, *self._outputs) if x not in self._held]
        self._results = {  # the outputs that are not variables, by position
            at: x for at, x in enumerate(self._outputs) if not (x.is_variable or x in self._held)
        }
        self._addresses: list[int | None] | None = None  # of the tensors when they were viewed
        self._answered: CallAttempt | None = None  # the last whose results were all computed
        self._resizes_natively = False  # so that the shapes that we last read may be stale
        session.fast_path = self

    def prepare(self, may_compile: bool) -> None:
        """Resizes the outputs, as nobody else works out their shapes, and compiles."""
        self._read_shapes()
        if self.session.needs_input_values:
            self.close()
            self._make_results_dynamic()
        else:
            self.session.prepare(self._input_shapes)
            self._resize_outputs()
            self.kept.allocate()
            if may_compile:
                self.session.compile()

    def invoke(self, call: CallAttempt) -> None:
        """Runs a call. Variables change last, so a failure leaves them and a repeat is safe."""
        if not call.repeats(self._answered):
            self._compute(may_compile=not call.interrupted)
            self._answered = call
        for variable, value in self._updates:
            variable[...] = value
        self._variables.after(self._accesses)

    def free(self) -> None:
        self.session.close()
        self.kept.release()
        self._known.has_ended = True

    def _compute(self, may_compile: bool) -> None:
        session = self.session
        if session.needs_input_values or self._resizes_natively:
            self._read_shapes()
            values = self._arrays(self._inputs, self._input_shapes)
            session.prepare(self._input_shapes, values if session.needs_input_values else ())
            self._resize_outputs()
        addresses = self.subgraph.addresses(self._indices)
        if addresses != self._addresses:
            self._view_tensors()
            self._addresses = addresses
        self._variables.before(self._accesses)
        inputs, outputs = self._views
        # A call may run twice, and must find its inputs as they were.
        inputs = [_copy_of(x) if at in self._overlapped else x for at, x in enumerate(inputs)]
        if not session.has_late_outputs:
            session.run(inputs, outputs, may_compile)
            return
        session.run(inputs, answers := list(outputs), may_compile)
        for position, tensor in self._results.items():
            answer = answers[position]
            self.subgraph.resize(tensor.index, answer.shape)
            self.subgraph.array(tensor.index, tensor.dtype, answer.shape)[...] = answer

    def _view_tensors(self) -> None:
        """Views the tensors as arrays. A variable's new value goes to one of our own at first."""
        shapes = list(self.session.output_shapes)
        for position in self._results if self.session.has_late_outputs else ():
            shapes[position] = (0,)
        outputs = self._arrays(self._outputs, shapes)
        self._updates: list[tuple[Array, Array]] = []
        for position, variable in enumerate(outputs):
            if position not in self._results:
                outputs[position] = aligned_array(variable.shape, variable.dtype)
                self._updates.append((variable, outputs[position]))
        self._views = self._arrays(self._inputs, self._input_shapes), outputs
        self._overlapped = _overlapped(*self._views)

    def open(self, route: NativeRoute) -> None:
        if not self._variables.are_settled(self._accesses):
            return
        if route.call.ports:
            self._open_resizing(route, route.call.ports)
        else:
            self._open_fixed(route)

    def _open_resizing(self, route: NativeRoute, ports: Ports) -> None:
        for position, tensor in enumerate((*self._inputs, *self._outputs)):
            if tensor in self._held:
                c_uint64.from_address(route.slots[position]).value = self._held[tensor].ctypes.data

        def links(tensors: Sequence[Tensor], addresses: Sequence[int]) -> list[PortLink]:
            pairs = zip(tensors, addresses, strict=False)  # tables may follow the inputs
            return [
                PortLink(x.index, port, x.is_variable) for x, port in pairs if x not in self._held
            ]

        self._resizes_natively = True
        inputs, outputs = links(self._inputs, ports.inputs), links(self._outputs, ports.outputs)
        self.fast_path.open_resizing(route.call, inputs, outputs)

    def _open_fixed(self, route: NativeRoute) -> None:
        if any(each.itemsize % 4 for each in route.expected.values()):  # they are compared as ints
            return
        expected, constants = (
            {position: np.ascontiguousarray(array) for position, array in each.items()}
            for each in (route.expected, route.constants)
        )
        shapes = [*self._input_shapes, *self.session.output_shapes]
        dims, links = list(map(capi.int_array, shapes)), []
        for position, tensor in enumerate((*self._inputs, *self._outputs)):
            nbytes = math.prod(shapes[position]) * np.dtype(tensor.dtype).itemsize
            data = (x[position].ctypes.data if position in x else 0 for x in (expected, constants))
            slot = route.slots.get(position, 0)
            if tensor not in self._held:
                links.append(
                    TensorLink(tensor.index, nbytes, addressof(dims[position]), slot, *data)
                )
            elif not slot and position in constants:  # it must not be set before it has been read
                return
            elif slot and nbytes:
                c_uint64.from_address(slot).value = self._held[tensor].ctypes.data
        self._resizes_natively = False
        self.fast_path.open(route.call, links, (expected, constants, dims))

    def close(self) -> None:
        self.fast_path.close()

    def _read_shapes(self) -> None:
        self._addresses = None
        self._input_shapes = [
            each.shape if each in self._held else self.subgraph.shape(each.index)
            for each in self._inputs
        ]

    def _make_results_dynamic(self) -> None:
        for tensor in self._results.values():
            self.subgraph.make_dynamic(tensor.index)

    def _resize_outputs(self) -> None:
        if self.session.has_late_outputs:
            self._make_results_dynamic()
            return
        for tensor, shape in zip(self._outputs, self.session.output_shapes, strict=True):
            if tensor not in self._held:
                self.subgraph.resize(tensor.index, shape)

    def _arrays(self, tensors: tuple[Tensor, ...], shapes: list[Shape]) -> list[Array]:
        return [
            self._held[x] if x in self._held else self.subgraph.array(x.index, x.dtype, shape)
            for x, shape in zip(tensors, shapes, strict=True)
        ]


def _overlapped(inputs: Sequence[Array], outputs: Sequence[Array]) -> set[int]:
    """The positions of the inputs whose memory the program has given to an output too."""
    written = [(start := each.ctypes.data, start + each.nbytes) for each in outputs]
    read = [(start := each.ctypes.data, start + each.nbytes) for each in inputs]
    return {at for at, (a, b) in enumerate(read) if any(a < y and x < b for x, y in written)}


def _copy_of(array: Array) -> Array:
    copy = aligned_array(array.shape, array.dtype)
    copy[...] = array
    return copy
