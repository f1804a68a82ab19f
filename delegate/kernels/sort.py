"""The kernels that find each row's largest elements, in order.

Elements are dealt into groups. The best k of a row all lie in the k groups with the best leaders,
so only the leaders, and then those groups' members, are sorted. That is a merge sort which drops
whatever falls past the first k of a run. No step's work depends on the data.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from delegate.codegen import maths
from delegate.codegen.index import Index, block_start
from delegate.codegen.maths import Number, to_int, where
from delegate.codegen.scalars import INT32, Kind
from delegate.codegen.values import Value, Variable, lane_numbers, literal, stack
from delegate.graph import Tensor
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div, power_of_two_from, power_of_two_within

LOWEST = -(2**31)
INFINITY_BITS = 0x7F800000
LONGEST_RUN = 64  # that is sorted by comparing every element with every other
LARGEST_GROUP = 512


class Entry(NamedTuple):
    """An element's key, and its index in the row. No two in a list have the same index."""

    key: Value
    place: Value

    def precedes(self, other: "Entry") -> Number:
        tied = maths.equal(self.key, other.key)
        return (self.key > other.key) | (tied & (self.place < other.place))


@dataclass(frozen=True)
class Runs:
    """Lists of entries, of which each row has a power of two."""

    tensor: Tensor  # [rows, count, 2, slots]: a run's keys, then its places

    @classmethod
    def holding(cls, lowering: Lowering, rows: int, entries: int) -> "Runs":
        """Makes short runs of whole vectors, with at least that many entries in a row."""
        count, lanes = power_of_two_from(ceil_div(entries, LONGEST_RUN)), lowering.schedule.lanes
        slots = ceil_div(entries, count * lanes) * lanes
        return cls(lowering.scratch((rows, count, 2, slots), "int32"))

    @property
    def rows(self) -> int:
        return self.tensor.shape[0]

    @property
    def count(self) -> int:
        return self.tensor.shape[1]

    @property
    def slots(self) -> int:
        return self.tensor.shape[3]

    def load(self, k: TensorKernel, run: Index, position: Index, lanes: int = 1) -> Entry:
        """Loads entries of a run. Runs are numbered through all the rows."""
        at = run * (2 * self.slots) + position
        return Entry(k.load(self.tensor, at, lanes), k.load(self.tensor, at + self.slots, lanes))

    def store(self, k: TensorKernel, run: Index, position: Index, entry: Entry) -> None:
        at = run * (2 * self.slots) + position
        k.write(self.tensor, at, entry.key)
        k.write(self.tensor, at + self.slots, entry.place)


