"""Places a plan's allocations in device buffers, reusing memory whose contents are dead."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial, reduce

from delegate.errors import DeviceError
from delegate.executable import ALIGNMENT, Place, spans_of
from delegate.executable.formulas import Operator
from delegate.lowering.plan import Allocation, Plan
from delegate.symbolic import greater, is_fixed, typical
from delegate.symbolic.integers import applied, loops_of, symbol


@dataclass(frozen=True)
class MemoryLayout:
    buffer_sizes: list[int]
    places: dict[Allocation, Place]
    zero_copy_buffers: int = 0  # the first buffers are each one whole input or output
    needs: list[int] = field(default_factory=list)  # the bytes that each room is for


def plan_memory(
    plan: Plan, buffer_limit: int, zero_copy: bool = False, reuse: bool = True
) -> MemoryLayout:
    """Places the largest allocation first, each at the lowest address that is free all its life.

    With `zero_copy`, inputs and outputs get buffers of their own, which can be the caller's memory.
    """
    lifetimes = _lifetimes(plan)
    exposed = dict.fromkeys([*plan.inputs, *plan.outputs] if zero_copy else [])
    alone = [each for each in exposed if each.nbytes and each.zero_copy and not each.slack]
    layout, every = MemoryLayout([], {}, len(alone)), dict(lifetimes)
    for buffer, allocation in enumerate(alone):
        _assign(layout, allocation, Place(buffer, 0, _padded(allocation, buffer_limit)))
        del lifetimes[allocation]
    live: list[list[Place]] = [[] for _ in range(len(plan.launches) + 2)]
    activations = [allocation for allocation in lifetimes if allocation.constant is None]
    for allocation in sorted(activations, key=lambda each: -typical(each.nbytes)):
        steps = lifetimes[allocation] if reuse else range(1)  # all then live at once
        neighbours = {place for step in steps for place in live[step]}
        place = _lowest_gap(neighbours, _padded(allocation, buffer_limit), len(alone), buffer_limit)
        _assign(layout, allocation, place)
        for step in steps:
            live[step].append(place)
    if plan.constraints:
        lives = {x: every[x] if reuse else range(1) for x in layout.places}
        _follow_sizes(layout, lives)
    # Constants have buffers of their own, which no launch writes. Each shared one fills its own.
    buffer, offset = len(layout.buffer_sizes), 0
    for allocation in lifetimes:
        if allocation.constant is not None and not allocation.digest:
            nbytes = _padded(allocation, buffer_limit)
            if offset + nbytes > buffer_limit:
                buffer, offset = buffer + 1, 0
            _assign(layout, allocation, Place(buffer, offset, nbytes))
            offset += nbytes
    for allocation in (each for each in lifetimes if each.digest):
        _assign(layout, allocation, Place(len(layout.buffer_sizes), 0, allocation.nbytes))
    return layout


def _lifetimes(plan: Plan) -> dict[Allocation, range]:
    """The steps during which each allocation is live, counting the copies in and out as steps."""
    steps = [plan.inputs, *(launch.allocations for launch in plan.launches), plan.outputs]
    lifetimes = {allocation: range(at, at + 1) for allocation, at in plan.carried.items()}
    for step, allocations in enumerate(steps):
        for allocation in allocations:
            first = lifetimes[allocation].start if allocation in lifetimes else step
            lifetimes[allocation] = range(first, step + 1)
    spans = spans_of(plan.blocks)
    jumps = enumerate(plan.blocks)
    loops = [(spans[x.target].start + 1, x.end) for number, x in jumps if x.target <= number]
    repeats = [(at + 1, at + x.repeat[0]) for at, x in enumerate(plan.launches) if x.repeat]
    for first, last in repeats:  # each turn may write a part of a result
        for allocation, life in lifetimes.items():
            if first < life.start <= last < life.stop - 1:
                lifetimes[allocation] = range(first, life.stop)
    for first, last in [*repeats, *loops]:  # what a loop finds in memory, its next turn needs too
        for allocation, life in lifetimes.items():
            if life.start < first < life.stop <= last:
                lifetimes[allocation] = range(life.start, last + 1)
    return lifetimes


def _aligned(nbytes: int) -> int:
    return greater((nbytes + ALIGNMENT - 1) // ALIGNMENT, 1) * ALIGNMENT


def _padded(allocation: Allocation, limit: int) -> int:
    """The bytes that an allocation takes; or if its size is symbolic, that it typically does."""
    nbytes = _aligned(typical(allocation.nbytes) + allocation.slack)
    if not is_fixed(allocation.nbytes):
        return min(nbytes, limit)
    if nbytes > limit:
        raise DeviceError(f"a tensor needs {nbytes:,} bytes, and the device's limit is {limit:,}")
    return nbytes


def _follow_sizes(layout: MemoryLayout, lifetimes: dict[Allocation, range]) -> None:
    """Makes the places symbolic. Each then starts where those end that typically lie below it."""
    highest = partial(reduce, partial(applied, Operator.MAXIMUM))
    tops = defaultdict[tuple[int, int], int](int)  # by buffer and step
    ends = [dict[int, None]() for _ in layout.buffer_sizes]
    for allocation, (buffer, _, _) in sorted(layout.places.items(), key=lambda pair: pair[1]):
        nbytes = _aligned(allocation.nbytes + allocation.slack)
        if loops_of(nbytes):  # nothing may move during a call, so it is given room to grow
            layout.needs.append(nbytes)
            nbytes = symbol(Operator.ROOM, (len(layout.needs) - 1, 0), 0, 0)
        below = dict.fromkeys(filter(None, (tops[buffer, at] for at in lifetimes[allocation])))
        offset = highest(below) if below else 0
        layout.places[allocation] = Place(buffer, offset, nbytes)
        tops.update(((buffer, step), offset + nbytes) for step in lifetimes[allocation])
        ends[buffer] = {x: None for x in (*ends[buffer], offset + nbytes) if x not in below}
    layout.buffer_sizes[:] = map(highest, ends)


def _lowest_gap(neighbours: set[Place], nbytes: int, first_buffer: int, limit: int) -> Place:
    buffer, offset = first_buffer, 0
    for other in sorted(neighbours, key=lambda place: (place.buffer, place.offset)):
        if other.buffer < buffer:
            continue
        if other.buffer > buffer or offset + nbytes <= other.offset:
            break
        offset = max(offset, other.offset + other.nbytes)
        if offset + nbytes > limit:
            buffer, offset = buffer + 1, 0
    return Place(buffer, offset, nbytes)


def _assign(layout: MemoryLayout, allocation: Allocation, place: Place) -> None:
    layout.places[allocation] = place
    sizes = layout.buffer_sizes
    if place.buffer == len(sizes):
        sizes.append(0)
    sizes[place.buffer] = max(sizes[place.buffer], place.offset + place.nbytes)
