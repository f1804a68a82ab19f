"""Control flow: IF and WHILE, and how tensors pass into and out of their bodies.

The checks in `partition/` have put the bodies in order. An IF's two bodies give outputs of the same
shapes. A WHILE's are the same on every turn, or else have a symbol for each extent that grows.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.scalars import INT32
from delegate.codegen.values import literal
from delegate.errors import ModelError
from delegate.graph import Array, Graph, Node, Shape, Tensor
from delegate.graph.control import COPY, SIZES, SizesParams
from delegate.lowering.context import Lowering
from delegate.lowering.storage import stored_bytes, stored_size
from delegate.ops.base import (
    RESHAPED,
    Fusion,
    Movement,
    Op,
    Reads,
    Signature,
    check_type,
    register,
)
from delegate.ops.dispatch import evaluate, lookup, work_of
from delegate.process import interrupts
from delegate.symbolic import greater, is_fixed, typical
from delegate.symbolic.constraints import Phase, current
from delegate.symbolic.integers import loops_of

TYPICAL_TURNS = 20
MOST_REPEATED_NODES = 20_000  # a driver keeps some objects for each launch
LARGEST_COUNTER = 64  # elements


@register(COPY)
class Copy(Movement):
    """An internal op that gives the same stored elements another name. Specialising removes it."""

    signature = Signature(RESHAPED, asymmetric_int16=True)

    def shapes(self, node: Node) -> list[Shape]:
        return [node.input(0).shape]

    def reference(self, node: Node, *values: Any) -> list[Array]:
        return list(values)

    def lower(self, node: Node, lowering: Lowering) -> None:
        raise AssertionError(f"{node} was not removed")


@register(SIZES)
class Sizes(Op):
    """An internal op that writes values which follow from free extents, for kernels to read."""

    reads = Reads.STORED
    fusion = Fusion.NONE

    def shapes(self, node: Node) -> list[Shape]:
        return [node.output.shape]

    def reference(self, node: Node, *values: Any) -> Array:
        raise ModelError("its values are not fixed")

    def lower(self, node: Node, lowering: Lowering) -> None:
        with lowering.kernel() as k, k.grid(1):
            for position, size in enumerate(node.params_as(SizesParams).values):
                value = literal(size, INT32)
                value = maths.bits_as_float(value) if node.output.dtype == "float32" else value
                k.write(node.output, Index(position), value)


class Control(Op):
    """An op that runs other subgraphs, its bodies. Its last body's outputs are its own."""

    signature = Signature(RESHAPED, (1, None), outputs=None, asymmetric_int16=True)
    reads = Reads.STORED
    fusion = Fusion.NONE
    takes_empty_tensors = True

    def check(self, node: Node) -> None:
        for tensor in (*node.present_inputs, *node.outputs):
            check_type(tensor, self.signature.types)

    def can_fold(self, node: Node) -> bool:
        return False

    def shapes(self, node: Node) -> list[Shape]:
        return [tensor.shape for tensor in node.bodies[-1].outputs]

    def work(self, node: Node) -> int:
        return sum(map(work_of, node.bodies))

    def unrolled_launches(self, node: Node) -> int:
        return sum(lookup(x).unrolled_launches(x) for body in node.bodies for x in body.nodes)


def run_body(body: Graph, arguments: Sequence[Array]) -> list[Array]:
    """Runs a body with its nodes' NumPy references, and gives its outputs."""
    known = dict(zip(body.inputs, arguments, strict=True))
    for node in body.nodes:
        known.update(zip(node.outputs, evaluate(node, node.values(known)), strict=True))
    return [known[tensor] if tensor.data is None else tensor.data for tensor in body.outputs]


def bind(lowering: Lowering, inputs: Sequence[Tensor], arguments: Sequence[Tensor]) -> None:
    """Makes a body's inputs stand for its arguments, which it then reads where they lie."""
    for own, given in zip(inputs, arguments, strict=True):
        if own.data is None:
            lowering.allocator.identify(own, given)


