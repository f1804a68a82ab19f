"""Decides which nodes we can run, and folds the constants of a whole subgraph."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from delegate import ops
from delegate.compiler.passes.specialise import folded, with_shapes
from delegate.errors import ModelError, require
from delegate.graph import Node, Tensor, consumers_of, limits
from delegate.graph.interval import INT32, Interval
from delegate.lowering import numerics
from delegate.ops.traits import INDICES, Reads
from delegate.options import Options
from delegate.process import interrupts

# Their output shapes depend on the values of their inputs, whatever those are.
DATA_DEPENDENT_OPS = ("WHERE", "UNIQUE", "SEGMENT_SUM")


def assess(everything: Sequence[Node], options: Options) -> tuple[dict[int, Node], dict[int, str]]:
    """The nodes that we can run, and the reason for each of the others, by node index."""
    if len(everything) > limits.MAX_NODES:
        reason = f"its subgraph is past our limit of {limits.MAX_NODES:,} nodes"
        return {}, dict.fromkeys((node.index for node in everything), reason)
    facts = _Facts(everything)
    accepted, reasons = {}, {}
    for original in everything:
        node = original.reading(facts.constants)
        try:
            node = _accept(node, facts, options)
            accepted[node.index] = node
        except ModelError as refusal:
            interrupts.reraise(refusal)
            reasons[node.index] = str(refusal)
        facts.learn(original, node)
    return accepted, reasons


class _Facts:
    """What is known about the tensors so far, before any shape is."""

    def __init__(self, everything: Sequence[Node]) -> None:
        readers = consumers_of(everything).items()
        self.shared_variables = {each for each, nodes in readers if each.is_variable and nodes[1:]}
        self.constants: dict[Tensor, Tensor] = {}
        self.from_shapes: set[Tensor] = set()  # values that change only when a shape does
        self.varying: set[Tensor] = set()  # shapes that can change with every call's data
        self._bounds: dict[Tensor, Interval] = {}  # of integers, where they have been proved

    def is_static(self, tensor: Tensor) -> bool:
        return tensor.data is not None or tensor in self.from_shapes

    def bounds(self, tensor: Tensor) -> Interval:
        return self._bounds.get(tensor) or Interval.of(tensor)

    def prove_bounds(self, node: Node) -> None:
        """For a node that its op has checked."""
        for output in (each for each in node.outputs if each.dtype in INDICES):
            proved = ops.lookup(node).bounds(node, self.bounds)
            if proved and proved in Interval.of(output):  # otherwise it may wrap around
                self._bounds[output] = proved

    def learn(self, original: Node, node: Node) -> None:
        op, inputs = ops.REGISTRY.get(node.op), node.present_inputs
        pairs = zip(original.outputs, node.outputs, strict=False)
        self.constants.update((old, new) for old, new in pairs if new.data is not None)
        shaping = [node.optional(position) for position in (op.signature.static if op else ())]
        if (
            node.op in DATA_DEPENDENT_OPS
            or not self.varying.isdisjoint(inputs)
            or not all(self.is_static(tensor) for tensor in shaping if tensor)
        ):
            self.varying.update(node.outputs)
        elif op and inputs and (op.reads is Reads.SHAPES or all(map(self.is_static, inputs))):
            self.from_shapes.update(node.outputs)


def _accept(node: Node, facts: _Facts, options: Options) -> Node:
    require(node.op != "DELEGATE", "another delegate has taken it")
    ops.check(node)
    facts.prove_bounds(node)
    op, inputs = ops.lookup(node), node.present_inputs
    if not options.quantized_models_allowed:
        quantized = any(map(numerics.quantization_of, (*inputs, *node.outputs)))
        require(not quantized, "it is quantized, and quantized_models_allowed is off")
    if all(tensor.data is not None for tensor in inputs):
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
        "an input's shape depends on data, and each new shape would need compiling",
    )
    require(
        facts.shared_variables.isdisjoint(inputs),
        "it shares a variable tensor with another node, and their order must not change",
    )
    if op.reads is not Reads.SHAPES and (wide := _past_32_bits(node, facts)):
        require(
            all(map(facts.is_static, inputs)),
            f"its int64 values may be {facts.bounds(wide)}, and our kernels have 32 bits",
        )
        node = replace(node, must_fold=True)
    updates = (replace(node.input(position)) for position in op.signature.state)
    return replace(node, outputs=(*node.outputs, *updates))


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
    """They may be wrong, so the real ones are checked again. Leaving a node early costs little."""
    for tensor in (*node.present_inputs, *node.outputs):
        limits.check_tensor(tensor.dtype, tuple(max(extent, 0) for extent in tensor.shape))


def _past_32_bits(node: Node, facts: _Facts) -> Tensor | None:
    """An index may be any size, as one that is cut to 32 bits stays out of range."""
    tensors = (*ops.lookup(node).data_inputs(node), *node.outputs)
    return next((x for x in tensors if x.dtype == "int64" and facts.bounds(x) not in INT32), None)
