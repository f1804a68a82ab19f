"""Works out every shape from the input shapes, and folds what then no longer depends on data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from delegate import ops
from delegate.errors import ModelError, require
from delegate.graph import Graph, Node, Tensor
from delegate.graph.control import COPY
from delegate.graph.limits import MAX_NODES, check_tensor
from delegate.graph.params import ReshapeParams
from delegate.graph.tensor import changed

NO_SHAPE = ReshapeParams(())  # an input gives it


class ChangingShapesError(ModelError):
    """A loop's or a branch's shapes depend on which way it goes."""


def specialise(graph: Graph, inputs: Mapping[Tensor, Tensor], peeling: bool = True) -> Graph:
    """Gives a graph the shapes that follow from its inputs', and folds its constants.

    `inputs` replaces each input by one with its present shape, and its data if that is fixed.

    Stored shapes are never trusted: converters leave wrong ones on inner tensors. With `peeling`, a
    counted loop whose shapes change runs as a copy of its body for each turn, until they settle.
    """
    known, specialiser = dict(inputs), _Specialiser(set(graph.outputs), peeling)
    for node in graph.nodes:
        known.update(zip(node.outputs, specialiser.add(node.reading(known)), strict=True))
    return Graph(
        tuple(specialiser.nodes),
        tuple(known[tensor] for tensor in graph.inputs),
        tuple(known.get(tensor, tensor) for tensor in graph.outputs),
    )


class _Specialiser:
    def __init__(self, outputs: set[Tensor], peeling: bool) -> None:
        self.nodes: list[Node] = []
        self._outputs, self._peeling = outputs, peeling

    def add(self, node: Node) -> Sequence[Tensor]:
        """Gives the tensors that stand for its outputs."""
        if node.op == COPY or (node.op == "CAST" and node.input(0).dtype == node.output.dtype):
            return self._pass_on(node, node.present_inputs)
        if node.op == "IF":
            return self._branch(node)
        return self._loop(node) if node.op == "WHILE" else self._plain(node)

    def _plain(self, node: Node) -> Sequence[Tensor]:
        node = with_shapes(node)
        if ops.lookup(node).can_fold(node):
            return folded(node).outputs
        self.nodes.append(node)
        return node.outputs

    def _pass_on(self, node: Node, results: Sequence[Tensor]) -> list[Tensor]:
        """Makes those the node's outputs. Only an end or a new scale needs its own tensor."""
        passed: list[Tensor] = []
        for output, result in zip(node.outputs, results, strict=True):
            if output in self._outputs or output.quantization != result.quantization:
                inputs = result, Tensor.constant(np.array(result.shape, np.int32))
                passed += self._plain(Node(node.index, "RESHAPE", inputs, (output,), NO_SHAPE))
            else:
                passed.append(result)
        return passed

    def _branch(self, node: Node) -> Sequence[Tensor]:
        condition, *arguments = node.present_inputs
        _check_condition(node, condition)
        if condition.data is not None:
            chosen = node.bodies[0 if condition.data.item() else 1]
            return self._pass_on(node, self._inline(node, chosen, arguments))
        bodies = tuple(self._enclosed(body, arguments) for body in node.bodies)
        if (first := _shapes(bodies[0].outputs)) != (second := _shapes(bodies[1].outputs)):
            raise ChangingShapesError(f"{node} has branches that give shapes {first} and {second}")
        return self._plain(replace(node, bodies=bodies))

    def _loop(self, node: Node) -> Sequence[Tensor]:
        (test, turn), count = node.bodies, len(node.outputs)
        state, fixed = node.present_inputs[:count], node.present_inputs[count:]
        while True:
            arguments = [*(replace(each, data=None) for each in state), *fixed]
            bodies = self._enclosed(test, arguments), self._enclosed(turn, arguments)
            _check_condition(node, bodies[0].outputs[0])
            if (before := _shapes(state)) == (after := _shapes(bodies[1].outputs)):
                return self._plain(replace(node, inputs=(*state, *fixed), bodies=bodies))
            goes_on = self._enclosed(test, [*state, *fixed]).outputs[0].data
            if goes_on is None or not self._peeling or len(self.nodes) > MAX_NODES:
                raise ChangingShapesError(f"{node} changes shapes {before} to {after} in one turn")
            if not goes_on.item():
                return self._pass_on(node, state)
            state = self._inline(node, turn, [*state, *fixed])

    def _enclosed(self, body: Graph, arguments: Sequence[Tensor]) -> Graph:
        """The body for those arguments, with inputs of its own."""
        pairs = zip(body.inputs, arguments, strict=True)
        inputs = {own: replace(own, shape=given.shape, data=given.data) for own, given in pairs}
        return specialise(body, inputs, self._peeling)

    def _inline(self, node: Node, body: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
        passed = self._pass_on(replace(node, outputs=body.inputs), arguments)
        inlined = specialise(body, dict(zip(body.inputs, passed, strict=True)), self._peeling)
        self.nodes += inlined.nodes
        return list(inlined.outputs)


def _shapes(tensors: Sequence[Tensor]) -> list[list[int]]:
    return [list(tensor.shape) for tensor in tensors]


def _check_condition(node: Node, condition: Tensor) -> None:
    require(condition.size == 1, f"{node} has a condition of shape {list(condition.shape)}")


def with_shapes(node: Node) -> Node:
    try:
        for tensor in node.present_inputs:
            check_tensor(tensor.dtype, tensor.shape)
        shapes, count = ops.lookup(node).shapes(node), len(node.outputs)
        if len(shapes) != count:
            raise ModelError(f"it would give {len(shapes)} outputs, and has {count}")
        for tensor, shape in zip(node.outputs, shapes, strict=True):
            check_tensor(tensor.dtype, shape)
    except (ModelError, ArithmeticError, ValueError, IndexError) as error:  # NumPy's too
        given = ", ".join(str(list(tensor.shape)) for tensor in node.present_inputs)
        raise ModelError(f"{node} cannot take inputs of shape {given}: {error}") from error
    return changed(node, outputs=tuple(map(Tensor.with_shape, node.outputs, shapes)))


def folded(node: Node) -> Node:
    """The node with its results as constants. Its shapes must be known."""
    results = ops.evaluate(node, node.values({}))
    pairs = zip(node.outputs, results, strict=True)
    return replace(node, outputs=tuple(replace(tensor, data=data) for tensor, data in pairs))
