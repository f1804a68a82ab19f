"""Follows the handles of resource variables, and makes ours inputs and outputs of partitions.

A variable is ours only if its every reader and writer is.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from delegate.compiler.specialise import NO_SHAPE
from delegate.errors import ModelError, require
from delegate.graph import Array, Graph, Node, Shape, Tensor
from delegate.graph.control import CallParams, VariableParams
from delegate.partition.facts import Facts

ACCESSES = ("READ_VARIABLE", "ASSIGN_VARIABLE")
VARIABLE_OPS = ("CALL_ONCE", "VAR_HANDLE", *ACCESSES)
CALLING_OPS = ("STABLEHLO_COMPOSITE", "STABLEHLO_CASE", "WHILE", "IF")

VariableName = VariableParams
Key = VariableName | int  # a variable, or the subgraph that a CALL_ONCE runs


class Use(NamedTuple):
    """One use of a variable, or of a CALL_ONCE's subgraph."""

    key: Key
    path: tuple[Node, ...]  # the callers, and then the node itself
    escapes: bool = False  # the handle goes where we cannot follow it


def key_of(node: Node, handles: Mapping[Tensor, VariableName]) -> Key | None:
    if isinstance(node.params, CallParams):
        return node.params.subgraph
    if isinstance(node.params, VariableName):
        return node.params
    return handles.get(node.inputs[0]) if node.inputs and node.inputs[0] else None


def uses_in(nodes: Sequence[Node], outputs: Sequence[Tensor] = ()) -> list[Use]:
    """The uses of variables in some nodes and their bodies, in running order."""
    return list(_uses(nodes, outputs, {}, ()))


def _uses(
    nodes: Sequence[Node],
    outputs: Sequence[Tensor],
    handles: dict[Tensor, VariableName],
    callers: tuple[Node, ...],
) -> Iterator[Use]:
    for node in nodes:
        path, given = (*callers, node), node.present_inputs
        if node.op in VARIABLE_OPS and (key := key_of(node, handles)) is not None:
            yield Use(key, path)
            given = given[1:]
            if isinstance(key, VariableName) and node.op == "VAR_HANDLE":
                handles.update(dict.fromkeys(node.outputs, key))
        follows = node.op in CALLING_OPS and bool(node.bodies)
        yield from (Use(handles[x], path, escapes=not follows) for x in given if x in handles)
        for body in node.bodies if follows else ():
            yield from _in_body(node, body, handles, path)
    yield from (Use(handles[x], callers, escapes=True) for x in outputs if x in handles)


def _in_body(
    node: Node, body: Graph, handles: dict[Tensor, VariableName], path: tuple[Node, ...]
) -> Iterator[Use]:
    """Yields the uses of variables in one of a node's bodies.

    The only handles that may come out are those that a loop passes on in their places.
    """
    pairs = zip(reversed(body.inputs), reversed(node.inputs), strict=False)
    own = {inner: handles[outer] for inner, outer in pairs if outer and outer in handles}
    outputs = list(body.outputs)
    if node.op == "WHILE" and body is node.bodies[-1]:
        for inner, result, outer in zip(body.inputs, body.outputs, node.outputs, strict=False):
            if inner is result and inner in own:
                handles[outer] = own[inner]
                outputs.remove(result)
    yield from _uses(body.nodes, outputs, own, path)


@dataclass
class Resources:
    """What a survey of the whole model has settled."""

    flat: dict[VariableName, Tensor] = field(
        default_factory=dict
    )  # the type and size of each that is read
    initial: dict[int, dict[VariableName, Array]] = field(
        default_factory=dict
    )  # by CALL_ONCE's subgraph
    reasons: dict[Key, str] = field(default_factory=dict)  # for each of either that is left
    unsurveyed: str | None = "the model's variables are not ours"

    def has(self, key: Key) -> bool:
        return not self.unsurveyed and key not in self.reasons

    def take(self, node: Node, facts: Facts) -> list[Node]:
        """The nodes that run in place of a variable's op.

        A handle needs no node. The others name their variable, and have no handle.
        """
        if self.unsurveyed or node.fault:
            raise ModelError(self.unsurveyed or node.fault)
        key = key_of(node, facts.handles)
        if key is None:
            raise ModelError("we cannot tell which variable it uses")
        if isinstance(key, VariableName) and node.op == "VAR_HANDLE":
            facts.handles.update(dict.fromkeys(node.outputs, key))
        if key in self.reasons:
            raise ModelError(self.reasons[key])
        if isinstance(key, int):
            return [replace(node, bodies=())]
        if node.op == "VAR_HANDLE" or key not in self.flat:  # nothing reads it
            return []
        if node.op == "ASSIGN_VARIABLE":
            value, flat = node.input(1), self.flat[key]
            require(value.dtype == flat.dtype and not value.fault, "its value has another type")
            require(value not in facts.varying, "its value's shape depends on data")
            if not facts.depth:  # a body's shapes are tried with its caller's
                size = facts.provisional(value).size
                require(size == flat.size, f"it gives {size} elements to a variable of {flat.size}")
        return [replace(node, inputs=node.inputs[1:], params=key)]


