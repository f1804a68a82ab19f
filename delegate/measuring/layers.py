"""Finds the first layer of a partition that differs from the stock kernels.

The partition runs again with every tensor as an output. Then each layer alone is given those
same values on the stock kernels, so rounding cannot pile up and hide or mimic a wrong layer.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from delegate import ops
from delegate.graph import Array, Graph, Node, Tensor
from delegate.graph.control import INTERNAL_OPS, Calling
from delegate.lowering import numerics
from delegate.lowering.float16.policy import Precision
from delegate.lowering.float16.sensitivity import sensitive_tensors
from delegate.measuring import interpreters
from delegate.measuring.comparison import SPREAD_FACTOR, as_real
from delegate.modelbuilder import ModelBuilder
from delegate.ops.linear.base import Weighted
from delegate.options import Options
from delegate.process import interrupts
from delegate.runtime.cache import Cache
from delegate.runtime.executors import Settings
from delegate.runtime.selection import Selector
from delegate.runtime.session import Session
from delegate.tflite.layouts import layout_of
from delegate.tflite.reader import SLICE_OFFSET_VERSION

FLOAT_STEP, FLOAT16_STEP = 2e-4, 4e-3  # as shares of a tensor's largest value
INT16_STEP = 8  # the stock kernels rescale such sums with a 16-bit multiplier
SMALLEST_SCALE = 1e-20  # below this the stock kernels' multiplier overflows
STOCK_MARGIN = 10  # a stock kernel that loses this many times the inputs' rounding is wrong

Values = Mapping[Tensor, Array]


@dataclass(frozen=True)
class Run:
    """One call of a partition."""

    nodes: Sequence[Node]
    inputs: Values
    outputs: Values


def first_wrong_layer(run: Run, unfused: Values, options: Options) -> str | None:
    """Describes the first layer that differs from the stock kernels, if there is one.

    `unfused` has every tensor of the run, as `on_delegate` computes them.
    """
    for node in run.nodes:
        if (steps := _steps_off(node, unfused, options)) > 1:
            return f"{node} is {steps:.3g} times as far from the stock kernels as rounding explains"
    return None


def first_wrong_stock_layer(run: Run, unfused: Values) -> Node | None:
    """A dynamic-range layer on which every stock kernel set misses the float weights' answer."""
    for node in filter(is_dynamic_range, run.nodes):
        losses, plausible = _stock_losses(node, unfused, FLOAT_STEP)
        if losses and min(losses) > plausible:
            return node
    return None


def is_dynamic_range(node: Node) -> bool:
    return isinstance(ops.lookup(node), Weighted) and _with_float_weights(node) is not node


def dynamic_range_layers(node: Node) -> list[Node]:
    """A node's dynamic-range layers: itself if it is one, or else those in its bodies."""
    inner = (x for body in node.bodies for each in body.nodes for x in dynamic_range_layers(each))
    return [node] if is_dynamic_range(node) else list(inner)


def on_delegate(
    nodes: Sequence[Node], known: Values, wanted: set[Tensor] | None, options: Options
) -> Values:
    """Runs nodes on the delegate, and gives the wanted results, or else all.

    `options` must force a device.
    """
    outputs = tuple(x for node in nodes for x in node.outputs if wanted is None or x in wanted)
    allowed = Precision(options.precision_loss_allowed, (), options.dynamic_quantization_allowed)
    precision = allowed.keeping(sensitive_tensors(nodes))
    settings = Settings(Cache(options), options.num_threads or 1, precision)
    session = Session(Graph(tuple(nodes), tuple(known), outputs), Selector(options), settings)
    results = [np.empty(tensor.shape, tensor.dtype) for tensor in outputs]
    with closing(session):
        session.prepare([tensor.shape for tensor in known], list(known.values()))
        session.run(list(known.values()), results, may_compile=True)
    return dict(zip(outputs, results, strict=True))


def _steps_off(node: Node, values: Values, options: Options) -> float:
    """How far a node's results are from the right ones, where 1 is all that rounding explains."""
    step = FLOAT16_STEP if options.precision_loss_allowed else FLOAT_STEP
    rewritten = isinstance(node.params, Calling) or node.op in INTERNAL_OPS
    steps = (_steps_from_reference if rewritten else _steps_from_stock)(node, values, step)
    if steps <= 1 or not (options.dynamic_quantization_allowed and dynamic_range_layers(node)):
        return steps
    if is_dynamic_range(node):
        return steps / max(SPREAD_FACTOR * _input_rounding(node, values, step), 1)
    # Rounding piles up from turn to turn. So a loop is judged in float, and each layer alone.
    given: Values = {x: values[x] for x in node.present_inputs if x.data is None}
    jobs = [(node, given, replace(options, dynamic_quantization_allowed=False))]
    jobs += [(layer, _seeded_inputs(layer), options) for layer in dynamic_range_layers(node)]
    return max(
        _steps_off(each, {**inputs, **on_delegate([each], inputs, None, own)}, own)
        for each, inputs, own in jobs
    )


def _seeded_inputs(node: Node) -> Values:
    tensors = [x for x in node.present_inputs if x.data is None]
    details = [{"dtype": x.dtype, "shape": x.shape} for x in tensors]
    return dict(zip(tensors, interpreters.seeded_inputs(details), strict=True))


