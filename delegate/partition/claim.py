"""Decides which nodes of a subgraph to take, and groups them into partitions.

It also judges whether a partition is worth its copies, and which inner tensors must stay readable.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from delegate import ops
from delegate.compiler.specialise import specialise
from delegate.errors import ModelError
from delegate.graph import Graph, Node, Tensor, consumers_of
from delegate.graph.codes import BUILTIN_OPS
from delegate.graph.control import INTERNAL_OPS
from delegate.lowering.float16.policy import Precision
from delegate.lowering.float16.sensitivity import sensitive_tensors
from delegate.options import Options
from delegate.partition.eligibility import assess
from delegate.partition.resources import Accesses, Resources, uses_in
from delegate.process import interrupts
from delegate.process.forking import cached_property
from delegate.report import LeftNode

# What becomes of a body that no partition has taken in.
OFFER_AGAIN = "it is judged like any other subgraph"
CHANGING_LOOP = "its loop's shapes may change from turn to turn"
# Both are in operations that the interpreter could have done in the same time. They are
# rough and low, so that only a clear loss is left.
ROUND_TRIP_COST = 50_000
COST_PER_ELEMENT_COPIED = 4
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Subset:
    """A partition as the interpreter sees it, by node and tensor index."""

    nodes: tuple[int, ...]
    outputs: tuple[int, ...]


# The interpreter's own partitioner, given nodes, and a tensor for some of them to wait for.
Preview = Callable[[Sequence[int], Mapping[int, int]], list[Subset]]


@dataclass(frozen=True)
class Offer:
    """A subgraph, as the interpreter offers it."""

    handle: int  # any number that tells it from the other live ones
    nodes: Sequence[Node]
    preview: Preview
    earlier: Callable[[], Iterator[int]]  # the handles of the model's subgraphs before it
    resources: Resources
    tensor_names: Callable[[], list[str]]
    preserves_all: bool  # the program may read any tensor


@dataclass
class Claim:
    """The nodes that we take from one subgraph, and the reason for leaving each of the others."""

    everything: Sequence[Node]
    nodes: dict[int, tuple[Node, ...]]  # what runs for each that we take, with constants folded in
    reasons: dict[int, str]  # why each of the others is left
    graph_outputs: set[int]
    resources: Resources = field(default_factory=Resources)
    changing_loops: set[int] = field(default_factory=set)  # left ones, whose shapes may change
    waits: dict[int, int] = field(default_factory=dict)
    kept: set[int] = field(default_factory=set)  # inner tensors that the program may read

    @cached_property
    def float16_precision(self) -> Precision:
        """The precision of the claim's partitions, if float16 is allowed."""
        nodes = [each for node in self.everything for each in self.nodes.get(node.index, (node,))]
        return Precision(float16=True).keeping(sensitive_tensors(list(with_bodies(nodes))))

    def graph(self, subset: Subset) -> tuple[Graph, Accesses]:
        """A partition's graph, and its use of variables.

        The variables that it reads and writes are its last inputs and outputs.
        """
        accesses = Accesses(self.resources.flat)
        members = accesses.threaded([node for index in subset.nodes for node in self.nodes[index]])
        nodes = [node for node in members if not node.is_folded]
        results = dict.fromkeys(tensor for node in members for tensor in node.outputs)
        made = {tensor.index: tensor for tensor in results if tensor.index >= 0}
        read = dict.fromkeys(tensor for node in nodes for tensor in node.present_inputs)
        inputs = [x for x in read if x.data is None and x not in results and x not in accesses.read]
        # Later partitions hold their own copy of a folded constant.
        outputs = [
            made[index]
            for index in subset.outputs
            if index in made and (made[index].data is None or index in self.graph_outputs)
        ]
        outputs += [x for index, x in made.items() if index in self.kept and x not in outputs]
        outputs += [
            tensor for tensor in made.values() if tensor.is_variable and tensor not in outputs
        ]
        io = (*inputs, *accesses.read), (*outputs, *accesses.written)
        return Graph(tuple(nodes), *io), accesses

    def verdicts_on_bodies(self) -> dict[int, str | None]:
        """What becomes of each body when it is offered, by handle.

        A body that has been taken in has None.
        """
        verdicts: dict[int, str | None] = {}
        for node in self.everything:
            left = CHANGING_LOOP if node.index in self.changing_loops else OFFER_AGAIN
            verdict, waiting = None if node.index in self.nodes else left, list(node.bodies)
            seen: set[int] = set()
            while waiting:
                if (body := waiting.pop()).handle not in seen:
                    seen.add(body.handle)
                    if verdicts.setdefault(body.handle, verdict) != verdict:
                        verdicts[body.handle] = OFFER_AGAIN
                    if verdict != OFFER_AGAIN:  # otherwise it gives verdicts of its own
                        waiting += (inner for each in body.nodes for inner in each.bodies)
        return verdicts

    def check_variables(self) -> None:
        """Raises ModelError if a node that uses a variable of ours is now left.

        The survey's word is final, as we may already hold their values.
        """
        for key, (node, *_), _ in (use for use in uses_in(self.everything) if use.path):
            if node.index in self.reasons and self.resources.has(key):
                raise ModelError(f"{node} cannot take these shapes: {self.reasons[node.index]}")

    def left_nodes(self) -> list[LeftNode]:
        left = (node for node in self.everything if node.index in self.reasons)
        return [LeftNode(node.index, node.op, self.reasons[node.index]) for node in left]

    def is_work(self, index: int) -> bool:
        """Whether a node has work to do at run time.

        A folded node has none, and goes wherever its readers go.
        """
        return not all(node.is_folded for node in self.nodes[index])

    def leave(self, indices: Sequence[int], reason: str) -> None:
        for index in indices:
            del self.nodes[index]
            self.reasons[index] = reason


