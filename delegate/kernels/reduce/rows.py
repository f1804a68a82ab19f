"""Ways for a thread, or a split-K group, to go through the rows of a tensor's last axis."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from delegate.codegen.builder import KernelBuilder
from delegate.codegen.index import Index, block_start
from delegate.codegen.permutations import deinterleave
from delegate.codegen.split_k import split_k_for, split_loop
from delegate.codegen.values import Value
from delegate.sizes import ceil_div
from delegate.symbolic import assume_at_least, fitting, is_fixed, typical
from delegate.targets.target import Target

CHAINS = 4  # of vectors in a turn of a loop, where no other thread hides their latency


def along_row(k: KernelBuilder, length: int) -> Iterator[tuple[Index, int, int, int]]:
    """Goes along a row, a vector at a time.

    It yields each vector's start, lanes and chain, and how many of its lanes the one before also
    had. Vectors of different chains need not wait for each other. As with `KernelBuilder.vectors`,
    the caller's loop body is built for each. The threads of a split-K group each take a share of
    them.
    """
    lanes, chains = row_vectors(k, length)
    whole, rest = divmod(length, lanes)
    with split_loop(k, whole // chains) as turn:
        for chain in range(chains):
            yield (turn * chains + chain) * lanes, lanes, chain, 0
    if is_fixed(whole):
        for number in range(whole // chains * chains, whole):
            yield Index(number * lanes), lanes, number % chains, 0
    elif whole % chains:
        with k.loop(whole % chains) as turn:
            yield (turn + whole // chains * chains) * lanes, lanes, 0, 0
    if rest:
        with k.when((k.split_k.lane < 1) & (Index(rest) >= 1)):
            yield Index(length - lanes), lanes, chains - 1, lanes - rest


def split_k_grid(k: KernelBuilder, rows: int, length: int) -> AbstractContextManager[list[Index]]:
    """Opens a grid with a thread or a split-K group for each row, for `along_row`."""
    return k.split_grid(rows, size=split_k_for(k.schedule, rows, length // k.schedule.lanes))


def row_vectors(k: KernelBuilder, length: int) -> tuple[int, int]:
    """The lanes and the number of chains that `along_row` uses."""
    lanes = fitting(length, k.schedule.lanes)
    is_long = typical(length) >= 2 * CHAINS * lanes and (lanes > 1 or is_fixed(length))
    return lanes, CHAINS if is_long and not k.schedule.hides_latency else 1


def are_short(target: Target, rows: int, length: int, longest: int) -> bool:
    """Whether to give each lane a row, so that no vector is partly used or reduced."""
    longest = longest if target.limits.shuffles else min(longest, 8)
    is_short = is_fixed(length) and 0 < length <= longest
    return is_short and assume_at_least(rows, target.schedule.lanes)


def across_rows(
    k: KernelBuilder, rows: int, length: int, read: Callable[[Index, int], Value]
) -> Iterator[tuple[Index, Sequence[Value]]]:
    """A grid over short rows, a lane for each, as the first row and a vector for each column."""
    lanes = k.schedule.lanes
    with k.grid(ceil_div(rows, lanes)) as (block,):
        row = block_start(block, lanes, rows)
        vectors = [read(row * length + number * lanes, lanes) for number in range(length)]
        yield row, deinterleave(k.limits, vectors)
