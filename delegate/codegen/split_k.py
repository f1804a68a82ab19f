"""Split-K: the threads of one group share a long sum, so that a small launch still fills a GPU.

Each thread is a lane, which sums a part of the depth. A cooperative reduction then adds up the
parts, by subgroup exchanges where the device has them and otherwise through shared memory.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce

from delegate.codegen.builder import KernelBuilder
from delegate.codegen.index import Index
from delegate.codegen.kernel import Space, Storage
from delegate.codegen.operations import Operation
from delegate.codegen.values import Value, apply
from delegate.sizes import ceil_div, power_of_two_from, power_of_two_within
from delegate.symbolic import typical
from delegate.targets.target import Schedule

LONG_TURNS, MANY_THREADS = 128, 4096
MOST_TURNS = 16  # that a thread keeps for itself, even when the device is full
UNROLLED_LANES = 4


def starves(threads: int, turns: int) -> bool:
    """Whether a launch has so few threads, with such long sums, that any GPU would stand idle."""
    return turns >= LONG_TURNS and threads < MANY_THREADS


def split_k_for(schedule: Schedule, items: int, turns: int) -> int:
    """How many lanes should share each of `items` sums, which would take one thread `turns`."""
    items, turns = typical(items), typical(turns)
    wanted = max(ceil_div(schedule.workers, max(items, 1)), ceil_div(turns, MOST_TURNS))
    return max(min(power_of_two_from(wanted), power_of_two_within(turns // 2), schedule.split_k), 1)


@contextmanager
def split_loop(k: KernelBuilder, count: int, unroll: int = 1) -> Iterator[Index]:
    """A loop whose turns go to each split-K lane in rotation."""
    size, k_lane, _ = k.split_k
    with k.loop(ceil_div(count, size), unroll) as turn, k.when(turn * size + k_lane < count):
        yield (turn * size + k_lane).known_within(count)


def cooperative_reduce(
    k: KernelBuilder, combine: Callable[[Value, Value], Value], own: Value
) -> Value:
    """Combines the values of a work item's lanes, and gives every lane the total.

    They must all get here, and not in a loop.
    """
    size, k_lane, stride = k.split_k
    first, total = k.member - k_lane * stride, k.variable(own)
    while size > 1 and stride < k.limits.subgroup:
        k.assign(total, combine(total, apply(Operation.EXCHANGE, total, stride)))
        size, stride = size // 2, stride * 2
    if size == 1:
        return total
    lanes = own.lanes
    array = k.array(Space.SHARED, Storage(own.type.dtype), k.group_size * lanes)
    k.store(array, k.member * lanes, total)
    k.barrier()
    return gathered(k, combine, size, lambda at: array.load((first + at * stride) * lanes, lanes))


def gathered(
    k: KernelBuilder,
    combine: Callable[[Value, Value], Value],
    count: int,
    load: Callable[[Index], Value],
) -> Value:
    """Combines what `count` threads have left in shared memory."""
    run = min(count, UNROLLED_LANES)
    total = k.variable(reduce(combine, map(load, map(Index, range(run)))))
    with k.loop(count // run - 1) as turn:
        k.assign(total, reduce(combine, [total, *(load((turn + 1) * run + i) for i in range(run))]))
    return total
