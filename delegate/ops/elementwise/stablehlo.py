"""StableHLO's elementwise ops. They compute on stored elements, and narrow integers wrap around."""

import operator

from delegate.codegen import maths
from delegate.codegen.maths import Number
from delegate.errors import require
from delegate.graph import Node, Shape
from delegate.lowering import numerics
from delegate.ops.base import MOVED, Reads, Signature, register
from delegate.ops.combiners import COMBINERS, Combine
from delegate.ops.elementwise.base import Elementwise
from delegate.symbolic import same_shape

FUNCTIONS: dict[str, Combine] = {
    **COMBINERS,
    "STABLEHLO_AND": operator.and_,
    "STABLEHLO_SHIFT_LEFT": maths.shift_left,
}


@register("STABLEHLO_ADD", "STABLEHLO_MULTIPLY", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM")
class Binary(Elementwise):
    signature = Signature(MOVED, (2, 2), asymmetric_int16=True)
    reads = Reads.STORED

    def shapes(self, node: Node) -> list[Shape]:
        first, second = (each.shape for each in node.present_inputs)
        require(same_shape(first, second), "its inputs must have one shape")
        return [first]

    def formula(self, node: Node, *operands: Number) -> Number:
        return numerics.wrapped(FUNCTIONS[node.op](*operands), node.output.dtype)


@register("STABLEHLO_AND")
class And(Binary):
    signature = Signature(
        ("int8", "uint8", "int16", "int32", "int64", "bool"), (2, 2), asymmetric_int16=True
    )


@register("STABLEHLO_SHIFT_LEFT")
class ShiftLeft(Binary):
    signature = Signature(("int8", "int16", "int32"), (2, 2), asymmetric_int16=True)
