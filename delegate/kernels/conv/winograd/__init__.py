"""Winograd's 3x3 convolution, which gets a square of outputs from fewer multiplications.

Each square of inputs and each filter become the values of polynomials at a few points. A GEMM for
each point multiplies those and sums over the channels, and the outputs are interpolated from that.
`Fallback` then recomputes any square whose inputs do not suit this.
"""

import math
from collections.abc import Sequence

import numpy as np

from delegate.kernels.conv.winograd.fallback import Fallback, can_fall_back
from delegate.kernels.conv.winograd.stages import lower_stages
from delegate.kernels.conv.winograd.transforms import TAPS, TRANSFORMS, Transform, squares_of
from delegate.kernels.operands import Operands
from delegate.kernels.window import WindowAxis
from delegate.lowering.context import Lowering
from delegate.sizes import ceil_div
from delegate.symbolic import typical

# Costs, where a multiply-add is 1: of transforming an element in a thread's own cache and through
# memory, and of fetching a weight from memory.
TRANSFORM_COST, UNCACHED_TRANSFORM_COST, FETCH_COST = 8, 32, 8
INNER_PRODUCT_COST = 2  # of a multiply-add whose input is not shared by a vector of columns
LEAST_GAIN = 1.2
# In bytes, of a layer's weights as they are transformed. Past the first, it must gain much more.
MODEST_GROWTH, MOST_GROWTH, GROWTH_PENALTY = 6 << 20, 8 << 20, 1.4


def best_transform(
    lowering: Lowering, operands: Operands, axes: Sequence[WindowAxis], epilogue_bindings: int
) -> Transform | None:
    """Chooses the cheapest transform for a convolution, if any repays its cost.

    It gives None if the plain convolution is about as fast, or is another kind. `epilogue_bindings`
    counts the buffers that the epilogue binds besides its tensors.
    """
    source, weights, schedule = operands.source, operands.weights, lowering.schedule
    if lowering.precision.float16 and not schedule.has_own_cache:
        return None  # a whole image of float32 squares would undo what float16 saves
    if not (
        [(axis.taps, axis.stride, axis.dilation) for axis in axes] == [(TAPS, 1, 1)] * 2
        and source.dtype == weights.dtype == "float32"
        and weights.data is not None
        and weights.shape[-1] == source.shape[-1]
        and source.size
        and can_fall_back(lowering, axes, epilogue_bindings)
    ):
        return None
    columns, depth = weights.shape[0], weights.shape[-1]
    wide, deep = (ceil_div(each, schedule.lanes) * schedule.lanes for each in (columns, depth))
    per_element = TRANSFORM_COST if schedule.has_own_cache else UNCACHED_TRANSFORM_COST

    def growth(transform: Transform) -> int:
        return 4 * (transform.points**2 - TAPS**2) * depth * columns

    def cost(transform: Transform) -> float:
        squares = typical(math.prod(squares_of(operands, axes, transform)))
        products = (squares + FETCH_COST) * depth * wide
        penalty = GROWTH_PENALTY if growth(transform) > MODEST_GROWTH else 1
        return transform.points**2 * (products + squares * (deep + wide) * per_element) * penalty

    per_tap = depth * wide
    if not schedule.lockstep:  # with few columns, a processor's vectors run along the depth
        per_tap = min(per_tap, INNER_PRODUCT_COST * deep * columns)
    plain = TAPS**2 * (typical(operands.output.size) // columns + FETCH_COST) * per_tap
    small = [x for x in TRANSFORMS if growth(x) <= MOST_GROWTH]
    best = min((x for x in small if cost(x) * LEAST_GAIN < plain), key=cost, default=None)
    # The transform of an infinite weight is NaN, where the plain sum is infinite.
    return best if best and np.isfinite(weights.data).all() else None


def lower_winograd(
    lowering: Lowering, operands: Operands, axes: Sequence[WindowAxis], how: Transform
) -> None:
    lower_stages(lowering, operands, axes, how)
    Fallback(lowering, operands, axes, how.outputs).lower()
    lowering.remark = f"Winograd {how.outputs}x{how.outputs}, {lowering.remark}"
