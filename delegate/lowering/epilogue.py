"""What happens to a node's result between its kernel and memory."""

from collections.abc import Callable, Mapping

from delegate.codegen.index import Index
from delegate.codegen.values import Value
from delegate.graph import Node, Tensor

# A fused node's stored results at a position, in some lanes, given the tensors computed so far.
FusedOp = Callable[[Node, Index, int, Mapping[Tensor, Value]], Value]


def run_epilogue(
    node: Node, compute: FusedOp, tensor: Tensor, position: Index, stored: Value
) -> tuple[Tensor, Index, Value]:
    """From one of the node's own results, to what is stored and where."""
    computed = {tensor: stored}
    for fused in node.epilogue:
        tensor = fused.output
        computed[tensor] = compute(fused, position, stored.lanes, computed)
    if not (within := node.destination):
        return tensor, position, computed[tensor]
    row, column = divmod(position, within.run) if within.run < tensor.size else (0, position)
    return within.tensor, column + row * within.stride + within.offset, computed[tensor]
