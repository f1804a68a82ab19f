"""The kernels that find each row's largest elements, in order.

Elements are dealt into groups. The best k of a row all lie in the k groups with the best leaders,
so only the leaders, and then those groups' members, are sorted. That is a merge sort which drops
whatever falls past the first k of a run. A processor first picks the best k out of a list, by
bisecting for the least of them, which leaves little or nothing to sort.

Where a row's length is free, so is the number of merges. They then leave the runs where they lie,
and go back and forth between two tensors, so that two kernels serve for all of them.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from delegate.codegen import maths
from delegate.codegen.index import Index, block_start
from delegate.codegen.maths import Number, to_int, where
from delegate.codegen.permutations import across_lanes
from delegate.codegen.scalars import INT32, Kind
from delegate.codegen.values import Value, Variable, lane_numbers, literal, stack
from delegate.executable.formulas import LARGEST_INTEGER
from delegate.graph import Tensor
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div, power_of_two_from, power_of_two_within
from delegate.symbolic import assume_at_least, is_fixed, typical
from delegate.symbolic.integers import truth

LOWEST = -(2**31)
INFINITY_BITS = 0x7F800000
LONGEST_RUN = 64  # that is sorted by comparing every element with every other
LARGEST_GROUP = 512
SELECTED = range(256, 1 << 15)  # entries in a row, from which one thread picks faster than all sort
MOST_ROUNDS = 12  # of two merges each, which take runs to the longest row that a tensor can have


class Entry(NamedTuple):
    """An element's key, and its index in the row. No two in a list have the same index."""

    key: Value
    place: Value

    def precedes(self, other: "Entry") -> Number:
        tied = maths.equal(self.key, other.key)
        return (self.key > other.key) | (tied & (self.place < other.place))


@dataclass(frozen=True)
class Runs:
    """Lists of entries, of which each row has a power of two unless their number is free."""

    tensor: Tensor  # [rows, count, 2, slots]: a run's keys, then its places

    @classmethod
    def holding(cls, lowering: Lowering, rows: int, entries: int) -> "Runs":
        """Makes short runs of whole vectors, with at least that many entries in a row."""
        if not is_fixed(entries):
            shape = rows, ceil_div(entries, LONGEST_RUN), 2, LONGEST_RUN
            return cls(lowering.scratch(shape, "int32"))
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

    def find(self, row: Index, position: Index) -> tuple[Index, Index]:
        """The run, and the position there, of an entry among all those of a row."""
        run, slot = (Index(), position) if self.count == 1 else divmod(position, self.slots)
        return row * self.count + run, slot


