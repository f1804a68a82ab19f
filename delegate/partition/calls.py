"""Takes in the subgraphs of composites, loops and branches: all of one, or none of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from delegate import ops
from delegate.compiler.specialise import ChangingShapesError
from delegate.errors import ModelError, require
from delegate.graph import Graph, Node, Tensor
from delegate.graph.control import COPY, INTERNAL_OPS, CompositeParams
from delegate.partition.facts import Facts
from delegate.partition.resources import Resources, with_variables_passed
from delegate.partition.run_time_windows import with_rows_replaced
from delegate.process import interrupts


@dataclass
class Caller:
    """A node that runs other subgraphs, while we decide whether to take it."""

    node: Node
    facts: Facts
    resources: Resources
    take_any: Callable[[Node], list[Node]]

    def take(self, take_plain: Callable[[Node], Node]) -> list[Node]:
        """The nodes that run in the caller's place.

        `take_plain` checks one that needs no rewriting.
        """
        node = self.node
        for used in filter(None, map(self.facts.handles.get, node.present_inputs)):
            require(self.resources.has(used), self.resources.reasons.get(used, ""))
        if node.op == "STABLEHLO_COMPOSITE":
            name = node.params.name if isinstance(node.params, CompositeParams) else ""
            with _explained(f"in the composite {name!r}, "):
                return self._inline()
        if node.op == "STABLEHLO_CASE":
            return self._take_all(_as_branches(node))
        rewritten, passed = self._loop() if node.op == "WHILE" else self._branch()
        reads, rewritten, assignments = with_variables_passed(rewritten, self.resources.flat)
        require(rewritten.outputs, "it has no results of its own")
        if not self.facts.depth:
            self.facts.try_shapes(rewritten)
        return [*reads, *map(take_plain, (rewritten, *passed)), *assignments]

    def _inline(self) -> list[Node]:
        node, (body,) = self.node, _bodies(self.node)
        _check_io(body, node.inputs, node.outputs)
        entering = self._copies(node.present_inputs, body.inputs)
        return self._take_all([*entering, *body.nodes, *self._copies(body.outputs, node.outputs)])

    def _branch(self) -> tuple[Node, list[Node]]:
        node, bodies = self.node, []
        condition, given = node.input(0), node.present_inputs[1:]
        require(condition.dtype == "bool", f"its condition is {condition.dtype}")
        for body, name in zip(_bodies(node), ("first", "second"), strict=True):
            _check_io(body, node.inputs[1:], node.outputs)
            with _explained(f"in its {name} branch, "):
                bodies.append(self._take_body(body, given))
        inputs, folds = self._data((condition, *given)), self.facts.is_static(condition)
        return replace(node, inputs=inputs, bodies=tuple(bodies), must_fold=folds), []

    def _loop(self) -> tuple[Node, list[Node]]:
        """Takes a WHILE's condition and body, and gives the new node and the copies around it.

        What a turn passes on as it came is not carried, so a constant stays one.
        """
        node, (test, turn), given = self.node, _bodies(self.node), self.node.present_inputs
        _check_io(test, node.inputs, [Tensor("bool", ())])
        _check_io(turn, node.inputs, node.outputs)
        _check_io(turn, node.outputs, given)
        fixed = [at for at, own in enumerate(turn.inputs) if turn.outputs[at] is own]
        carried = [at for at in range(len(given)) if at not in fixed]
        require(
            not any(
                turn.outputs[at] in _picked(turn.inputs, carried[:n])
                for n, at in enumerate(carried)
            ),
            "it passes a value on to a later place, which the stock kernel has overwritten by then",
        )
        passed = self._copies(_picked(given, fixed), _picked(node.outputs, fixed))
        turn, bodies = with_rows_replaced(replace(turn, outputs=_picked(turn.outputs, carried))), []
        for body, name in ((test, "condition"), (turn, "body")):
            ordered = replace(body, inputs=_picked(body.inputs, carried + fixed))
            with _explained(f"in its {name}, "):
                bodies.append(self._take_body(ordered, _picked(given, fixed)))
        inputs, outputs = (
            self._data(_picked(given, carried + fixed)),
            _picked(node.outputs, carried),
        )
        return replace(node, inputs=inputs, outputs=outputs, bodies=tuple(bodies)), passed

    def _take_body(self, body: Graph, fixed: Sequence[Tensor]) -> Graph:
        """Takes every node of a body, or raises ModelError.

        `fixed` is what its last inputs hold whenever it runs.
        """
        facts = self.facts
        for own, given in zip(reversed(body.inputs), reversed(fixed), strict=False):
            facts.inherit(own, given)
        with facts.in_body():
            nodes = [x for x in self._take_all(_live_nodes(body)) if not x.is_folded]
        outputs = tuple(facts.constants.get(tensor, tensor) for tensor in body.outputs)
        return replace(body, nodes=tuple(nodes), inputs=self._data(body.inputs), outputs=outputs)

    def _take_all(self, nodes: Sequence[Node]) -> list[Node]:
        self.facts.meet(nodes)
        taken = []
        for node in nodes:
            name = node.op if node.op.isprintable() else repr(node.op)  # a file may have chosen it
            with _explained("" if name in INTERNAL_OPS else f"{name} is left: "):
                taken += self.take_any(node)
        return taken

    def _copies(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> list[Node]:
        """The nodes that copy each source to its target. A variable's handle needs none."""
        handles, pairs = self.facts.handles, list(zip(sources, targets, strict=True))
        handles.update((target, handles[source]) for source, target in pairs if source in handles)
        return [Node(self.node.index, COPY, (a,), (b,)) for a, b in pairs if a not in handles]

    def _data(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(tensor for tensor in tensors if tensor not in self.facts.handles)


def _as_branches(case: Node) -> list[Node]:
    """Nodes that choose a case by one IF after another. The last case takes every other number."""
    bodies, (number, *arguments) = _bodies(case), case.present_inputs
    require(bodies and number.dtype == "int32", "it needs a case, and an int32 to choose one")

    def from_case(at: int, given: Sequence[Tensor], results: Sequence[Tensor]) -> list[Node]:
        chosen = replace(bodies[at], inputs=(replace(number, data=None), *bodies[at].inputs))
        others = chosen
        if at + 1 < len(bodies):
            inputs, outputs = ([replace(x, data=None) for x in y] for y in (given, results))
            others = Graph(tuple(from_case(at + 1, inputs, outputs)), tuple(inputs), tuple(outputs))
        is_chosen, own = Tensor("bool", number.shape), Tensor.constant(np.array(at, np.int32))
        branch = Node(
            case.index, "IF", (is_chosen, *given), tuple(results), bodies=(chosen, others)
        )
        return [Node(case.index, "EQUAL", (given[0], own), (is_chosen,)), branch]

    return from_case(0, [number, *arguments], case.outputs)


def may_change_shapes(loop: Node, refusal: ModelError) -> bool:
    """Whether the shapes of a loop that is left may change from turn to turn.

    Where they could not be worked out, the stored ones tell.
    """
    if isinstance(refusal, ChangingShapesError):
        return True
    pairs = [
        pair for body in loop.bodies[1:] for pair in zip(body.inputs, body.outputs, strict=False)
    ]
    return any(
        old is not new and (new.has_unknown_size or old.shape != new.shape) for old, new in pairs
    )


def _live_nodes(body: Graph) -> list[Node]:
    """The nodes of a body that have to run.

    An op that we do not know may have effects beyond its outputs, and so may a caller.
    """
    kept = {node for node in body.nodes if node.op not in ops.REGISTRY or node.bodies}
    wanted = [*body.outputs, *(tensor for node in kept for tensor in node.present_inputs)]
    kept.update(body.needed_for(wanted).nodes)
    return [node for node in body.nodes if node in kept]


def _bodies(node: Node) -> list[Graph]:
    if node.fault:
        raise ModelError(node.fault)
    for body in node.bodies:
        made = set(body.inputs)
        for each in (*body.nodes, Node(0, "", body.outputs, ())):
            read = [tensor for tensor in each.present_inputs if tensor.data is None]
            require(not any(x.is_variable for x in read), "a subgraph of it has a variable tensor")
            require(made.issuperset(read), "a subgraph of it reads a tensor that nothing makes")
            require(made.isdisjoint(each.outputs), "a subgraph of it makes a tensor twice")
            made.update(each.outputs)
    return [body.renewed(node.index) for body in node.bodies]


def _check_io(body: Graph, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]) -> None:
    for own, outer in ((body.inputs, inputs), (body.outputs, outputs)):
        types = [
            [tensor.dtype if tensor else "nothing" for tensor in each] for each in (own, outer)
        ]
        require(
            types[0] == types[1],
            f"a subgraph of it has inputs or outputs of {types[0]} for {types[1]}",
        )
    distinct = len(set(body.inputs)) == len(body.inputs)
    require(
        distinct and all(x.data is None for x in body.inputs),
        "a subgraph of it has a repeated or constant input",
    )
    require(not any(x and x.is_variable for x in inputs), "it is given a variable tensor")


def _picked(tensors: Sequence[Tensor], positions: list[int]) -> tuple[Tensor, ...]:
    return tuple(tensors[at] for at in positions)


@contextmanager
def _explained(prefix: str) -> Iterator[None]:
    try:
        yield
    except ModelError as refusal:
        interrupts.reraise(refusal)
        raise type(refusal)(prefix + str(refusal).replace("tensor -1", "a tensor")) from None