def largest(lowering: Lowering, source: Tensor, wanted: int) -> Runs:
    """Sorts each row into one run, which starts with the entries wanted.

    Ties go to the lowest index.
    """
    length = source.shape[-1]
    # This size makes the two sorts equally long. For smaller groups, one sort is cheaper.
    size = min(power_of_two_within(math.isqrt(length // wanted)), LARGEST_GROUP)
    size = size if size > 2 and length > 4 * lowering.schedule.lanes else 1
    leaders = _leaders(lowering, source, size)
    best = _sorted(lowering, leaders, wanted)
    if size == 1:
        return best
    return _sorted(lowering, _members(lowering, source, best, wanted, size), wanted)


def sort_key(x: Value) -> Value:
    """An integer that orders as the element does. NaN comes last, so the order is total."""
    if x.kind is Kind.INT:
        return x
    bits = maths.float_bits(x)
    magnitude = bits & 0x7FFFFFFF  # without the sign, a larger float has larger bits
    key: Value = where(magnitude > INFINITY_BITS, LOWEST, where(bits < 0, -magnitude, magnitude))
    return key


def _leaders(lowering: Lowering, source: Tensor, size: int) -> Runs:
    """Finds the best of each group. A group is one lane of `size` neighbouring vectors.

    Past the row's end keys are the lowest and places go on rising, so those entries come last.
    """
    length, lanes = source.shape[-1], lowering.schedule.lanes
    whole, rest = divmod(length, lanes)
    leaders = Runs.holding(lowering, source.size // length, ceil_div(length, size * lanes) * lanes)
    rows, count, vectors = leaders.rows, leaders.count, leaders.slots // lanes
    with lowering.kernel() as k, k.grid(rows, count, vectors) as (row, run, vector):
        first = (run * vectors + vector) * size
        key, step = (k.variable(literal(each, INT32, lanes)) for each in (LOWEST, 0))

        def offer(other: Value, turn: Index) -> None:
            k.assign(step, where(other > key, turn.value, step))
            k.assign(key, maths.maximum(key, other))

        with k.loop(size) as turn, k.when(first + turn < whole):
            at = row * length + (first + turn).known_within(whole) * lanes
            offer(sort_key(k.load(source, at, lanes)), turn)
        if rest:
            with k.when((whole - first).within(size)):
                at = row * length + whole * lanes
                last = [sort_key(k.load(source, at + lane)) for lane in range(rest)]
                offer(stack(last + [literal(LOWEST, INT32)] * (lanes - rest)), whole - first)
        place = (step + first.value) * lanes + lane_numbers(lanes)
        leaders.store(k, row * count + run, vector * lanes, Entry(key, place))
    return leaders


def _members(lowering: Lowering, source: Tensor, best: Runs, groups: int, size: int) -> Runs:
    """Lists the members of the best groups, and then entries that come after any element."""
    length, lanes = source.shape[-1], lowering.schedule.lanes
    members, span = Runs.holding(lowering, best.rows, groups * size), size * lanes
    with lowering.kernel() as k, k.grid(best.rows, members.count, members.slots) as (row, run, at):
        number = run * members.slots + at
        group, turn = divmod(number, size)
        # Clearing the bits that count a group's vectors gives its first member.
        first = best.load(k, row, group.clamped(groups)).place & ~(span - lanes)
        first = maths.clamp(first, 0, length + span)  # whatever a warm-up finds
        place = where(group < groups, first + turn.value * lanes, number.value + (length + span))
        key = sort_key(k.load(source, row * length + Index.from_data(place, length)))
        entry = Entry(where(place < length, key, LOWEST), place)
        members.store(k, row * members.count + run, at, entry)
    return members


def _sorted(lowering: Lowering, runs: Runs, wanted: int) -> Runs:
    runs = _ranked(lowering, runs)
    while runs.count > 1:
        runs = _merged(lowering, runs, wanted)
    return runs


def _ranked(lowering: Lowering, runs: Runs) -> Runs:
    """Sorts each run: an entry's position is the number of entries that precede it."""
    ranked, lanes = Runs(lowering.scratch(runs.tensor.shape, "int32")), lowering.schedule.lanes
    with (
        lowering.kernel() as k,
        k.grid(runs.rows * runs.count, runs.slots // lanes) as (run, block),
    ):
        own, rank = runs.load(k, run, block * lanes, lanes), k.variable(literal(0, INT32, lanes))
        k.hoist(*own)
        with k.loop(runs.slots) as other:
            k.assign(rank, rank + to_int(runs.load(k, run, other).precedes(own)))
        for lane in range(lanes):
            # No entry precedes itself, so this is in range for any data.
            position = Index.bounded(k.variable(rank.part(lane)), 0, runs.slots - 1)
            ranked.store(k, run, position, runs.load(k, run, block * lanes + lane))
    return ranked


def _merged(lowering: Lowering, runs: Runs, wanted: int) -> Runs:
    """Merges pairs of runs. A thread bisects for where its stretch starts, as in Merge Path."""
    width, slots = min(runs.slots, wanted), min(2 * runs.slots, wanted)
    merged = Runs(lowering.scratch((runs.rows, runs.count // 2, 2, slots), "int32"))
    # Each step waits for the one before. Where other threads hide that, there are many short
    # stretches. Elsewhere a thread takes turns between two long ones.
    waits = not lowering.schedule.hides_latency
    parts, chains = ceil_div(slots, 512 if waits else 4), 2 if waits and slots >= 64 else 1
    stretch = ceil_div(slots, parts * chains)
    with lowering.kernel() as k, k.grid(runs.rows * merged.count, parts) as (pair, part):
        merge = _Merge(k, runs, pair, width, can_run_out=slots > width)
        starts = [block_start(part * chains + chain, stretch, slots) for chain in range(chains)]
        counts = list(map(merge.taken_from_left, starts))
        with k.loop(stretch) as turn:
            for start, taken in zip(starts, counts, strict=True):
                merged.store(k, pair, start + turn, merge.take(start + turn, taken))
    return merged


@dataclass(frozen=True)
class _Merge:
    """A merge of the first `width` entries of two runs.

    Its positions stay in range for any data.
    """

    k: TensorKernel
    runs: Runs
    pair: Index
    width: int
    can_run_out: bool

    def taken_from_left(self, start: Index) -> Variable:
        """How many of the entries before a position come from the left run."""
        k = self.k
        least = k.variable(maths.maximum(start.value - self.width, 0))
        most = k.variable(maths.minimum(start.value, self.width))
        with k.loop(min(start.high, self.width).bit_length()), k.when(least < most):
            middle = k.variable((least + most) >> 1)
            further = k.variable(self._takes_left(middle, start.value - 1 - middle))
            k.assign(least, where(further, middle + 1, least))
            k.assign(most, where(further, most, middle))
        return least

    def take(self, at: Index, taken: Variable) -> Entry:
        """Loads the entry for a position, and counts it in `taken` if it came from the left."""
        k = self.k
        # Arithmetic, where a choice might become a branch that cannot be predicted.
        right = k.variable(1 - to_int(self._takes_left(taken, at.value - taken)))
        position = k.variable(taken + (at.value - 2 * taken) * right)
        k.assign(taken, taken + 1 - right)
        return self._load(Index.bounded(right, 0, 1), position)

    def _takes_left(self, left: Value, right: Value) -> Number:
        if not self.can_run_out:
            return self._load(0, left).precedes(self._load(1, right))
        last = self.width - 1
        a, b = self._load(0, maths.minimum(left, last)), self._load(1, maths.minimum(right, last))
        return (right > last) | ((left <= last) & a.precedes(b))

    def _load(self, side: Index | int, position: Value) -> Entry:
        at = Index.bounded(position, 0, self.width - 1)
        return self.runs.load(self.k, 2 * self.pair + side, at)
