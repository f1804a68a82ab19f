"""What is known about a subgraph's tensors before any shape is."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from delegate import ops
from delegate.compiler.shape_arithmetic import is_symbolic
from delegate.compiler.specialise import specialise
from delegate.errors import ModelError, require
from delegate.executable.formulas import Operator
from delegate.graph import Graph, Node, Tensor, consumers_of
from delegate.graph.control import VariableParams
from delegate.ops.base import Reads
from delegate.ops.control import Control
from delegate.process import interrupts
from delegate.symbolic import is_fixed
from delegate.symbolic.integers import example, loops_of, symbol

# Their output shapes depend on the values of their inputs, whatever those are.
DATA_DEPENDENT_OPS = ("WHERE", "UNIQUE")


class Facts:
    """What has been learnt so far about a subgraph's constants and provisional shapes."""

    def __init__(self, everything: Sequence[Node]) -> None:
        readers = consumers_of(everything).items()
        self.shared_variables = {each for each, nodes in readers if each.is_variable and nodes[1:]}
        self.constants: dict[Tensor, Tensor] = {}
        self.from_shapes: set[Tensor] = set()  # values that change only when a shape does
        self.varying: set[Tensor] = set()  # shapes that can change with every call's data
        self.grown: set[Tensor] = set()  # their shapes or values depend on how far a loop has grown
        self._symbols = itertools.count()
        self.makers: dict[Tensor, Node] = {}
        self.handles: dict[Tensor, VariableParams] = {}  # of resource variables
        self.depth = 0  # of the loops and branches around the present node
        self._provisional: dict[Tensor, Tensor] = {}
        self._unshaped: list[Node] = []  # accepted, and not yet in the provisional shapes
        self.meet(everything)

    def meet(self, nodes: Sequence[Node]) -> None:
        self.makers.update((output, node) for node in nodes for output in node.outputs)

    def is_static(self, tensor: Tensor) -> bool:
        return tensor.data is not None or tensor in self.from_shapes

    def inherit(self, own: Tensor, given: Tensor) -> None:
        """Passes what is known of a caller's tensor to the body's input that always holds it."""
        if given.data is not None:
            self.constants[own] = replace(own, shape=given.shape, data=given.data)
        if given in self.from_shapes:
            self.from_shapes.add(own)
        if given in self.handles:
            self.handles[own] = self.handles[given]

    def learn(self, original: Node, node: Node, accepted: bool) -> None:
        op, inputs = ops.REGISTRY.get(node.op), node.present_inputs
        pairs = zip(original.outputs, node.outputs, strict=False)
        self.constants.update((old, new) for old, new in pairs if new.data is not None)
        if accepted and node.output.data is None:
            self._unshaped.append(node)
        shaping = [node.optional(position) for position in (op.signature.static if op else ())]
        if (
            node.op in DATA_DEPENDENT_OPS
            or not self.varying.isdisjoint(inputs)
            or not all(self.is_static(tensor) for tensor in shaping if tensor)
        ):
            self.varying.update(node.outputs)
        elif op and inputs and not isinstance(op, Control):
            folds = op.reads is Reads.SHAPES or all(map(self.is_static, inputs))
            self.from_shapes.update(node.outputs if folds else ())

    @contextmanager
    def in_body(self) -> Iterator[None]:
        """Sets the outer nodes aside while a body is assessed.

        A body's nodes get their shapes through their caller.
        """
        outer, self._unshaped, self.depth = self._unshaped, [], self.depth + 1
        try:
            yield
        finally:
            self._unshaped, self.depth = outer, self.depth - 1

    def provisional(self, tensor: Tensor) -> Tensor:
        """A tensor as it would be for the inputs' present shapes.

        After a left node, it is as stored.
        """
        nodes, self._unshaped = self._unshaped, []
        for node in nodes:
            with interrupts.suppress(ModelError):
                self._provisional.update(zip(node.outputs, self.try_shapes(node), strict=True))
        return self._provisional.get(tensor, tensor)

    def try_shapes(self, node: Node) -> tuple[Tensor, ...]:
        """A node's provisional outputs.

        Raises ModelError if its provisional inputs do not suit it.
        """
        inputs = {tensor: self.provisional(tensor) for tensor in node.present_inputs}
        graph = specialise(Graph((node,), tuple(inputs), node.outputs), inputs, provisional=True)
        for given, taken in zip(inputs.values(), graph.inputs, strict=True):
            pairs = zip(given.shape, taken.shape, strict=True)
            pinned = any(is_fixed(new) and not is_fixed(old) for old, new in pairs)
            require(not pinned, "it takes only one size of a tensor that a loop grows")
        outputs = tuple(x.with_shape(tuple(map(self._any_size, x.shape))) for x in graph.outputs)
        for original, shaped in zip(node.outputs, outputs, strict=True):
            if is_symbolic(shaped) or not is_fixed(*shaped.shape):
                self.grown.add(original)
        return outputs

    def _any_size(self, extent: int) -> int:
        """Makes an extent that a loop leaves into a free one, as if it were an input's."""
        if not loops_of(extent):
            return extent
        return symbol(Operator.EXTENT, (0, next(self._symbols)), example(extent), example(extent))
