"""Looks through all of a model's subgraphs, to settle which resource variables are ours."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from delegate import ops
from delegate.errors import ModelError, require
from delegate.graph import Array, Graph, Tensor, derive, limits
from delegate.graph.provenance import pooled
from delegate.graph.tensor import Resource
from delegate.options import Options
from delegate.partition.claim import Preview, claim_nodes
from delegate.partition.eligibility import assess
from delegate.partition.resources import ACCESSES, Key, Resources, Use, VariableName, uses_in
from delegate.process import interrupts

ARITIES = {
    "CALL_ONCE": (0, 0),
    "VAR_HANDLE": (0, 1),
    "READ_VARIABLE": (1, 1),
    "ASSIGN_VARIABLE": (2, 0),
}


def survey(subgraphs: Sequence[tuple[Graph, Preview]], options: Options) -> Resources:
    graphs = [graph for graph, _ in subgraphs]
    if any(node.op == "DELEGATE" for graph in graphs for node in graph.nodes):
        return Resources(unsurveyed="another delegate has nodes that may use its variable")
    found, uses = Resources(unsurveyed=None), [uses_in(x.nodes, x.outputs) for x in graphs]
    called = {body.handle for graph in graphs for node in graph.nodes for body in node.bodies}
    once = {use.key for own in uses for use in own if isinstance(use.key, int)}
    entries = [at for at, graph in enumerate(graphs) if graph.handle not in called and uses[at]]
    for own in (uses[at] for at in range(len(graphs)) if at in once or at in entries):
        for position, use in enumerate(own):
            with _refusing(found, use.key):
                _check_use(found, use, own[:position] if isinstance(use.key, int) else [])
    for index in once - {*found.reasons}:
        with _refusing(found, index, "the variables' first values are not constants: "):
            found.initial[index] = _initial_values(found, graphs[index], options)
    for name, flat in found.flat.items():
        found.flat[name] = replace(flat, resource=_resource(name, found))
    initialised = {name for values in found.initial.values() for name in values}
    for key, path, _ in (use for at in entries for use in uses[at]):
        # A loop or a branch is given a variable's value, whether or not it comes to read it.
        if key not in initialised and any(
            node.op in ("WHILE", "IF", "STABLEHLO_CASE") for node in path
        ):
            found.reasons.setdefault(key, "its variable has no first value, and a body uses it")
    while True:
        before = len(found.reasons)
        _leave_together(
            found, [[at, *(x.key for own in uses[at : at + 1] for x in own)] for at in once]
        )
        for at in entries:
            reasons = claim_nodes(graphs[at].nodes, options, subgraphs[at][1], found).reasons
            for key, (node, *_), _ in (
                x for x in uses[at] if x.path and x.path[0].index in reasons
            ):
                found.reasons.setdefault(
                    key, f"its variable's {node.op} is left: {reasons[node.index]}"
                )
        if len(found.reasons) == before:
            return found


def _resource(name: VariableName, found: Resources) -> Resource:
    """A variable's name and first value, which is one element if they are all the same."""
    text = "/".join(filter(None, (name.container, name.shared_name)))
    values = (found.initial[at][name] for at in sorted(found.initial) if name in found.initial[at])
    if (value := next(values, None)) is None:
        return Resource(text)
    bits = value.view(f"u{value.itemsize}")  # a large cache of zeros is then not copied
    is_uniform = bits.size > 0 and bits.min() == bits.max()
    return Resource(text, pooled([(value[:1] if is_uniform else value).view("u1").data]))


@contextmanager
def _refusing(found: Resources, key: Key, prefix: str = "") -> Iterator[None]:
    try:
        yield
    except ModelError as refusal:
        interrupts.reraise(refusal)
        found.reasons.setdefault(key, f"{prefix}{refusal}")


def _check_use(found: Resources, use: Use, earlier: list[Use]) -> None:
    require(not use.escapes, "its variable's handle is passed on")
    node = use.path[-1]
    require(not node.fault, f"{node.fault}")
    if node.op not in ARITIES:
        return
    counts = len(node.present_inputs), len(node.outputs)
    require(counts == ARITIES[node.op] and None not in node.inputs, f"a {node.op} is malformed")
    if isinstance(use.key, int):
        late = use.path[1:] or any(x.op in ACCESSES for each in earlier for x in each.path)
        require(not late, "its CALL_ONCE does not come first")
    elif node.op == "READ_VARIABLE":  # the stock kernel also takes the stored shape as it is
        output, types = node.output, ops.REGISTRY["RESHAPE"].signature.types
        require(output.dtype in types, f"its variable is {output.dtype}")
        require(not output.has_unknown_size, "its variable's shape may change")
        require(not output.fault, f"{output.fault}")
        limits.check_tensor(output.dtype, output.shape)
        own = Tensor(output.dtype, (output.size,), is_variable=True)
        flat = found.flat.setdefault(use.key, own)
        require((flat.dtype, flat.size) == (own.dtype, own.size), "its variable's reads differ")


def _initial_values(found: Resources, graph: Graph, options: Options) -> dict[VariableName, Array]:
    others = [node for node in graph.nodes if node.op not in ("VAR_HANDLE", "ASSIGN_VARIABLE")]
    taken = assess(others, options, Resources())
    for reason in taken.reasons.values():
        raise ModelError(reason)
    folded = {x.index: x for nodes in taken.nodes.values() for node in nodes for x in node.outputs}
    values = {}
    for key, (node, *_), _ in (use for use in uses_in(graph.nodes) if use.path):
        if node.op == "ASSIGN_VARIABLE" and isinstance(key, VariableName) and key in found.flat:
            value, flat = folded.get(node.input(1).index, node.input(1)), found.flat[key]
            if value.data is None or (value.dtype, value.size) != (flat.dtype, flat.size):
                raise ModelError("one is not of its variable's type and size")
            values[key] = derive.contiguous(value.data).reshape(-1)
    return values


def _leave_together(found: Resources, groups: list[list[Key]]) -> None:
    """Leaves the whole of each group that has a member left.

    A subgraph that is called once is ours with all its variables, or with none.
    """
    for group in groups:
        if reason := next(filter(None, map(found.reasons.get, group)), None):
            for key in group:
                found.reasons.setdefault(key, reason)
