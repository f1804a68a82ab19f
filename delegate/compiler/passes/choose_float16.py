"""Chooses which float32 tensors may be stored as float16."""

from collections.abc import Set

from delegate import ops
from delegate.compiler.passes.fuse_epilogues import bindings_needed
from delegate.graph import Graph, Tensor


def choose_float16(graph: Graph, keep_float32: Set[int], bindings: int | None) -> set[Tensor]:
    """`bindings` is how many a kernel may use besides its status, if there is a limit."""
    chosen: set[Tensor] = set()
    exact = set(graph.outputs)  # the interpreter takes these as float32
    for node in graph.nodes:
        if bindings is None or bindings_needed(node) <= bindings:
            chosen.update(node.members[-1].outputs)
        for member in node.members:
            if ops.lookup(member).needs_float32:
                exact.update(member.present_inputs, member.outputs)
    return {
        tensor
        for tensor in chosen - exact
        # A tensor with no index is inside one op, such as an LSTM's state.
        if tensor.dtype == "float32" and tensor.index >= 0 and tensor.index not in keep_float32
    }
