"""A delegate node in the interpreter: passes its tensors to and from a session."""

from delegate.graph import Array, Shape, Tensor
from delegate.runtime.session import Session
from delegate.tflite.subgraph import Subgraph


class DelegateNode:
    def __init__(self, subgraph: Subgraph, session: Session) -> None:
        self.subgraph, self.session = subgraph, session
        self._inputs, self._outputs = session.graph.inputs, session.graph.outputs
        self._input_shapes: list[Shape] = []
        self._indices = [tensor.index for tensor in (*self._inputs, *self._outputs)]
        self._addresses: list[int | None] | None = None  # of the tensors when they were viewed

    def prepare(self, may_compile: bool) -> None:
        """Nobody else works out our outputs' shapes."""
        self._addresses = None
        self._input_shapes = [self.subgraph.shape(tensor.index) for tensor in self._inputs]
        if self.session.needs_input_values:
            for tensor in self._outputs:
                if not tensor.is_variable:
                    self.subgraph.make_dynamic(tensor.index)
        else:
            self.session.prepare(self._input_shapes)
            self._resize_outputs()
            if may_compile:
                self.session.compile()

    def invoke(self, may_compile: bool) -> None:
        if self.session.needs_input_values:
            self._input_shapes = [self.subgraph.shape(tensor.index) for tensor in self._inputs]
            self.session.prepare(self._input_shapes, self._arrays(self._inputs, self._input_shapes))
            self._resize_outputs()
            self._addresses = None
        addresses = self.subgraph.addresses(self._indices)
        if addresses != self._addresses:
            inputs = self._arrays(self._inputs, self._input_shapes)
            self._views = inputs, self._arrays(self._outputs, self.session.output_shapes)
            self._addresses = addresses
        self.session.run(*self._views, may_compile)

    def _resize_outputs(self) -> None:
        for tensor, shape in zip(self._outputs, self.session.output_shapes, strict=True):
            self.subgraph.resize(tensor.index, shape)

    def _arrays(self, tensors: tuple[Tensor, ...], shapes: list[Shape]) -> list[Array]:
        pairs = zip(tensors, shapes, strict=True)
        return [self.subgraph.array(tensor.index, tensor.dtype, shape) for tensor, shape in pairs]
