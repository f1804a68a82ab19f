"""Works out every shape from the input shapes, and folds what then no longer depends on data."""

from collections.abc import Mapping
from dataclasses import replace

from delegate import ops
from delegate.errors import ModelError, require
from delegate.graph import Graph, Node, Tensor
from delegate.graph.limits import check_tensor


def specialise(graph: Graph, inputs: Mapping[Tensor, Tensor]) -> Graph:
    """`inputs` replaces each input by one with its present shape, and its data if that is fixed.

    Stored shapes are never trusted: converters leave wrong ones on inner tensors.
    """
    known, nodes = dict(inputs), []
    for original in graph.nodes:
        node = with_shapes(original.reading(known))
        if ops.lookup(node).can_fold(node):
            node = folded(node)
        else:
            nodes.append(node)
        known.update(zip(original.outputs, node.outputs, strict=True))
    return Graph(
        tuple(nodes),
        tuple(known[tensor] for tensor in graph.inputs),
        tuple(known.get(tensor, tensor) for tensor in graph.outputs),
    )


def with_shapes(node: Node) -> Node:
    try:
        for tensor in node.present_inputs:
            check_tensor(tensor.dtype, tensor.shape)
        shapes, count = ops.lookup(node).shapes(node), len(node.outputs)
        require(len(shapes) == count, f"it would give {len(shapes)} outputs, and has {count}")
        for tensor, shape in zip(node.outputs, shapes, strict=True):
            check_tensor(tensor.dtype, shape)
    except (ModelError, ArithmeticError, ValueError, IndexError) as error:  # NumPy's too
        given = ", ".join(str(list(tensor.shape)) for tensor in node.present_inputs)
        raise ModelError(f"{node} cannot take inputs of shape {given}: {error}") from error
    pairs = zip(node.outputs, shapes, strict=True)
    return replace(node, outputs=tuple(replace(tensor, shape=shape) for tensor, shape in pairs))


def folded(node: Node) -> Node:
    """The node with its results as constants. Its shapes must be known."""
    results = ops.evaluate(node, node.values({}))
    pairs = zip(node.outputs, results, strict=True)
    return replace(node, outputs=tuple(replace(tensor, data=data) for tensor, data in pairs))