@dataclass
class Accesses:
    """One partition's use of variables, or one body's."""

    flat: dict[VariableName, Tensor]
    read: dict[Tensor, VariableName] = field(default_factory=dict)  # its extra inputs
    written: dict[Tensor, VariableName] = field(default_factory=dict)  # and outputs
    calls: list[int] = field(default_factory=list)  # the subgraphs to run first, if none has yet
    present: dict[VariableName, Tensor] = field(default_factory=dict)

    def threaded(self, nodes: Sequence[Node]) -> list[Node]:
        """The nodes, with each read taking the value of the write before it."""
        present, written, result = self.present, {}, []
        for node in nodes:
            if node.op == "CALL_ONCE":
                self.calls.append(node.params_as(CallParams).subgraph)
            elif node.op == "ASSIGN_VARIABLE":
                name = node.params_as(VariableName)
                present[name] = written[name] = value = replace(self.flat[name])
                result.append(_reshape(node, node.input(0), value, value.shape))
            elif node.op == "READ_VARIABLE":
                if (name := node.params_as(VariableName)) not in present:
                    present[name] = replace(self.flat[name])
                    self.read[present[name]] = name
                result.append(_reshape(node, present[name], node.output, node.output.shape))
            else:
                result.append(node)
        self.written = {tensor: name for name, tensor in written.items()}
        return result


def with_variables_passed(
    node: Node, flat: dict[VariableName, Tensor]
) -> tuple[list[Node], Node, list[Node]]:
    """The reads before a loop or a branch, the node that takes their values, and the writes."""
    used = [[x for x in body.nodes if x.op in ACCESSES] for body in node.bodies]
    writes = [[x.params_as(VariableName) for x in own if x.op == "ASSIGN_VARIABLE"] for own in used]
    require(node.op == "IF" or not writes[0], "its condition assigns to a variable")
    written = list(dict.fromkeys(name for own in writes for name in own))
    names = list(
        dict.fromkeys([*written, *(x.params_as(VariableName) for own in used for x in own)])
    )

    def extended(inputs: Sequence[Any], values: list[Tensor]) -> tuple[Any, ...]:
        """A node's or a body's inputs, with the variables' values added.

        A loop's inputs start with what it carries.
        """
        at, count = len(node.outputs) if node.op == "WHILE" else len(inputs), len(written)
        return (*inputs[:at], *values[:count], *inputs[at:], *values[count:])

    bodies = []
    for body in node.bodies:
        inner = Accesses(flat, present={name: replace(flat[name]) for name in names})
        inputs, nodes = (
            extended(body.inputs, list(inner.present.values())),
            inner.threaded(body.nodes),
        )
        is_test = node.op == "WHILE" and body is node.bodies[0]
        outputs = (*body.outputs, *(inner.present[name] for name in written if not is_test))
        bodies.append(replace(body, nodes=tuple(nodes), inputs=inputs, outputs=outputs))
    old, new = ({x: replace(flat[x], is_variable=False) for x in each} for each in (names, written))
    inputs, outputs = extended(node.inputs, list(old.values())), (*node.outputs, *new.values())
    return (
        [Node(node.index, "READ_VARIABLE", (), (value,), name) for name, value in old.items()],
        replace(node, inputs=inputs, outputs=outputs, bodies=tuple(bodies)),
        [Node(node.index, "ASSIGN_VARIABLE", (value,), (), name) for name, value in new.items()],
    )


def _reshape(node: Node, source: Tensor, output: Tensor, shape: Shape) -> Node:
    inputs = source, Tensor.constant(np.array(shape, np.int32))
    return Node(node.index, "RESHAPE", inputs, (output,), NO_SHAPE)
