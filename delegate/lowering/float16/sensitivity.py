"""Finds the tensors whose rounding to float16 a later op would magnify.

No range check can see that at run time: 4,001 fits float16, but is stored as 4,000, which has
another sine. So each such op's sensitivity is passed back through the graph, until a node makes it
harmless.
"""

from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum

from delegate.graph import Node

LEARNED_BIAS = 2.0**-7  # a smaller one may be there just to avoid zero
CANCELLING_BIAS = 64  # such a one takes most of a sum away, and leaves all of its error
ROUNDED = ("float32", "complex64")  # a spectrum is never halved, but passes its sensitivity on


class Sensitivity(IntEnum):
    """How an op magnifies the rounding of its inputs. A higher level reaches further back."""

    NOTHING = 0
    RANGE = 1  # it scales tiny values up, which float16 flushes. Weights may still be halved.
    STEP = 2  # its result jumps, often at values that should be exact
    LOGARITHM = 3  # the least of its inputs counts as much as the greatest
    ANGLE = 4  # it wraps around, so only the last digits count
    ORDER = 5  # among many scores some are all but equal, and any rounding would swap them


_OPS_BY_SENSITIVITY = {
    Sensitivity.RANGE: "ATAN2 DIV L2_NORMALIZATION LOCAL_RESPONSE_NORMALIZATION POW RSQRT",
    Sensitivity.STEP: "BITCAST BUCKETIZE CAST CEIL FAKE_QUANT FLOOR FLOOR_DIV ROUND SIGN "
    "EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL",
    Sensitivity.LOGARITHM: "LOG Mfcc",
    Sensitivity.ANGLE: "COS FLOOR_MOD SIN",
    Sensitivity.ORDER: "NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 TOPK_V2",
}
SENSITIVITIES = {op: level for level, names in _OPS_BY_SENSITIVITY.items() for op in names.split()}
EXPONENTIALS = ("EXP", "LOGISTIC", "SOFTMAX")  # a logarithm only undoes them
BIAS_INPUTS = {"CONV_2D": 2, "CONV_3D": 2, "DEPTHWISE_CONV_2D": 2, "FULLY_CONNECTED": 2}
BIAS_INPUTS |= {"TRANSPOSE_CONV": 3, "Convolution2DTransposeBias": 2}


def sensitive_tensors(nodes: Sequence[Node]) -> frozenset[int]:
    """The indices of the tensors that must stay in float32.

    It takes a whole subgraph, as the op that is sensitive to a tensor may be in no partition.
    """
    sensitivities: dict[int, Sensitivity] = defaultdict(lambda: Sensitivity.NOTHING)
    for node in reversed(nodes):
        later = max(
            (sensitivities[each.index] for each in node.outputs), default=Sensitivity.NOTHING
        )
        level = max(
            _own_sensitivity(node), later if later > _absorbed_by(node) else Sensitivity.NOTHING
        )
        for tensor in node.present_inputs:
            if tensor.dtype in ROUNDED and (tensor.data is None or level > Sensitivity.RANGE):
                sensitivities[tensor.index] = max(sensitivities[tensor.index], level)
    return frozenset(index for index, level in sensitivities.items() if level)


def _own_sensitivity(node: Node) -> Sensitivity:
    second = node.optional(1)
    constant = second.data if second else None
    if constant is not None and (node.op == "DIV" or (node.op == "POW" and (constant >= 1).all())):
        return Sensitivity.NOTHING
    if _largest_bias(node) >= CANCELLING_BIAS:
        return Sensitivity.STEP
    return SENSITIVITIES.get(node.op, Sensitivity.NOTHING)


def _absorbed_by(node: Node) -> Sensitivity:
    """The highest sensitivity of the node's output that its inputs do not share."""
    if node.op in EXPONENTIALS:
        return Sensitivity.LOGARITHM
    # A learned layer's results are never exact, and its bias drowns tiny values.
    return Sensitivity.STEP if _largest_bias(node) >= LEARNED_BIAS else Sensitivity.NOTHING


def _largest_bias(node: Node) -> float:
    bias = node.optional(BIAS_INPUTS[node.op]) if node.op in BIAS_INPUTS else None
    if bias is None or bias.data is None or bias.data.dtype.kind != "f":
        return 0
    return float(abs(bias.data).max(initial=0))
