"""Flash attention: one pass over the keys with an online softmax, so that no scores are stored.

The online softmax keeps each query's running maximum, its *peak*, and rescales the sums so far
whenever that rises.
"""

from delegate.graph import Node
from delegate.graph.fused import AttentionParams
from delegate.kernels.attention.across_queries import AcrossQueries
from delegate.kernels.attention.along_depth import AlongDepth
from delegate.kernels.attention.cooperative import Cooperative
from delegate.kernels.attention.in_registers import InRegisters
from delegate.lowering.context import Lowering
from delegate.symbolic import assume_at_least

ALGORITHMS = AcrossQueries, InRegisters, Cooperative, AlongDepth  # the first that suits is taken


def lower_attention(lowering: Lowering, node: Node) -> None:
    params, target = node.params_as(AttentionParams), lowering.target
    *preferred, last = (each for each in ALGORITHMS if each.suits(target, params))
    filled = (x for x in preferred if assume_at_least(params.sizes[1], x.fewest_rows(target)))
    next(filled, last)(lowering, node).lower()