def copy(lowering: Lowering, target: Tensor, source: Tensor) -> None:
    """Copies all of the source to the start of the target."""

    def add() -> None:
        with lowering.kernel() as k:
            for (at,), lanes in k.sweep((stored_size(source),)):
                k.write(target, at, k.load(source, at, lanes))

    lowering.by_cases(add, [source])


def end_block_on(lowering: Lowering, condition: Tensor) -> int:
    """Ends a block, so that the next one runs only if the condition holds.

    It gives the number of the ended block, with which to aim its jump.
    """
    word = lowering.plan.add_condition()
    with lowering.kernel(word) as k, k.grid(1) as (at,):
        k.status.store(k.argument(2**30), k.load(condition, at))
    return lowering.plan.end_block(word)


@register("IF")
class If(Control):
    """A branch between two bodies. Its inputs are the condition, and then its bodies' own."""

    def reference(self, node: Node, *values: Any) -> list[Array]:
        return run_body(node.bodies[0 if values[0].item() else 1], values[1:])

    def lower(self, node: Node, lowering: Lowering) -> None:
        plan, (condition, *arguments) = lowering.plan, node.present_inputs
        skip = end_block_on(lowering, condition)
        for body in node.bodies:
            bind(lowering, body.inputs, arguments)
            lowering.lower(body)
            lowering.node = node
            for output, result in zip(node.outputs, body.outputs, strict=True):
                copy(lowering, output, result)
            last = plan.end_block()
            plan.aim(skip, last + 1)
            skip = last


@register("WHILE")
class While(Control):
    """A loop, whose bodies are a test and a turn.

    Its inputs are what it carries, then what it just reads.
    """

    def shapes(self, node: Node) -> list[Shape]:
        return [tensor.shape for tensor in node.bodies[1].inputs[: len(node.outputs)]]

    def work(self, node: Node) -> int:
        return TYPICAL_TURNS * super().work(node)

    def reference(self, node: Node, *values: Any) -> list[Array]:
        (test, turn), count = node.bodies, len(node.outputs)
        state, fixed = list(values[:count]), values[count:]
        while run_body(test, [*state, *fixed])[0].item():
            state = run_body(turn, [*state, *fixed])
        return state

    def lower(self, node: Node, lowering: Lowering) -> None:
        (test, turn), count, plan = node.bodies, len(node.outputs), lowering.plan
        state, given = turn.inputs[:count], node.present_inputs
        growth = _Growth(lowering, node)
        for own, initial in zip(state, given, strict=False):
            copy(lowering, own, initial)
        bind(lowering, turn.inputs[count:], given[count:])

        def lower_turn() -> None:
            lowering.lower(replace(turn, overwritable=state))
            lowering.node = node
            _carry(lowering, state, turn.outputs)

        # Reading a condition means waiting for the device, so known turns are laid end to end.
        jumps = lowering.target.limits.follows_jumps or node.grows
        turns = None if jumps else _count_turns(node)
        if (
            turns is not None
            and turns * typical(self.unrolled_launches(node)) <= MOST_REPEATED_NODES
        ):
            with lowering.repeat(turns):
                lower_turn()
        else:
            start = plan.end_block() + 1
            growth.enter(Phase.TEST, taking=given)
            bind(lowering, test.inputs, [*state, *given[count:]])
            lowering.lower(test)
            lowering.node = node
            leave = end_block_on(lowering, test.outputs[0])
            growth.enter(Phase.TURN)
            lower_turn()
            last = plan.end_block()
            growth.enter(Phase.AFTER, taking=turn.outputs)
            plan.aim(last, start)
            plan.aim(leave, last + 1)
        for output, own in zip(node.outputs, state, strict=True):
            if node.grows or not lowering.alias(output, own):
                copy(lowering, output, own)


