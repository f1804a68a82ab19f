"""Decides which nodes we can run, and folds the constants of a whole subgraph."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from delegate import ops
from delegate.compiler.launches import with_launches_of
from delegate.compiler.specialise import folded, with_shapes
from delegate.errors import ModelError, require
from delegate.graph import Node, limits
from delegate.graph.tensor import changed
from delegate.lowering import numerics
from delegate.ops.combiners import COMBINERS
from delegate.ops.control import Control
from delegate.ops.dispatch import keeping_sub_byte
from delegate.options import Options
from delegate.partition import calls
from delegate.partition.facts import Facts
from delegate.partition.resources import CALLING_OPS, VARIABLE_OPS, Resources
from delegate.partition.run_time_windows import with_run_time_window
from delegate.process import interrupts


@dataclass
class Assessment:
    """Which nodes of one subgraph we can run, and why not the others, by node index."""

    nodes: dict[int, tuple[Node, ...]] = field(default_factory=dict)  # what runs for each
    reasons: dict[int, str] = field(default_factory=dict)  # why each of the others is left
    changing_loops: set[int] = field(default_factory=set)  # their shapes may, from turn to turn


def assess(everything: Sequence[Node], options: Options, resources: Resources) -> Assessment:
    if len(everything) > limits.MAX_NODES:
        reason = f"its subgraph is past our limit of {limits.MAX_NODES:,} nodes"
        return Assessment(reasons=dict.fromkeys((node.index for node in everything), reason))
    if _may_be_a_combiner(everything):
        return Assessment(reasons={everything[0].index: "it may be what a scatter combines by"})
    found, assessor = Assessment(), _Assessor(everything, options, resources)
    for node in everything:
        try:
            found.nodes[node.index] = tuple(assessor.take(node))
        except ModelError as refusal:
            interrupts.reraise(refusal)
            found.reasons[node.index] = str(refusal)
            assessor.facts.learn(node, node.reading(assessor.facts.constants), accepted=False)
            if node.op == "WHILE" and calls.may_change_shapes(node, refusal):
                found.changing_loops.add(node.index)
                assessor.facts.varying.update(node.outputs)
    return found


def _may_be_a_combiner(nodes: Sequence[Node]) -> bool:
    """Whether a subgraph is one op on scalars, which a stock kernel may have to find there."""
    return (
        len(nodes) == 1 and nodes[0].op in COMBINERS and not any(x.rank for x in nodes[0].outputs)
    )


class _Assessor:
    def __init__(self, everything: Sequence[Node], options: Options, resources: Resources) -> None:
        self.facts, self._options, self._resources = Facts(everything), options, resources
        self._taken = self._launches = 0

    def take(self, original: Node) -> list[Node]:
        """The nodes that run in a node's place.

        Raises ModelError with the reason if there are none.
        """
        facts, node = self.facts, original.reading(self.facts.constants)
        self._taken += 1
        require(self._taken <= 4 * limits.MAX_NODES, "its subgraphs have too many nodes to inline")
        if node.op in VARIABLE_OPS:
            require(facts.grown.isdisjoint(node.inputs), "its variable's shape may change")
            return self._resources.take(node, facts)
        if node.op in CALLING_OPS:
            return calls.Caller(node, facts, self._resources, self.take).take(self._take_plain)
        if parts := with_run_time_window(node, facts):
            return [self._take_plain(part) for part in parts]
        # A scatter or a window needs only its parameters, and not its body.
        return [self._take_plain(changed(original, bodies=()))]

    def _take_plain(self, original: Node) -> Node:
        node = keeping_sub_byte(original, self.facts.makers).reading(self.facts.constants)
        node = _accept(node, self.facts, self._options)
        if not self.facts.grown.isdisjoint(node.inputs):
            self.facts.try_shapes(node)  # it must take whatever size the loop ends at
        if ops.lookup(node).unrolls and not node.is_folded:
            shaped = node.reading({x: self.facts.provisional(x) for x in node.present_inputs[:1]})
            self._launches = with_launches_of(shaped, self._launches)
        self.facts.learn(original, node, accepted=True)
        return node


def _accept(node: Node, facts: Facts, options: Options) -> Node:
    require(node.op != "DELEGATE", "another delegate has taken it")
    ops.check(node)
    op, inputs = ops.lookup(node), node.present_inputs
    if not options.quantized_models_allowed:
        quantized = any(map(numerics.quantization_of, (*inputs, *node.outputs)))
        require(not quantized, "it is quantized, and quantized_models_allowed is off")
    runs_bodies = isinstance(op, Control)
    if all(tensor.data is not None for tensor in inputs) and not runs_bodies:
        return _fold(with_shapes(node))
    _check_stored_shapes(node)
    for position in op.signature.static:
        tensor = node.optional(position)
        require(
            tensor is None or facts.is_static(tensor),
            f"its output's shape depends on the data in input {position}",
        )
    require(
        facts.varying.isdisjoint(inputs),
        "an input's shape depends on data that the interpreter computes",
    )
    require(
        facts.shared_variables.isdisjoint(inputs),
        "it shares a variable tensor with another node, and their order must not change",
    )
    updates = (changed(node.input(position)) for position in op.signature.state)
    return changed(node, outputs=(*node.outputs, *updates))


def _fold(node: Node) -> Node:
    given = sum(tensor.size for tensor in node.present_inputs)
    made = sum(tensor.size for tensor in node.outputs)
    nbytes = made * np.dtype(node.output.dtype).itemsize
    require(
        made <= given or nbytes <= limits.MAX_FOLDED_BYTES,
        f"it makes a constant of {nbytes:,} bytes, past our limit of {limits.MAX_FOLDED_BYTES:,}",
    )
    require(ops.lookup(node).work(node) <= limits.MAX_FOLDED_WORK, "it is too much work to fold")
    return folded(node)


def _check_stored_shapes(node: Node) -> None:
    """Checks the shapes that the file stores against our limits.

    They may be wrong, so the real ones are checked again. Leaving a node early costs little.
    """
    for tensor in (*node.present_inputs, *node.outputs):
        limits.check_tensor(tensor.dtype, tuple(max(extent, 0) for extent in tensor.shape))