def claim_nodes(
    everything: Sequence[Node], options: Options, preview: Preview, resources: Resources
) -> Claim:
    found = assess(everything, options, resources)
    whole = preview([node.index for node in everything], {})
    outputs = {index for part in whole for index in part.outputs}
    claim = Claim(everything, found.nodes, found.reasons, outputs, resources, found.changing_loops)
    while True:
        _leave_constants_that_others_need(claim)
        subsets = _fewest_subsets(claim, preview)
        if not _leave_unwanted_subsets(claim, subsets, options):
            return claim


def with_bodies(nodes: Iterable[Node]) -> Iterator[Node]:
    """Yields the nodes, and those of their bodies. A caller counts as making its bodies' inputs."""
    for node in nodes:
        yield replace(node, outputs=(*node.outputs, *(x for y in node.bodies for x in y.inputs)))
        for body in node.bodies:
            yield from with_bodies(body.nodes)


def _leave_constants_that_others_need(claim: Claim) -> None:
    """Leaves each folded node that makes a constant for a node that is left.

    XNNPACK takes a convolution only if it can see the node that expands its weights.
    """
    consumers = consumers_of(claim.everything)
    for node in reversed(claim.everything):
        if node.index in claim.nodes and not claim.is_work(node.index):
            readers = [reader for tensor in node.outputs for reader in consumers[tensor]]
            if left := [reader for reader in readers if reader.index not in claim.nodes]:
                claim.leave([node.index], f"it makes a constant for {left[0]}, which is left")


