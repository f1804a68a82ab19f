"""Finds a node's op, and runs its check or its reference."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from delegate.errors import ModelError
from delegate.graph import Array, Graph, Node, Tensor, derive
from delegate.lowering import numerics
from delegate.ops.base import FUSED, REGISTRY, Op, Reads
from delegate.ops.linear.base import Weighted
from delegate.process import forking, interrupts


def lookup(node: Node) -> Op:
    return FUSED[node.op] if node.inner else REGISTRY[node.op].variant_for(node)


def work_of(graph: Graph) -> int:
    """The operations that one call of a graph takes."""
    return sum(lookup(node).work(node) for node in graph.nodes)


def check(node: Node) -> None:
    """Raises ModelError with the reason if we cannot run the node."""
    if node.op not in REGISTRY:
        raise ModelError("the op is not supported")
    for fault in (node.fault, *(tensor.fault for tensor in (*node.present_inputs, *node.outputs))):
        if fault:
            raise ModelError(fault)
    op = lookup(node)
    op.check_structure(node)
    op.check(node)
    op.check_int16(node)


def keeping_sub_byte(node: Node, makers: Mapping[Tensor, Node]) -> Node:
    """The node with the sub-byte weights that a DEQUANTIZE would expand, if it can take them."""
    op, weights = REGISTRY.get(node.op), node.optional(1)
    maker = makers.get(weights) if weights and isinstance(op, Weighted) else None
    source = maker.optional(0) if maker and maker.op == "DEQUANTIZE" else None
    if not (weights and source and source.is_sub_byte and source.shape == weights.shape):
        return node
    quantization = source.quantization and replace(source.quantization, weight_only=True)
    direct = node.reading({weights: replace(source, quantization=quantization)})
    try:
        check(direct)
    except ModelError as refusal:
        interrupts.reraise(refusal)
        return node
    return direct


def _widened(value: Array | None) -> Array | None:
    """Widens float16 to float32, in which references compute as kernels do."""
    if value is None or value.dtype != np.float16:
        return value
    return derive.converted(value, np.float32)


def _reshaped(value: Array, output: Tensor) -> Array:
    return derive.rearranged(value, lambda x: x.reshape(output.shape))


def evaluate(node: Node, stored: Sequence[Array | None]) -> list[Array]:
    """Runs a node's NumPy reference, from stored inputs to stored outputs."""
    if not any(output.size for output in node.outputs):
        return [np.empty(output.shape, output.dtype) for output in node.outputs]
    if node.op == "DENSIFY":  # the reader has done it, and float16 is slow to widen and round
        return [np.asarray(stored[0], node.output.dtype).reshape(node.output.shape)]
    op, values = lookup(node), list(map(_widened, stored))
    with np.errstate(all="ignore"), forking.IN_BLAS:
        if op.reads is Reads.REAL:
            pairs = zip(node.inputs, values, strict=True)
            values = [numerics.decode(tensor, value) if tensor else None for tensor, value in pairs]
        results = op.reference(node, *values)
        results = results if isinstance(results, list) else [results]
        return [
            _reshaped(np.asarray(numerics.finish(node, result, position), output.dtype), output)
            for position, (output, result) in enumerate(zip(node.outputs, results, strict=True))
        ]
