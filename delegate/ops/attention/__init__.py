"""Attention in one pass over the keys, with a running maximum, so that no scores are stored."""

from delegate.graph import Node
from delegate.graph.fused import ATTENTION, AttentionParams
from delegate.lowering.context import Lowering
from delegate.ops.attention.across_queries import AcrossQueries
from delegate.ops.attention.along_depth import AlongDepth
from delegate.ops.attention.in_registers import InRegisters
from delegate.ops.attention.in_teams import InTeams
from delegate.ops.base import FUSED, FusedOp
from delegate.targets.target import Target

ALGORITHMS = AcrossQueries, InRegisters, InTeams, AlongDepth  # the first that suits is taken
FEWEST_KEYS, NARROWEST = 16, 4


def can_attend(target: Target, params: AttentionParams) -> bool:
    _, _, keys, *depths = params.sizes
    large = keys >= FEWEST_KEYS and min(depths) >= NARROWEST
    return large and any(each.suits(target, params) for each in ALGORITHMS)


class Attention(FusedOp):
    def lower(self, node: Node, lowering: Lowering) -> None:
        params = node.params_as(AttentionParams)
        algorithm = next(each for each in ALGORITHMS if each.suits(lowering.target, params))
        algorithm(lowering, node).lower()


FUSED[ATTENTION] = Attention()