def _fewest_subsets(claim: Claim, preview: Preview) -> list[Subset]:
    """Groups the claimed nodes into as few partitions as the interpreter can be led to make.

    The interpreter alternates greedily between our nodes and its own. That is optimal if it starts
    with its own, but it starts with whichever comes first. So where it saves a partition, our first
    nodes are made to wait for one of its outputs.
    """
    claim.waits = {}
    subsets = preview(list(claim.nodes), {})
    made: set[Tensor] = {tensor for node in claim.everything for tensor in node.outputs}
    # Nodes with side effects keep their order. A wait against it is a cycle, which crashes 2.14.
    held_back = set(list(filter(_might_have_side_effect, claim.everything))[1:])
    ready = [
        x for x in claim.everything if made.isdisjoint(x.present_inputs) and x not in held_back
    ]
    first_left = next((n for n in ready if n.index not in claim.nodes and n.outputs), None)
    if first_left and len(subsets) > 1:
        ahead = [node for node in ready[: ready.index(first_left)] if node.index in claim.nodes]
        waits = dict.fromkeys((node.index for node in ahead), first_left.output.index)
        steered = preview(list(claim.nodes), waits)
        complete = sum(len(subset.nodes) for subset in steered) == len(claim.nodes)
        if complete and len(steered) < len(subsets):
            claim.waits, subsets = waits, steered
    return subsets


def _might_have_side_effect(node: Node) -> bool:
    """Whether the interpreter judges that a node might have a side effect."""
    has_handle = any(x.dtype == "resource" for x in (*node.present_inputs, *node.outputs))
    return has_handle or node.op in ("IF", "WHILE", "CALL_ONCE")


def _leave_unwanted_subsets(claim: Claim, subsets: list[Subset], options: Options) -> bool:
    """Leaves the partitions that are too small, too costly or too many.

    It says whether it left any nodes, which can change the remaining partitions.
    """
    work = {part: list(filter(claim.is_work, part.nodes)) for part in subsets}
    before, least = len(claim.nodes), options.min_nodes_per_partition
    weigh_copies = claim.reasons and not options.forces_backend
    for subset, indices in work.items():
        if len(indices) < least:
            claim.leave(indices, f"its partition is under min_nodes_per_partition={least}")
        elif weigh_copies and not pays_for_its_copies(*claim.graph(subset)):
            claim.leave(indices, "copying its partition's tensors would cost more than its work")
    most = options.max_delegated_partitions
    if len(claim.nodes) == before and most is not None:
        for subset in sorted(subsets, key=lambda part: -len(work[part]))[most:]:
            reason = f"its partition is beyond max_delegated_partitions={most}"
            claim.leave(work[subset] or subset.nodes, reason)
    return len(claim.nodes) < before


def pays_for_its_copies(graph: Graph, variables: Accesses) -> bool:
    """Whether a partition is worth sending to a device, judged by the stored shapes.

    Where those say too little, the partition is kept.
    """
    if variables.read or variables.written or variables.calls:  # others count on our having them
        return True
    # A custom op may have no other kernel.
    custom = {node.op for node in graph.nodes}.difference(BUILTIN_OPS, INTERNAL_OPS)
    if custom or any(tensor.has_unknown_size for tensor in graph.inputs):
        return True
    try:
        graph = specialise(graph, {tensor: replace(tensor) for tensor in graph.inputs})
    except ModelError as error:
        interrupts.reraise(error)
        return True
    work = ops.work_of(graph)
    copied = sum(tensor.size for tensor in (*graph.inputs, *graph.outputs))
    return work > ROUND_TRIP_COST + COST_PER_ELEMENT_COPIED * copied


def kept_tensors(offer: Offer, claim: Claim, wanted: Sequence[str | int]) -> set[int]:
    """The inner tensors of a subgraph that must stay readable.

    An index counts in the main subgraph, and a name in any. One set of options may serve many
    models, so a tensor that is not here is no error.
    """
    if not (wanted or offer.preserves_all):
        return set()
    makers = {x.index: node for node in offer.nodes for x in node.outputs if not x.is_variable}
    inner = makers.keys() - claim.graph_outputs
    if offer.preserves_all:
        return inner
    indices = {each for each in wanted if isinstance(each, int) and not any(offer.earlier())}
    indices.update(index for index, name in enumerate(offer.tensor_names()) if name in wanted)
    for index in sorted(indices & inner):
        if makers[index].index not in claim.nodes:
            log.warning(
                "delegate cannot keep tensor %d: %s stays with the interpreter, which keeps its "
                "tensors only with experimental_preserve_all_tensors",
                index,
                makers[index],
            )
    return indices & inner
