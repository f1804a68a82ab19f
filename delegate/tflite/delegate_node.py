"""A delegate node in the interpreter: passes its tensors to and from a session."""

import math
from ctypes import addressof, c_uint64

import numpy as np

from delegate.graph import Array, Shape, Tensor
from delegate.partition.resources import Accesses
from delegate.process.interrupts import CallAttempt
from delegate.process.memory import aligned_array
from delegate.runtime.session import Session, Shortcut
from delegate.runtime.variables import Variables
from delegate.tflite import capi
from delegate.tflite.gate import Link, NativeGate
from delegate.tflite.inner_tensors import KeptTensors
from delegate.tflite.subgraph import Subgraph


class DelegateNode:
    """It is also its session's Gate. Resource variables come after the interpreter's tensors."""

    def __init__(
        self,
        subgraph: Subgraph,
        session: Session,
        gate: NativeGate,
        variables: Variables,
        accesses: Accesses,
        kept: KeptTensors,
    ) -> None:
        self.subgraph, self.session, self.gate, self.kept = subgraph, session, gate, kept
        self._variables, self._accesses = variables, accesses
        self._inputs, self._outputs = session.graph.inputs, session.graph.outputs
        self._held = {x: variables.value(y) for x, y in (accesses.read | accesses.written).items()}
        self._input_shapes: list[Shape] = []
        self._indices = [x.index for x in (*self._inputs, *self._outputs) if x not in self._held]
        self._addresses: list[int | None] | None = None  # of the tensors when they were viewed
        self._answered: CallAttempt | None = None  # the last whose results were all computed
        session.gate = self

    def prepare(self, may_compile: bool) -> None:
        """Nobody else works out our outputs' shapes."""
        self._read_shapes()
        if self.session.needs_input_values:
            self.shut()
            for tensor in self._outputs:
                if not tensor.is_variable:
                    self.subgraph.make_dynamic(tensor.index)
        else:
            self.session.prepare(self._input_shapes)
            self._resize_outputs()
            self.kept.allocate()
            if may_compile:
                self.session.compile()

    def invoke(self, call: CallAttempt) -> None:
        """Commits the variables last: a failed call leaves them, and a repeat sets them once."""
        if not call.repeats(self._answered):
            self._compute(may_compile=not call.interrupted)
            self._answered = call
        for variable, value in self._updates:
            variable[...] = value
        self._variables.after(self._accesses)

    def _compute(self, may_compile: bool) -> None:
        if self.session.needs_input_values:
            self._read_shapes()
            self.session.prepare(self._input_shapes, self._arrays(self._inputs, self._input_shapes))
            self._resize_outputs()
        addresses = self.subgraph.addresses(self._indices)
        if addresses != self._addresses:
            self._view_tensors()
            self._addresses = addresses
        self._variables.before(self._accesses)
        self.session.run(*self._views, may_compile)

    def _view_tensors(self) -> None:
        """Each variable's new value goes to an array of our own at first."""
        outputs = self._arrays(self._outputs, self.session.output_shapes)
        self._updates: list[tuple[Array, Array]] = []
        for position, (tensor, variable) in enumerate(zip(self._outputs, outputs, strict=True)):
            if tensor.is_variable or tensor in self._held:
                outputs[position] = aligned_array(variable.shape, variable.dtype)
                self._updates.append((variable, outputs[position]))
        self._views = self._arrays(self._inputs, self._input_shapes), outputs

    def open(self, shortcut: Shortcut) -> None:
        comparable = not any(each.itemsize % 4 for each in shortcut.expected.values())
        if not (comparable and self._variables.are_settled(self._accesses)):
            return
        expected, constants = (
            {position: np.ascontiguousarray(array) for position, array in each.items()}
            for each in (shortcut.expected, shortcut.constants)
        )
        shapes = [*self._input_shapes, *self.session.output_shapes]
        dims, links = list(map(capi.int_array, shapes)), []
        for position, tensor in enumerate((*self._inputs, *self._outputs)):
            nbytes = math.prod(shapes[position]) * np.dtype(tensor.dtype).itemsize
            data = (x[position].ctypes.data if position in x else 0 for x in (expected, constants))
            slot = shortcut.slots.get(position, 0)
            if tensor not in self._held:
                links.append(Link(tensor.index, nbytes, addressof(dims[position]), slot, *data))
            elif not slot and position in constants:  # it must not be set before it has been read
                return
            elif slot and nbytes:
                c_uint64.from_address(slot).value = self._held[tensor].ctypes.data
        call = shortcut.call
        self.gate.open(call.function, call.argument, links, (call, expected, constants, dims))

    def shut(self) -> None:
        self.gate.shut()

    def _read_shapes(self) -> None:
        self._addresses = None
        self._input_shapes = [
            each.shape if each in self._held else self.subgraph.shape(each.index)
            for each in self._inputs
        ]

    def _resize_outputs(self) -> None:
        for tensor, shape in zip(self._outputs, self.session.output_shapes, strict=True):
            if tensor not in self._held:
                self.subgraph.resize(tensor.index, shape)

    def _arrays(self, tensors: tuple[Tensor, ...], shapes: list[Shape]) -> list[Array]:
        return [
            self._held[x] if x in self._held else self.subgraph.array(x.index, x.dtype, shape)
            for x, shape in zip(tensors, shapes, strict=True)
        ]
