"""Finds the first layer that is right alone, and wrong when it is fused with others.

A fused run rounds a little differently. Each quantized layer magnifies that as it rounds
to 8 bits, and a top-k turns it into another order, so right answers can end far apart.
"""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from delegate import ops
from delegate.graph import Array, Node, Tensor
from delegate.lowering import numerics
from delegate.measuring.comparison import QUANTIZED_TOLERANCE, SPREAD_FACTOR, difference
from delegate.measuring.layers import FLOAT_STEP, Run, Values, dynamic_range_layers, on_delegate
from delegate.ops.linear.base import Weighted
from delegate.options import Options

FUSED_FLOAT16_TOLERANCE = 0.15  # rounding alone moves some networks by half of this
TIES = 0.1  # the share of a quantized tensor's values that may be ties, which round either way
# The ops that choose by rank, where the least difference can change the choice.
RANKING_OPS = frozenset(
    """ARG_MAX ARG_MIN NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 STABLEHLO_SORT TOPK_V2
    TFLite_Detection_PostProcess""".split()
)

IsWrong = Callable[[Tensor, Array], bool]


def first_wrong_fusion(run: Run, unfused: Values, options: Options) -> str | None:
    """Describes the first layer that is wrong only when it is fused, if there is one.

    `unfused` has every tensor, from a run whose layers are each known to be right.
    """
    is_quantized = any(map(_is_quantized, run.nodes))
    tolerance = QUANTIZED_TOLERANCE if is_quantized else 5 * FLOAT_STEP
    tolerance = FUSED_FLOAT16_TOLERANCE if options.precision_loss_allowed else tolerance

    def differs(tensor: Tensor, got: Array) -> bool:
        return tensor in unfused and _gap(tensor, got, unfused[tensor]) > tolerance

    if not any(differs(*pair) for pair in run.outputs.items()):
        return None
    node = _wrong_in_stretches(run, unfused, differs, options)
    node = node or _wrong_before_ranking(run, unfused, differs, options)
    if node is None:
        return None
    return f"{node} is right alone, and differs when it runs fused with the layers before it"


def _wrong_in_stretches(
    run: Run, unfused: Values, differs: IsWrong, options: Options
) -> Node | None:
    """Looks for a wrong node in the stretches between the layers that magnify rounding.

    Each layer that magnifies rounding reads the unfused run's values, so that none piles up.
    """
    made = {tensor for node in run.nodes for tensor in node.outputs if not tensor.is_variable}
    stand_ins, nodes, magnifying = dict[Tensor, Tensor](), [], _magnifying(run.nodes)
    for node in run.nodes:
        cut = [x for x in node.present_inputs if x in made] if node in magnifying else []
        nodes.append(node.reading({x: stand_ins.setdefault(x, replace(x, index=-1)) for x in cut}))
    if not stand_ins:
        return None
    inputs = {**run.inputs, **{copy: unfused[tensor] for tensor, copy in stand_ins.items()}}
    outputs = on_delegate(nodes, inputs, {*run.outputs, *stand_ins}, options)
    return _first_wrong(Run(nodes, inputs, outputs), differs, options)


def _magnifying(nodes: Sequence[Node]) -> set[Node]:
    """The nodes that magnify the rounding of their inputs.

    A padding or a depthwise layer counts in its reader's place, so that the two still fuse.
    """
    found, joined = set(), set[Tensor]()
    for node in nodes:
        is_joined = all(x in joined for x in node.present_inputs if x.data is None)
        leads = node.op in ("PAD", "DEPTHWISE_CONV_2D")
        if node.op in RANKING_OPS or ((leads or _sums_quantized(node)) and not is_joined):
            found.add(node)
        if leads or (is_joined and isinstance(ops.lookup(node), ops.Elementwise)):
            joined.update(node.outputs)
    return found


def _wrong_before_ranking(
    run: Run, unfused: Values, differs: IsWrong, options: Options
) -> Node | None:
    """Judges the nodes that no ranking feeds, in one piece as they really ran."""
    ranked, nodes = set[Tensor](), []
    for node in run.nodes:
        if node.op in RANKING_OPS or not ranked.isdisjoint(node.present_inputs):
            ranked.update(node.outputs)
        else:
            nodes.append(node)
    read = {x for node in run.nodes if ranked & {*node.outputs} for x in node.present_inputs}
    wanted = {x for node in nodes for x in node.outputs if x in read and x not in run.outputs}
    outputs = {x: value for x, value in run.outputs.items() if x not in ranked}
    if wanted:
        outputs = {**on_delegate(nodes, run.inputs, wanted | {*outputs}, options), **outputs}
    head = Run(nodes, run.inputs, outputs)
    if any(map(_is_quantized, nodes)):
        return _first_wrong(head, _against_references(head, unfused, differs), options)
    return _first_wrong(head, differs, options)


def _against_references(run: Run, unfused: Values, differs: IsWrong) -> IsWrong:
    """A test of whether a tensor is wrong, which allows for the rounding that has piled up.

    A tensor may be a few times as far from another right answer as the unfused run has come. That
    answer has dynamic-range weights as floats, and some quantized values a step away.
    """
    truth, allowed, widest = dict(run.inputs), dict[Tensor, float](), 0.0
    random = np.random.default_rng(0)
    for node in run.nodes:
        truth.update(zip(node.outputs, ops.evaluate(node, node.values(truth)), strict=True))
        for tensor in node.outputs:
            if numerics.quantization_of(tensor):
                truth[tensor] = _dithered(truth[tensor], random)
            # A small tensor is one draw of the noise, which may be a lucky one.
            noise = max(_gap(tensor, unfused[tensor], truth[tensor]), widest)
            allowed[tensor] = SPREAD_FACTOR * noise
            widest = noise if _sums_quantized(node) else widest
    return lambda x, got: differs(x, got) and _gap(x, got, truth[x]) > allowed.get(x, 0)


def _dithered(stored: Array, random: np.random.Generator) -> Array:
    steps = random.choice([-1, 0, 1], stored.shape, p=[TIES / 2, 1 - TIES, TIES / 2])
    limits = np.iinfo(stored.dtype)
    return np.clip(stored + steps, limits.min, limits.max).astype(stored.dtype)


def _first_wrong(run: Run, is_wrong: IsWrong, options: Options) -> Node | None:
    """The node at which a run that stops there first has a wrong result."""

    def is_wrong_up_to(last: int) -> bool:
        later = {tensor for node in run.nodes[last + 1 :] for tensor in node.present_inputs}
        got = on_delegate(run.nodes[: last + 1], run.inputs, later | {*run.outputs}, options)
        return any(is_wrong(*pair) for pair in got.items())

    if not (run.nodes and any(is_wrong(*pair) for pair in run.outputs.items())):
        return None
    return run.nodes[bisect.bisect_left(range(len(run.nodes) - 1), True, key=is_wrong_up_to)]


def _is_quantized(node: Node) -> bool:
    return any(map(numerics.quantization_of, node.outputs)) or bool(dynamic_range_layers(node))


def _sums_quantized(node: Node) -> bool:
    is_weighted = isinstance(ops.lookup(node), Weighted)
    return _is_quantized(node) if is_weighted else bool(dynamic_range_layers(node))


def _gap(tensor: Tensor, got: Array, want: Array) -> float:
    return difference(got, want, bool(numerics.quantization_of(tensor)), numerics.zero_of(tensor))
