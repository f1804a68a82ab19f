"""Finds the inputs whose values, and not just their shapes, compiling needs."""

from delegate import ops
from delegate.graph import Graph, Node, Tensor


def shaping_inputs(graph: Graph) -> list[int]:
    """The positions of the inputs whose values decide a shape."""
    needed: set[Tensor | None] = set()
    for node in reversed(graph.nodes):
        op = ops.lookup(node)
        needed.update(node.optional(position) for position in op.signature.static)
        if node.bodies:
            needed.update(_for_bodies(node))
        elif op.reads is not ops.Reads.SHAPES and not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
    return [position for position, tensor in enumerate(graph.inputs) if tensor in needed]


def _for_bodies(node: Node) -> list[Tensor]:
    """The inputs whose values a node's bodies need.

    A body takes the node's last inputs. An IF that must fold needs its condition.
    """
    needed = [node.input(0)] if node.must_fold else []
    for body in node.bodies:
        needed += (
            node.input(at - len(body.inputs) + len(node.inputs)) for at in shaping_inputs(body)
        )
    return needed