def _steps_from_reference(node: Node, values: Values, step: float) -> float:
    """A node's steps from its NumPy reference, for a node that no file could hold as it is."""
    pairs = zip(node.outputs, ops.evaluate(node, node.values(values)), strict=True)
    return max(_steps(tensor, values[tensor], want, step) for tensor, want in pairs)


def _stock_answers(node: Node, values: Values) -> Iterator[Values]:
    """Yields a node's results from each stock kernel set that has the op."""
    content, inputs, outputs = _as_model(node)
    for xnnpack in (False, True):
        answers = None
        with interrupts.suppress(RuntimeError, ValueError):
            stock = interpreters.load(content, xnnpack=xnnpack)
            answers = interpreters.infer(stock, [values[tensor] for tensor in inputs])
        if answers is not None:
            yield dict(zip(outputs, answers, strict=True))


def _steps_from_stock(node: Node, values: Values, step: float) -> float:
    """A node's steps from the nearer stock kernel set, or zero if neither has the op."""
    gaps = []
    for answers in _stock_answers(_with_float_weights(node), values):
        gaps.append(max(_steps(each, values[each], want, step) for each, want in answers.items()))
        if gaps[-1] <= 1:
            break
    return min(gaps, default=0.0)


def _input_rounding(node: Node, values: Values, step: float) -> float:
    """How many steps a dynamic-range layer may lose by quantizing its inputs.

    It is what the stock kernels lose, unless they are wrong: that must not excuse ours.
    """
    losses, plausible = _stock_losses(node, values, step)
    return max((x for x in losses if x <= plausible), default=plausible / STOCK_MARGIN)


def _stock_losses(node: Node, values: Values, step: float) -> tuple[list[float], float]:
    """Each kernel set's steps from the float weights' answer, and the most that is rounding."""
    (truth,) = ops.evaluate(node, node.values(values))
    coarse = {x: _rounded(values[x]) for x in node.present_inputs if x.data is None}
    (rounded,) = ops.evaluate(node, node.values(coarse))
    answers = [rounded, *(each[node.output] for each in _stock_answers(node, values))]
    expected, *losses = (_steps(node.output, each, truth, step) for each in answers)
    return losses, STOCK_MARGIN * max(expected, 1)


def _rounded(real: Array) -> Array:
    """Rounds values in the coarsest way that a kernel would.

    That is to 8 bits, with one scale and no zero point.
    """
    scale = np.abs(real[np.isfinite(real)]).max(initial=0) / 127
    return np.round(real / scale) * scale if scale else real


def _steps(tensor: Tensor, got: Array, want: Array, step: float) -> float:
    quantization = numerics.quantization_of(tensor)
    if quantization and quantization.scales[0] < SMALLEST_SCALE:
        return 0.0
    if got.shape != want.shape:
        return math.inf
    got, want = as_real(got), as_real(want)
    finite = np.isfinite(want)
    gap = np.abs(got[finite].astype(np.float64) - want[finite]).max(initial=0)
    if want.dtype.kind == "f":
        step = max(step, FLOAT16_STEP) if want.dtype == np.float16 else step
        gap /= step * max(np.abs(want[finite]).max(initial=0), 1e-6)
    elif gap and not quantization:
        return math.inf
    elif want.dtype == np.int16:
        gap /= INT16_STEP
    return float(gap) if np.isfinite(gap) else math.inf


def _with_float_weights(node: Node) -> Node:
    """The node with its dynamic-range weights as floats, which gives its true answer."""
    op = ops.lookup(node)
    if node.output.dtype != "float32" or not (isinstance(op, Weighted) or op.signature.state):
        return node
    packed = [x for x in node.present_inputs if x.data is not None and numerics.quantization_of(x)]
    real = {x: np.asarray(numerics.decode(x, x.data), np.float32) for x in packed}
    return node.reading({tensor: Tensor.constant(data) for tensor, data in real.items()})


def _as_model(node: Node) -> tuple[bytes, list[Tensor], list[Tensor]]:
    """A model of the node, its inputs and its outputs. Its state starts from zero."""
    model, copies = ModelBuilder(), dict[Tensor, Tensor]()
    stateful = bool(ops.lookup(node).signature.state)

    def copy(tensor: Tensor) -> Tensor:
        if tensor not in copies:
            index, variable = len(model.tensors), stateful and tensor.is_variable
            copies[tensor] = replace(
                tensor, index=index, is_variable=variable, has_unknown_size=False
            )
            model.tensors.append(copies[tensor])
        return copies[tensor]

    given = dict.fromkeys(node.present_inputs)
    inputs = [each for each in given if each.data is None and not copy(each).is_variable]
    outputs = [each for each in node.outputs if not (stateful and each.is_variable)]
    fields = dict(layout.fields_of(node)) if (layout := layout_of(node.op)) else {}
    if fields.get("offset"):
        fields["version"] = SLICE_OFFSET_VERSION
    fields["intermediates"] = list(map(copy, node.intermediates))
    model.inputs, model.outputs = list(map(copy, inputs)), list(map(copy, outputs))
    model.add(node.op, [x and copy(x) for x in node.inputs], model.outputs, **fields)
    return model.build(), inputs, outputs
