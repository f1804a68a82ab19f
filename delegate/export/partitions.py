"""Facts about a model's partitions, by which a library follows the options that it is given."""

from collections.abc import Iterator

from delegate.export.rehearsal import Rehearsal, Understudy
from delegate.graph import Node
from delegate.lowering.numerics import quantization_of
from delegate.measuring.layers import is_dynamic_range
from delegate.partition.claim import Claim, Subset, with_bodies
from delegate.partition.resources import VARIABLE_OPS, Resources, uses_in


def _members(claim: Claim, subset: Subset) -> Iterator[Node]:
    nodes = with_bodies(node for index in subset.nodes for node in claim.nodes[index])
    return (node for node in nodes if node.op not in VARIABLE_OPS)


def is_quantized(claim: Claim, subset: Subset) -> bool:
    tensors = (x for node in _members(claim, subset) for x in (*node.present_inputs, *node.outputs))
    return any(map(quantization_of, tensors))


def rounds_inputs(claim: Claim, subset: Subset) -> bool:
    return any(map(is_dynamic_range, _members(claim, subset)))


def folded_elsewhere(claim: Claim, subset: Subset) -> list[int]:
    """The folded nodes of other partitions that make this one's constants."""
    own, found = set(subset.nodes), []
    needed = {x for node in claim.everything if node.index in own for x in node.present_inputs}
    for node in reversed(claim.everything):
        is_folded = node.index in claim.nodes and not claim.is_work(node.index)
        if is_folded and node.index not in own and not needed.isdisjoint(node.outputs):
            found.append(node.index)
            needed.update(node.present_inputs)
    return found


def our_resources(rehearsal: Rehearsal) -> Resources | None:
    """The survey of a model's variables, if any of them is ours."""
    for claim in (part.claim for part in rehearsal.parts.values()):
        if any(claim.resources.has(use.key) for use in uses_in(claim.everything)):
            return claim.resources
    return None


class Bodies:
    """The subgraphs that our nodes run, each counted for the first partition that does."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        self.ordered: set[int] = set()  # those whose inputs and outputs go by their order
        self.inner_nodes: dict[Understudy, int] = {}
        self.nodes_taken = 0
        self._numbers, self._seen = rehearsal.numbers, set[int]()
        for part in rehearsal.parts.values():
            nodes = {node.index: node for node in part.claim.everything}
            for partition in part.partitions:
                count = sum(self._count(nodes[index]) for index in partition.subset.nodes)
                self.inner_nodes[partition] = count
                self.nodes_taken += count + len(partition.subset.nodes)

    def _count(self, node: Node) -> int:
        count = 0
        for body in node.bodies:
            if node.op != "CALL_ONCE":
                self.ordered.add(self._numbers[body.handle])
            if body.handle not in self._seen:
                self._seen.add(body.handle)
                count += len(body.nodes) + sum(map(self._count, body.nodes))
        return count
