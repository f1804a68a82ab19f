"""The kernels of a filter over time, whose state is each filter's recent results, oldest first."""

from collections.abc import Callable, Sequence

from delegate.codegen import maths
from delegate.codegen.index import Index, block_start
from delegate.codegen.maths import Number
from delegate.codegen.permutations import across_lanes
from delegate.codegen.values import Value, lane_numbers, literal, stack
from delegate.graph import Tensor
from delegate.kernels.recurrent.step import joined
from delegate.kernels.reduce.rows import along_row
from delegate.lowering.context import Lowering
from delegate.lowering.fixed_point import wrapping_multiply_add
from delegate.lowering.storage import STORAGE
from delegate.sizes import ceil_div, power_of_two_within
from delegate.symbolic import gcd

Convert = Callable[[Number], Number]  # from a sum to what is stored


def shift_state(
    lowering: Lowering, old: Tensor, memory: int, sums: Tensor, to_state: Convert
) -> Tensor:
    """Gives the state less its oldest results, and with the latest. A thread has whole filters."""
    shifted, count = (
        lowering.scratch(old.shape, sums.dtype),
        gcd(lowering.schedule.lanes, sums.size),
    )
    with lowering.kernel() as k, k.grid(sums.size // count) as (block,):
        first = block * (count * memory)
        if memory > 1:
            for at, lanes, _, _ in along_row(k, count * memory - 1):
                k.write(shifted, first + at, k.load(old, first + at + 1, lanes))
        latest = to_state(k.load(sums, block * count, count))
        for lane in range(count):
            k.write(shifted, first + (lane + 1) * memory - 1, latest.part(lane))
    return shifted


def filter_over_time(
    lowering: Lowering,
    state: Tensor,
    times: Tensor,
    bias: Tensor | None,
    outputs: Sequence[Tensor],
    to_output: Convert,
) -> None:
    """Writes two outputs: each unit's result, and the state.

    A unit's filters lie together, so its result is one dot product.
    """
    output, new_state = outputs
    batch, units = output.shape
    length, most = times.size // units, lowering.schedule.lanes
    count, lanes = (min(most, power_of_two_within(each)) for each in (units, length))
    whole, rest = divmod(length, lanes)
    add = maths.multiply_add if times.dtype == "float32" else wrapping_multiply_add
    # As one tensor they need one buffer, even if they arrive at run time.
    weights = joined(lowering, [times, bias] if bias else [times])
    assert weights
    with lowering.kernel() as k, k.grid(batch, ceil_div(units, count)) as (member, block):
        first, zero = block_start(block, count, units), literal(0, STORAGE[times.dtype].arithmetic)

        def added(unit: int, at: Index, total: Value) -> Value:
            at += (first + unit) * length
            values = k.load(state, member * times.size + at, lanes)
            k.write(new_state, member * times.size + at, values)
            return add(values, k.load(weights, at, lanes), total)

        sums = [k.variable(zero.splat(lanes)) for _ in range(count)]
        with k.loop(whole) as turn:
            for unit, total in enumerate(sums):
                k.assign(total, added(unit, turn * lanes, total))
        if rest:  # a last vector ends with the filters, and counts only the lanes that are new
            new = lane_numbers(lanes) >= lanes - rest
            for unit, total in enumerate(sums):
                k.assign(total, maths.where(new, added(unit, Index(length - lanes), total), total))
        result = stack([across_lanes(lambda a, b: add(a, 1, b), total) for total in sums])
        result = add(k.load(weights, first + times.size, count), 1, result) if bias else result
        k.write(output, member * units + first, to_output(result))
