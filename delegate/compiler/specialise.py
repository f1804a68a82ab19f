"""Works out every shape from the input shapes, and folds what then no longer depends on data.

An input's extents may be symbolic, and then so are the shapes and the values that follow from them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from delegate import ops
from delegate.compiler import growth, shape_arithmetic
from delegate.compiler.growth import grows
from delegate.compiler.shape_arithmetic import is_symbolic
from delegate.errors import ModelError, require
from delegate.graph import Graph, Node, Shape, Tensor
from delegate.graph.control import COPY, SIZES, SizesParams
from delegate.graph.limits import MAX_EXTENT, MAX_NODES, check_tensor
from delegate.graph.params import ReshapeParams
from delegate.graph.tensor import changed
from delegate.process import interrupts
from delegate.symbolic import (
    Constraints,
    SymInt,
    greater,
    is_fixed,
    least,
    nonempty,
    same,
    same_shape,
)
from delegate.symbolic.constraints import Phase
from delegate.symbolic.integers import terms_of
from delegate.symbolic.polynomials import Polynomial

NO_SHAPE = ReshapeParams(())  # an input gives it
NOTHING = Tensor.constant(np.zeros((), np.int32))  # the passes expect every node to have an input
MOST_ROUNDS = 12


class ChangingShapesError(ModelError):
    """A loop's or a branch's shapes depend on which way it goes."""


@dataclass(frozen=True)
class _Rules:
    """How a graph and its bodies are specialised."""

    is_provisional: bool
    allows_growth: bool = True
    equalities: dict[Polynomial, Polynomial] = field(default_factory=dict)


def specialise(graph: Graph, inputs: Mapping[Tensor, Tensor], provisional: bool = False) -> Graph:
    """Gives a graph the shapes that follow from its inputs', and folds its constants.

    `inputs` replaces each input by one with its present shape, and its data if that is fixed.
    Stored shapes are never trusted: converters leave wrong ones on inner tensors. The result has
    constraints if any of its shapes is symbolic.

    A loop whose tensors grow gets symbols for their extents. Failing that, a counted loop is
    peeled: it runs as a copy of its body for each turn, until its shapes settle. A `provisional`
    result is only for its shapes, so no loop is peeled, and its outputs keep any symbolic values.
    """
    try:
        return _until_settled(graph, inputs, _Rules(provisional))
    except ModelError as error:
        interrupts.reraise(error)
        if provisional or not any(node.bodies for node in graph.nodes):
            raise
    # What follows a loop may need the very shape that its last turn leaves.
    return _until_settled(graph, inputs, _Rules(provisional, allows_growth=False))


def _until_settled(graph: Graph, inputs: Mapping[Tensor, Tensor], rules: _Rules) -> Graph:
    """Specialises in rounds. Extents that one finds to be equal are spelt alike in the next."""
    for _ in range(MOST_ROUNDS):
        with (constraints := Constraints()).in_force():
            specialiser = _Specialiser(graph, constraints, rules)
            given = {old: specialiser.respelt(new) for old, new in inputs.items()}
            result = specialiser.whole(given, keeps_values=rules.is_provisional)
        if constraints.equalities.keys() <= rules.equalities.keys():
            is_free = any(is_symbolic(x) or not is_fixed(*x.shape) for x in inputs.values())
            return replace(result, constraints=constraints) if is_free or grows(result) else result
        rules = replace(rules, equalities=constraints.equalities | rules.equalities)
    raise ModelError("its shapes depend on each other in too many ways")


class _Specialiser:
    """Goes through one graph or body."""

    def __init__(self, graph: Graph, constraints: Constraints, rules: _Rules) -> None:
        self._graph, self._constraints, self._rules = graph, constraints, rules
        self._outputs, self._nodes = set(graph.outputs), list[Node]()
        self._written: dict[Tensor, Tensor] = {}  # for each tensor with symbolic values

    def whole(self, inputs: Mapping[Tensor, Tensor], keeps_values: bool = False) -> Graph:
        results = self._through(self._graph, inputs)
        outputs = tuple(results if keeps_values else map(self._in_memory, results))
        return Graph(tuple(self._nodes), tuple(inputs[x] for x in self._graph.inputs), outputs)

    def respelt(self, tensor: Tensor) -> Tensor:
        """The tensor with a simpler extent in place of each that is known to equal one."""
        if not self._rules.equalities:
            return tensor
        data = tensor.data
        if data is not None and is_symbolic(tensor):
            elements = np.array([*map(self._simplest, data.flat)], object).reshape(data.shape)
            data = shape_arithmetic.as_data(elements, tensor.dtype)
        return changed(tensor, shape=tuple(map(self._simplest, tensor.shape)), data=data)

    def _simplest(self, extent: int) -> int:
        for _ in range(MOST_ROUNDS):
            simpler = SymInt.of(self._rules.equalities.get(terms_of(extent), terms_of(extent)))
            if simpler == extent or not same(extent, simpler):
                break
            extent = simpler
        return extent

    def _through(self, graph: Graph, inputs: Mapping[Tensor, Tensor]) -> list[Tensor]:
        known = dict(inputs)
        for node in graph.nodes:
            known.update(zip(node.outputs, self._add(node.reading(known)), strict=True))
        return [known.get(tensor, tensor) for tensor in graph.outputs]

    def _add(self, node: Node) -> Sequence[Tensor]:
        """Gives the tensors that stand for its outputs."""
        if node.op == COPY or (node.op == "CAST" and node.input(0).dtype == node.output.dtype):
            return self._pass_on(node, node.present_inputs)
        if node.op == "IF":
            return self._branch(node)
        return self._loop(node) if node.op == "WHILE" else self._plain(node)

    def _plain(self, node: Node) -> Sequence[Tensor]:
        node, op = with_shapes(node), ops.lookup(node)
        if self._rules.equalities:
            node = changed(node, outputs=tuple(map(self.respelt, node.outputs)))
        given = [x for each in node.present_inputs for x in each.shape]
        made = [x for each in node.outputs for x in each.shape]
        has_sizes = op.reads is not ops.Reads.SHAPES and any(map(is_symbolic, node.present_inputs))
        if op.can_fold(node) and is_fixed(*made):
            if not (has_sizes or (node.op == "SHAPE" and not is_fixed(*given))):
                return folded(node).outputs
            if (results := shape_arithmetic.fold(node)) is not None:
                pairs = zip(node.outputs, results, strict=True)
                return [self.respelt(changed(tensor, data=data)) for tensor, data in pairs]
        if has_sizes or not is_fixed(*given, *made):
            node = self._for_any_shape(node)
        self._nodes.append(node)
        return node.outputs

    def _for_any_shape(self, node: Node) -> Node:
        """Guards what the node's kernels count on, and puts the sizes that they read in memory."""
        op = ops.lookup(node)
        if not op.takes_empty_tensors:
            _guard_against_empty_tensors(node)
        inputs = [
            self._in_memory(each, node.index) if each and at not in op.signature.static else each
            for at, each in enumerate(node.inputs)
        ]
        return changed(node, inputs=tuple(inputs))

    def _in_memory(self, tensor: Tensor, node_index: int = -1) -> Tensor:
        """A tensor that kernels can read, for one whose values may be symbolic."""
        if tensor.data is None or not is_symbolic(tensor):
            return tensor
        if tensor not in self._written:
            values = tuple(tensor.data.flat)
            fits = all(-MAX_EXTENT - 1 <= each <= MAX_EXTENT for each in values)
            require(fits, f"tensor {tensor.index} has sizes that do not fit 32 bits")
            self._written[tensor] = written = changed(tensor, data=None)
            index = max(node_index, 0)
            self._nodes.append(Node(index, SIZES, (NOTHING,), (written,), SizesParams(values)))
        return self._written[tensor]

    def _pass_on(self, node: Node, results: Sequence[Tensor]) -> list[Tensor]:
        """Makes those the node's outputs. Only an end or a new scale needs its own tensor."""
        passed: list[Tensor] = []
        for output, result in zip(node.outputs, results, strict=True):
            if output in self._outputs or output.quantization != result.quantization:
                shape = shape_arithmetic.as_data(np.array(result.shape, object), "int32")
                inputs = result, Tensor("int32", shape.shape, data=shape)
                passed += self._plain(Node(node.index, "RESHAPE", inputs, (output,), NO_SHAPE))
            else:
                passed.append(result)
        return passed

    def _branch(self, node: Node) -> Sequence[Tensor]:
        condition, *arguments = node.present_inputs
        _check_condition(node, condition)
        if condition.data is not None:
            chosen = node.bodies[0 if condition.data.item() > 0 else 1]
            return self._pass_on(node, self._inline(node, chosen, arguments))
        bodies = tuple(self._enclosed(body, arguments) for body in node.bodies)
        first, second = (_shapes(body.outputs) for body in bodies)
        if not all(map(same_shape, first, second)):
            raise ChangingShapesError(f"{node} has branches that give shapes {first} and {second}")
        return self._plain(replace(node, bodies=bodies))

    def _loop(self, node: Node) -> Sequence[Tensor]:
        (test, turn), count = node.bodies, len(node.outputs)
        state, fixed = node.present_inputs[:count], node.present_inputs[count:]
        while True:
            arguments = [*(replace(each, data=None) for each in state), *fixed]
            bodies = self._enclosed(test, arguments), self._enclosed(turn, arguments)
            _check_condition(node, bodies[0].outputs[0])
            before, after = _shapes(state), _shapes(bodies[1].outputs)
            node = replace(node, inputs=(*state, *fixed))
            if not growth.differ(before, after) and all(map(same_shape, before, after)):
                return self._plain(replace(node, bodies=bodies))
            with interrupts.suppress(ModelError):
                if self._rules.allows_growth:
                    bodies = self._growing(node, after)
                    return self._plain(replace(node, bodies=bodies, grows=True))
            goes_on = self._enclosed(test, [*state, *fixed]).outputs[0].data
            if goes_on is None or self._rules.is_provisional or len(self._nodes) > MAX_NODES:
                raise ChangingShapesError(f"{node} changes shapes {before} to {after} in one turn")
            if not goes_on.item():
                return self._pass_on(node, state)
            state = self._inline(node, turn, [*state, *fixed])

    def _growing(self, node: Node, after: Sequence[Sequence[int]]) -> tuple[Graph, Graph]:
        """The bodies of a loop whose tensors grow or shrink, for any turn."""
        count, phases = len(node.outputs), self._constraints.phases
        state, fixed = node.present_inputs[:count], node.present_inputs[count:]
        number = len(phases)
        phases.append(Phase.TURN)

        def arguments(shapes: Sequence[Shape]) -> list[Tensor]:
            pairs = zip(state, shapes, strict=True)
            return [*(self.respelt(changed(x, shape=y, data=None)) for x, y in pairs), *fixed]

        shapes = growth.on_any_turn(number, [each.shape for each in state], after)
        turn = self._enclosed(node.bodies[1], arguments(shapes))
        growth.check(_shapes(state), _shapes(turn.inputs[:count]), _shapes(turn.outputs))
        phases[number] = Phase.TEST
        test = self._enclosed(node.bodies[0], arguments(shapes))
        _check_condition(node, test.outputs[0])
        phases[number] = Phase.AFTER
        return test, turn

    def _enclosed(self, body: Graph, arguments: Sequence[Tensor]) -> Graph:
        """The body for those arguments, with inputs of its own."""
        pairs = zip(body.inputs, arguments, strict=True)
        inputs = {own: replace(own, shape=given.shape, data=given.data) for own, given in pairs}
        return _Specialiser(body, self._constraints, self._rules).whole(inputs)

    def _inline(self, node: Node, body: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
        passed = self._pass_on(replace(node, outputs=body.inputs), arguments)
        outer, self._outputs = self._outputs, set(body.outputs)
        results = self._through(body, dict(zip(body.inputs, passed, strict=True)))
        self._outputs = outer
        return results


def _shapes(tensors: Sequence[Tensor]) -> list[list[int]]:
    return [list(tensor.shape) for tensor in tensors]


def _check_condition(node: Node, condition: Tensor) -> None:
    require(same(condition.size, 1), f"{node} has a condition of shape {list(condition.shape)}")


def _guard_against_empty_tensors(node: Node) -> None:
    """Makes sure that a node with any result to compute has no tensor that turns out empty.

    One that is empty for the shapes at hand gets a fixed extent of zero, which kernels provide for.
    """
    tensors = (*node.present_inputs, *node.outputs)
    extents = dict.fromkeys(x for each in tensors for x in each.shape if not is_fixed(x))
    doubtful: dict[int, None] = {}
    for output in (each for each in node.outputs if each.size):
        with nonempty(output.shape):
            doubtful |= {x: None for x in extents if least(x) < 1}
    for extent in doubtful:
        if greater(extent - 1, -sum(each.size for each in node.outputs)) < 0:
            same(extent, 0)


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
