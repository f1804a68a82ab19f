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

ALGORITHMS = AcrossQueries, InRegisters, Cooperative, AlongDepth  # the first that suits is taken


def lower_attention(lowering: Lowering, node: Node) -> None:
    params = node.params_as(AttentionParams)
    algorithm = next(each for each in ALGORITHMS if each.suits(lowering.target, params))
    algorithm(lowering, node).lower()