class _Growth:
    """The sizes of a loop's state from turn to turn. It does nothing if those never change."""

    def __init__(self, lowering: Lowering, node: Node) -> None:
        turn, count = node.bodies[1], len(node.outputs) if node.grows else 0
        self._plan, self._state = lowering.plan, turn.inputs[:count]
        self._loops = [loop for x in self._state for extent in x.shape for loop in loops_of(extent)]
        for own, *others in zip(self._state, node.present_inputs, turn.outputs, strict=False):
            allocation = lowering.allocator.of(own)
            sizes = (stored_bytes(each, allocation.storage) for each in others)
            allocation.nbytes = reduce(greater, sizes, allocation.nbytes)
            if loops_of(own.size):
                self._plan.carried[allocation] = len(self._plan.launches)

    def enter(self, phase: Phase, taking: Sequence[Tensor] = ()) -> None:
        """Starts a phase with the next block. The last block gives the state those shapes."""
        if not self._loops:
            return
        loop, block = max(self._loops), len(self._plan.blocks)
        current().phases[loop], self._plan.stages[loop, phase] = phase, block
        for own, given in zip(self._state, taking, strict=False):
            for extent, value in zip(own.shape, given.shape, strict=True):
                if loop in loops_of(extent):
                    self._plan.assignments.append((block - 1, extent, value))


def may_never_end(graph: Graph) -> bool:
    """Whether made-up inputs could keep a loop in the graph running for ever."""
    loops = (node for node in graph.nodes if node.op == "WHILE")
    bodies = (body for node in graph.nodes for body in node.bodies)
    return any(_count_turns(node) is None for node in loops) or any(map(may_never_end, bodies))


def _carry(lowering: Lowering, state: tuple[Tensor, ...], results: tuple[Tensor, ...]) -> None:
    """Copies a turn's results into the loop's state.

    It is all at once, as far as anyone can tell: a result may be another part of the old state.
    """
    allocation = lowering.allocator.of
    overwritten, moves = set(map(allocation, state)), []
    for own, result in zip(state, results, strict=True):
        if result.data is not None or allocation(result) not in overwritten:
            moves.append((own, result))
        elif allocation(result) is not allocation(own):
            copy(lowering, saved := replace(own, shape=result.shape), result)
            moves.append((own, saved))
    for own, result in moves:
        copy(lowering, own, result)


def _count_turns(node: Node) -> int | None:
    """Counts a loop's turns ahead of time, by running just its counters.

    It gives None unless the test depends on nothing else and the turns are few.
    """
    test, turn = node.bodies
    if any(each.bodies for each in turn.nodes):  # jumps cannot be repeated
        return None
    test = test.needed_for(test.outputs)
    test = replace(test, inputs=tuple(each for each in test.inputs if each.data is None))
    tested = list(map(node.bodies[0].inputs.index, test.inputs))
    if not (counting := _counters(node, tested)):
        return None
    step, positions = counting
    values: dict[int, Any] = {at: node.input(at).data for at in positions}
    tensors = (x for graph in (test, step) for each in graph.nodes for x in each.outputs)
    if not is_fixed(*(extent for each in tensors for extent in each.shape)):
        return None
    with interrupts.suppress(ModelError):  # it will fail when it runs
        for turns in range(MOST_REPEATED_NODES // (len(turn.nodes) + len(turn.outputs))):
            if not run_body(test, [values[at] for at in tested])[0].item():
                return turns
            results = run_body(step, [values[at] for at in positions])
            values = dict(zip(positions, results, strict=True))
    return None


def _counters(node: Node, tested: list[int]) -> tuple[Graph, list[int]] | None:
    """The part of a turn that advances what is tested, and the positions of its inputs."""
    turn, positions = node.bodies[1], sorted(tested)
    while all(_is_counter(node, at) for at in positions):
        step = turn.needed_for(turn.outputs[at] for at in positions)
        needed = sorted(
            {*positions, *(turn.inputs.index(x) for x in step.inputs if x.data is None)}
        )
        if needed == positions:
            return replace(step, inputs=tuple(turn.inputs[at] for at in positions)), positions
        positions = needed
    return None


def _is_counter(node: Node, position: int) -> bool:
    initial = node.input(position)
    carried = position < len(node.outputs)
    return carried and initial.data is not None and initial.size <= LARGEST_COUNTER
