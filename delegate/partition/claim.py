"""Decides which nodes of a subgraph to take, and groups them into partitions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from delegate.graph import Graph, Node, Tensor, consumers_of
from delegate.lowering.float16.policy import Precision
from delegate.lowering.float16.sensitivity import sensitive_tensors
from delegate.options import Options
from delegate.partition.cost import pays_for_its_copies
from delegate.partition.eligibility import assess
from delegate.process.forking import cached_property


@dataclass(frozen=True)
class Subset:
    """A partition as the interpreter sees it, by node and tensor index."""

    nodes: tuple[int, ...]
    outputs: tuple[int, ...]


# The interpreter's own partitioner, given nodes, and a tensor for some of them to wait for.
Preview = Callable[[Sequence[int], Mapping[int, int]], list[Subset]]


@dataclass
class Claim:
    everything: Sequence[Node]
    nodes: dict[int, Node]  # the ones we take, with constants folded into them
    reasons: dict[int, str]  # why each of the others is left
    graph_outputs: set[int]
    waits: dict[int, int] = field(default_factory=dict)

    @cached_property
    def float16_precision(self) -> Precision:
        """For its partitions, if float16 is allowed."""
        nodes = [self.nodes.get(node.index, node) for node in self.everything]
        return Precision(float16=True).keeping(sensitive_tensors(nodes))

    def graph(self, subset: Subset) -> Graph:
        members = [self.nodes[index] for index in subset.nodes]
        nodes = [node for node in members if not _is_folded(node)]
        made = {tensor.index: tensor for node in members for tensor in node.outputs}
        read = dict.fromkeys(tensor for node in nodes for tensor in node.present_inputs)
        inputs = [each for each in read if each.data is None and made.get(each.index) is not each]
        # Later partitions hold their own copy of a folded constant.
        outputs = [
            made[index]
            for index in subset.outputs
            if index in made and (made[index].data is None or index in self.graph_outputs)
        ]
        outputs += [
            tensor for tensor in made.values() if tensor.is_variable and tensor not in outputs
        ]
        return Graph(tuple(nodes), tuple(inputs), tuple(outputs))

    def leave(self, indices: Sequence[int], reason: str) -> None:
        for index in indices:
            del self.nodes[index]
            self.reasons[index] = reason


def claim_nodes(everything: Sequence[Node], options: Options, preview: Preview) -> Claim:
    nodes, reasons = assess(everything, options)
    whole = preview([node.index for node in everything], {})
    claim = Claim(everything, nodes, reasons, {index for part in whole for index in part.outputs})
    while True:
        _leave_constants_that_others_need(claim)
        subsets = _fewest_subsets(claim, preview)
        if not _leave_unwanted_subsets(claim, subsets, options):
            return claim


def _is_folded(node: Node) -> bool:
    return node.output.data is not None


def _leave_constants_that_others_need(claim: Claim) -> None:
    """XNNPACK takes a convolution only if it can see the node that expands its weights."""
    consumers = consumers_of(claim.everything)
    for node in reversed(claim.everything):
        if node.index in claim.nodes and _is_folded(claim.nodes[node.index]):
            readers = [reader for tensor in node.outputs for reader in consumers[tensor]]
            if left := [reader for reader in readers if reader.index not in claim.nodes]:
                claim.leave([node.index], f"it makes a constant for {left[0]}, which is left")


def _fewest_subsets(claim: Claim, preview: Preview) -> list[Subset]:
    """The interpreter alternates greedily between our nodes and its own.

    That is optimal if it starts with its own, but it starts with whichever comes first. So
    where it saves a partition, our first nodes are made to wait for one of its outputs.
    """
    claim.waits = {}
    subsets = preview(list(claim.nodes), {})
    made: set[Tensor] = {tensor for node in claim.everything for tensor in node.outputs}
    ready = [node for node in claim.everything if made.isdisjoint(node.present_inputs)]
    first_left = next((n for n in ready if n.index not in claim.nodes and n.outputs), None)
    if first_left and len(subsets) > 1:
        ahead = [node for node in ready[: ready.index(first_left)] if node.index in claim.nodes]
        waits = dict.fromkeys((node.index for node in ahead), first_left.output.index)
        steered = preview(list(claim.nodes), waits)
        complete = sum(len(subset.nodes) for subset in steered) == len(claim.nodes)
        if complete and len(steered) < len(subsets):
            claim.waits, subsets = waits, steered
    return subsets


def _leave_unwanted_subsets(claim: Claim, subsets: list[Subset], options: Options) -> bool:
    """Says whether it left any nodes, which can change the remaining partitions."""
    # A folded node is no work, and goes wherever its readers go.
    work = {part: [i for i in part.nodes if not _is_folded(claim.nodes[i])] for part in subsets}
    before, least = len(claim.nodes), options.min_nodes_per_partition
    weigh_copies = claim.reasons and not options.forces_backend
    for subset, indices in work.items():
        if len(indices) < least:
            claim.leave(indices, f"its partition is under min_nodes_per_partition={least}")
        elif weigh_copies and not pays_for_its_copies(claim.graph(subset)):
            claim.leave(indices, "copying its partition's tensors would cost more than its work")
    most = options.max_delegated_partitions
    if len(claim.nodes) == before and most is not None:
        for subset in sorted(subsets, key=lambda part: -len(work[part]))[most:]:
            reason = f"its partition is beyond max_delegated_partitions={most}"
            claim.leave(work[subset] or subset.nodes, reason)
    return len(claim.nodes) < before
