"""How each op keeps the padding out of its true results. An op with no rule must not vary."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from delegate import ops
from delegate.compiler.capacity.lengths import Actual
from delegate.compiler.capacity.padder import Padder, ValidPart
from delegate.compiler.capacity.views import PaddedView, add_strided
from delegate.compiler.capacity.windows import add_padding, add_window
from delegate.errors import require
from delegate.graph import Array, Node, Tensor
from delegate.graph.params import AxisParams, MatmulParams, SoftmaxParams
from delegate.graph.walk import Walk
from delegate.lowering import numerics
from delegate.ops.elementwise.arithmetic import Division
from delegate.ops.movement.base import Strided
from delegate.ops.movement.gathering import Gather
from delegate.ops.reduction.reduce import reduced_axes

Rule = Callable[[Padder, Node], None]


def add_node(padder: Padder, node: Node) -> None:
    op = ops.lookup(node)
    if not any(output.size for output in node.outputs):  # as they are for every shape that fits
        padder.add(node)
        return
    if isinstance(op, Strided):
        add_strided(padder, node, op)
        return
    rule = _elementwise if isinstance(op, ops.Elementwise) else RULES.get(node.op, _fixed)
    if node.op not in CHECK_THEIR_OWN_STATICS:
        for tensor in filter(None, map(node.optional, op.signature.static)):
            _require(node, not padder.axes(tensor) and padder.keeps_its_values(tensor))
    rule(padder, node)


def _require(node: Node, holds: Any) -> None:
    require(holds, f"{node} cannot vary in that way")


def _along(axes: Iterable[int], padder: Padder, node: Node) -> None:
    """Pads an op that mixes its inputs along all but those axes, so that only they may vary."""
    tensors = (*node.present_inputs, *node.outputs)
    _require(node, all(padder.axes(each) <= set(axes) for each in tensors))
    padder.add(node)


def _fixed(padder: Padder, node: Node) -> None:
    constants = (each for each in node.present_inputs if each.data is not None)
    _require(node, all(map(padder.keeps_its_values, constants)))
    _along((), padder, node)


def _by_rows(padder: Padder, node: Node) -> None:
    _along(range(node.input(0).rank - 1), padder, node)


def _check_broadcast(padder: Padder, node: Node, trailing: int = 0) -> None:
    """Refuses a broadcast that depends on the shapes.

    An axis that is 1 only for some shapes would have to be repeated.
    """
    wanted = padder.lengths[node.output][::-1][trailing:]
    for tensor in node.present_inputs:
        own = zip(
            tensor.shape[::-1][trailing:],
            padder.lengths[tensor][::-1][trailing:],
            wanted,
            strict=False,
        )
        _require(node, all(extent == 1 or number == other for extent, number, other in own))


def _elementwise(padder: Padder, node: Node) -> None:
    _check_broadcast(padder, node)
    op, inputs = ops.lookup(node), {}
    if isinstance(op, Division) and op.rejects_zero(node):
        inputs[1] = padder.masked(node, node.input(1), range(node.input(1).rank), 1)
    padder.add(node, inputs)


def _dense(padder: Padder, node: Node) -> None:
    source, weights, *_ = node.present_inputs
    _require(node, not padder.axes(weights))
    lengths = (*padder.lengths[node.output][:-1], None)
    rows = padder.tensor(source, lengths, shape=(*node.output.shape[:-1], weights.shape[1]))
    view = PaddedView(padder, source, rows, lambda actual: Walk.dense(actual.shape(rows)))
    same = (rows.shape, lengths) == (source.shape, padder.lengths[source])
    if not (in_place := same or padder.always(view.keeps_corner)):
        view.add_as_gather(node)
    padder.add(node, {0: source if in_place else rows})


def _matmul(padder: Padder, node: Node) -> None:
    _check_broadcast(padder, node, trailing=2)
    params, (left, right) = node.params_as(MatmulParams), node.present_inputs
    depths = (left, left.rank - 1 - params.adj_x), (right, right.rank - 2 + params.adj_y)
    masked = (padder.masked(node, x, [axis], numerics.zero_of(x)) for x, axis in depths)
    padder.add(node, dict(enumerate(masked)))


def _softmax(padder: Padder, node: Node) -> None:
    source, last = node.input(0), node.output.rank - 1
    if last in (axes := padder.axes(source)):
        beta = node.params_as(SoftmaxParams).beta if node.op == "SOFTMAX" else 1
        _require(node, source.dtype.startswith("float") and beta > 0)
        source = padder.masked(node, source, [last], -math.inf)
        if node.op == "SOFTMAX":
            padder.zeroed.add(node.output)
        padder.set_valid_part(node.output, ValidPart(min(axes)) if len(axes) > 1 else None)
    padder.add(node, {0: source})


def _identity(op: str, tensor: Tensor) -> Any:
    """The stored element that changes no result."""
    if op in ("SUM", "MEAN", "CUMSUM", "REDUCE_ANY"):
        return numerics.zero_of(tensor)
    if op in ("REDUCE_PROD", "REDUCE_ALL"):
        return 1
    return numerics.stored_limits(tensor)[op.endswith("MIN")]


def _reduction(padder: Padder, node: Node) -> None:
    source = node.input(0)
    axes = padder.axes(source) & reduced_axes(node)
    _require(node, not (axes and node.op == "REDUCE_PROD" and numerics.quantization_of(source)))
    if axes and node.op == "MEAN":
        _mean(padder, node, axes)
    else:
        padder.add(node, {0: padder.masked(node, source, axes, _identity(node.op, source))})


def _mean(padder: Padder, node: Node, axes: set[int]) -> None:
    """Pads a mean as the mean over the whole bucket, times a factor."""
    source = node.input(0)

    def factor(actual: Actual) -> Array:
        return np.array(math.prod(source.shape[x] / actual.shape(source)[x] for x in axes), "f")

    real = partial(padder.tensor, dtype="float32", quantization=None)
    quantized = numerics.quantization_of(source)
    floats = padder.insert(node, "DEQUANTIZE", [source], real(source)) if quantized else source
    masked = padder.masked(node, floats, axes, 0)
    mean = padder.insert(node, "MEAN", [masked, node.input(1)], real(node.output), node.params)
    scaled = real(node.output) if quantized else node.output
    padder.insert(node, "MUL", [mean, padder.feed((), "float32", factor)], scaled)
    if quantized:
        padder.insert(node, "QUANTIZE", [scaled], node.output)


def _concatenation(padder: Padder, node: Node) -> None:
    axis, parts = node.params_as(AxisParams).axis % node.output.rank, node.present_inputs
    if not any(axis in padder.axes(part) for part in parts[:-1]):
        padder.add(node)
        return
    starts = np.cumsum([0, *(part.shape[axis] for part in parts)])

    def table(actual: Actual) -> Array:
        runs = (at + np.arange(actual.shape(x)[axis]) for at, x in zip(starts, parts, strict=False))
        return np.resize(np.concatenate(list(runs)), starts[-1])

    padder.set_valid_part(joined := padder.tensor(node.output), None)
    padder.add(replace(node, outputs=(joined,)))
    padder.gather(node, joined, axis, table, node.output)


def _gather(padder: Padder, node: Node) -> None:
    op = ops.lookup(node)
    (position,) = op.signature.indices
    indices, source = node.input(position), node.input(1 - position)
    axis = op.axes(node)[1] if isinstance(op, Gather) else 0

    def in_range(actual: Actual) -> bool:
        known = actual.tensors[indices].data
        return known is not None and known.max() < actual.shape(source)[axis]

    # An index into the padding would go unreported.
    _require(node, axis not in padder.axes(source) or padder.always(in_range))
    padder.add(node, {position: padder.masked(node, indices, range(indices.rank), 0)})


def _fft(padder: Padder, node: Node) -> None:
    source = node.input(0)
    _require(node, padder.axes(source) <= set(range(source.rank - 2)))
    padder.add(node, skips=False)  # its stages pass through scratch


def _by_batch(padder: Padder, node: Node) -> None:
    _along([0], padder, node)


def _for(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


RULES = {
    **_for("PACK SELECT ONE_HOT REAL IMAG COMPLEX_ABS", Padder.add),
    **_for("L2_NORMALIZATION LOCAL_RESPONSE_NORMALIZATION TOPK_V2", _by_rows),
    **_for("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", _by_batch),
    **_for("CONV_3D TRANSPOSE_CONV Convolution2DTransposeBias", _by_batch),
    **_for("FULLY_CONNECTED", _dense),
    **_for("BATCH_MATMUL", _matmul),
    **_for("SOFTMAX LOG_SOFTMAX", _softmax),
    **_for("SUM MEAN REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL", _reduction),
    **_for("ARG_MAX ARG_MIN CUMSUM", _reduction),
    **_for("CONCATENATION", _concatenation),
    **_for("GATHER EMBEDDING_LOOKUP", _gather),
    **_for("RFFT2D", _fft),
    **_for("PAD PADV2 MIRROR_PAD", add_padding),
    **_for("CONV_2D DEPTHWISE_CONV_2D MAX_POOL_2D AVERAGE_POOL_2D L2_POOL_2D", add_window),
}
CHECK_THEIR_OWN_STATICS = "PAD", "PADV2", "MIRROR_PAD", "TRANSPOSE_CONV"
