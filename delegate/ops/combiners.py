"""The StableHLO ops by which a scatter or a window combines two elements."""

import operator
from collections.abc import Callable

from delegate.codegen import maths
from delegate.codegen.maths import Number

Combine = Callable[[Number, Number], Number]

COMBINERS: dict[str, Combine] = {
    "STABLEHLO_ADD": operator.add,
    "STABLEHLO_MULTIPLY": operator.mul,
    "STABLEHLO_MAXIMUM": maths.maximum,
    "STABLEHLO_MINIMUM": maths.minimum,
}