def largest(lowering: Lowering, source: Tensor, wanted: int) -> Runs:
    """Sorts each row so far that its runs, taken together, start with the entries wanted.

    Ties go to the lowest index.
    """
    length = source.shape[-1]
    # This size makes the two sorts equally long. For smaller groups, one sort is cheaper.
    size = min(power_of_two_within(math.isqrt(typical(length) // typical(wanted))), LARGEST_GROUP)
    pays = size > 2 and typical(length) > 4 * lowering.schedule.lanes
    size = size if pays and assume_at_least(length - wanted * size, 0) else 1
    leaders = _leaders(lowering, source, size)
    if size > 1:
        best = _selected(lowering, leaders, wanted) or _sorted(lowering, leaders, wanted)
        leaders = _members(lowering, source, best, wanted, size)
    return _sorted(lowering, _selected(lowering, leaders, wanted) or leaders, wanted)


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
    rows = math.prod(source.shape[:-1])
    leaders = Runs.holding(lowering, rows, ceil_div(length, size * lanes) * lanes)
    count, vectors = leaders.count, leaders.slots // lanes
    with lowering.kernel() as k, k.grid(rows, count, vectors) as (row, run, vector):
        first = (run * vectors + vector) * size
        key, step = (k.variable(literal(each, INT32, lanes)) for each in (LOWEST, 0))

        def offer(other: Value, turn: Index) -> None:
            k.assign(step, where(other > key, turn.value, step))
            k.assign(key, maths.maximum(key, other))

        def key_at(column: Index) -> Value:
            key = sort_key(k.load(source, row * length + column.clamped(length)))
            padded: Value = where(column < length, key, LOWEST)
            return padded

        with k.loop(size) as turn, k.when(first + turn < whole):
            at = row * length + (first + turn).known_within(whole) * lanes
            offer(sort_key(k.load(source, at, lanes)), turn)
        if rest:
            with k.when((whole - first).within(size)):
                last = [key_at(Index(whole * lanes + lane)) for lane in range(lanes)]
                offer(stack(last), whole - first)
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
        first = best.load(k, *best.find(row, group.clamped(groups))).place & ~(span - lanes)
        first = maths.clamp(first, 0, length + span)  # whatever a warm-up finds
        place = where(group < groups, first + turn.value * lanes, number.value + (length + span))
        key = sort_key(k.load(source, row * length + Index.from_data(place, length)))
        entry = Entry(where(place < length, key, LOWEST), place)
        members.store(k, row * members.count + run, at, entry)
    return members


def _selected(lowering: Lowering, runs: Runs, wanted: int) -> Runs | None:
    """Lists each row's best entries in no order, or gives None if a sort would be as fast."""
    entries, lanes = runs.count * runs.slots, lowering.schedule.lanes
    pays = is_fixed(entries, wanted) and entries in SELECTED and 2 * wanted <= entries
    if not (pays and lowering.schedule.has_own_cache):
        return None
    best = Runs.holding(lowering, runs.rows, wanted)
    with lowering.kernel() as k, k.grid(runs.rows) as (row,):

        def count(test: Callable[[Entry], Number]) -> Value:
            total = k.variable(literal(0, INT32, lanes))
            with k.loop(runs.count) as run, k.loop(runs.slots // lanes, unroll=4) as block:
                passes = test(runs.load(k, row * runs.count + run, block * lanes, lanes))
                k.assign(total, total + to_int(passes))
            return k.variable(across_lanes(operator.add, total))

        def raise_while(number: Variable, holds: Callable[[Value], Value]) -> None:
            """Adds each lower bit to the number, from the top, if the test then still holds."""
            with k.loop(31) as bit:
                tried = k.variable(number + (literal(1 << 30, INT32) >> bit.value))
                k.assign(number, where(holds(tried), tried, number))

        def is_reached(key: Number) -> Value:
            return count(lambda each: each.key >= key) >= wanted

        key = k.variable(where(is_reached(0), 0, LOWEST))
        raise_while(key, is_reached)
        place = k.variable(literal(LARGEST_INTEGER, INT32))
        with k.when(count(lambda each: each.key >= key) > wanted):  # the lowest places break a tie
            k.assign(place, literal(0, INT32))
            raise_while(place, lambda x: count(lambda y: y.precedes(Entry(key, x))) <= wanted)
        found = k.variable(literal(0, INT32))
        with k.loop(runs.count) as run, k.loop(runs.slots) as at:
            entry = runs.load(k, row * runs.count + run, at)
            with k.when(entry.key >= key), k.when(entry.precedes(Entry(key, place))):
                best.store(k, *best.find(row, Index.from_data(found, wanted)), entry)
                k.assign(found, found + 1)
        with k.loop(best.count * best.slots - wanted) as spare:
            last = Entry(literal(LOWEST, INT32), LARGEST_INTEGER - spare.value)
            best.store(k, *best.find(row, spare + wanted), last)
    return best


def _sorted(lowering: Lowering, runs: Runs, wanted: int) -> Runs:
    runs = _ranked(lowering, runs)
    if not is_fixed(runs.count):
        _merge_in_rounds(lowering, runs, wanted)
        return runs
    kept = wanted if is_fixed(wanted) else runs.count * runs.slots
    while runs.count > 1:
        runs = _merged(lowering, runs, kept)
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

        def load(side: Index | int, position: Value) -> Entry:
            return runs.load(k, 2 * pair + side, Index.bounded(position, 0, width - 1))

        merge = _Merge(k, load, (width, width), width, can_run_out=slots > width)
        starts = [block_start(part * chains + chain, stretch, slots) for chain in range(chains)]
        counts = list(map(merge.taken_from_left, starts))
        with k.loop(stretch) as turn:
            for start, taken in zip(starts, counts, strict=True):
                merged.store(k, pair, start + turn, merge.take(start + turn, taken))
    return merged


def _merge_in_rounds(lowering: Lowering, runs: Runs, wanted: int) -> None:
    """Merges any number of runs, until each row starts with the entries wanted."""
    spare = Runs(lowering.scratch(runs.tensor.shape, "int32"))
    rounds = sum(truth(runs.count - 1 - 4**number) for number in range(MOST_ROUNDS))
    with lowering.repeat(rounds) as counting:
        for half, (source, target) in enumerate([(runs, spare), (spare, runs)]):
            with lowering.kernel(0) as k:
                _merge_where_they_lie(k, source, target, wanted, k.argument(MOST_ROUNDS) * 2 + half)
            counting.append(lowering.plan.launches[-1])


def _merge_where_they_lie(
    k: TensorKernel, source: Runs, target: Runs, wanted: int, earlier: Index
) -> None:
    """Merges pairs of the lists that some earlier merges have left, each at the start of its span.

    A row's last list may be short, or have no partner.
    """
    total, stretch = source.count * source.slots, 4 if k.schedule.hides_latency else source.slots
    # Each merge doubles it, and kernels can shift only to the right.
    span = literal(source.slots << earlier.high, INT32) >> (earlier.high - earlier).value
    with k.grid(source.rows, total // stretch) as (row, part):
        here = part * stretch
        first = k.variable(here.value & span * -2)
        start = Index.bounded(k.variable(here.value - first), 0, total - 1)
        kept = maths.minimum(span, wanted)
        left, right = (k.variable(maths.clamp(total - first - x, 0, kept)) for x in (0, span))

        def load(side: Index | int, position: Value) -> Entry:
            at = Index.from_data(first + (Index() + side).value * span + position, total)
            return source.load(k, *source.find(row, at))

        with k.when(start < wanted):
            merge = _Merge(k, load, (left, right), wanted, can_run_out=True)
            taken = merge.taken_from_left(start)
            with k.loop(stretch) as turn, k.when(start + turn < wanted):
                target.store(k, *target.find(row, here + turn), merge.take(start + turn, taken))


@dataclass(frozen=True)
class _Merge:
    """A merge of the first entries of two lists.

    Its positions stay in range for any data.
    """

    k: TensorKernel
    load: Callable[[Index | int, Value], Entry]  # from the left list or the right, at a position
    widths: tuple[Number, Number]  # how many entries of each count
    widest: int  # that either can be
    can_run_out: bool

    def taken_from_left(self, start: Index) -> Variable:
        """How many of the entries before a position come from the left run."""
        k = self.k
        least = k.variable(maths.maximum(start.value - self.widths[1], 0))
        most = k.variable(maths.minimum(start.value, self.widths[0]))
        longest = min(filter(is_fixed, (start.high, self.widest)), default=LARGEST_INTEGER)
        with k.loop(longest.bit_length()), k.when(least < most):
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
        return self.load(Index.bounded(right, 0, 1), position)

    def _takes_left(self, left: Value, right: Value) -> Number:
        if not self.can_run_out:
            return self.load(0, left).precedes(self.load(1, right))
        last_left, last_right = (width - 1 for width in self.widths)
        a = self.load(0, maths.minimum(left, last_left))
        b = self.load(1, maths.minimum(right, last_right))
        return (right > last_right) | ((left <= last_left) & a.precedes(b))
