"""Places a plan's allocations in device buffers, reusing memory whose contents are dead."""

from dataclasses import dataclass
from typing import NamedTuple

from delegate.errors import DeviceError
from delegate.lowering.plan import Allocation, Plan, spans_of

ALIGNMENT = 256  # the most that OpenGL may demand of a binding's offset


class Place(NamedTuple):
    buffer: int
    offset: int
    nbytes: int  # padded, and never zero


@dataclass(frozen=True)
class MemoryLayout:
    buffer_sizes: list[int]
    places: dict[Allocation, Place]
    lent: int = 0  # the first buffers are each one whole input or output


def plan_memory(
    plan: Plan, buffer_limit: int, lend: bool = False, reuse: bool = True
) -> MemoryLayout:
    """Largest first, each at the lowest address that is free for its whole life.

    With `lend`, inputs and outputs get buffers of their own, so those can be the caller's memory.
    """
    lifetimes = _lifetimes(plan)
    ends = dict.fromkeys([*plan.inputs, *plan.outputs] if lend else [])
    lent = [each for each in ends if each.nbytes and each.lendable and not each.slack]
    layout = MemoryLayout([], {}, len(lent))
    for buffer, allocation in enumerate(lent):
        _assign(layout, allocation, Place(buffer, 0, _padded(allocation, buffer_limit)))
        del lifetimes[allocation]
    live: list[list[Place]] = [[] for _ in range(len(plan.launches) + 2)]
    activations = [allocation for allocation in lifetimes if allocation.constant is None]
    for allocation in sorted(activations, key=lambda each: -each.nbytes):
        steps = lifetimes[allocation] if reuse else range(1)  # all then live at once
        neighbours = {place for step in steps for place in live[step]}
        place = _lowest_gap(neighbours, _padded(allocation, buffer_limit), len(lent), buffer_limit)
        _assign(layout, allocation, place)
        for step in steps:
            live[step].append(place)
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
    """The steps are copying in, each launch, and copying out."""
    steps = [plan.inputs, *(launch.allocations for launch in plan.launches), plan.outputs]
    lifetimes: dict[Allocation, range] = {}
    for step, allocations in enumerate(steps):
        for allocation in allocations:
            first = lifetimes[allocation].start if allocation in lifetimes else step
            lifetimes[allocation] = range(first, step + 1)
    spans = spans_of(plan.blocks)
    for number, block in enumerate(plan.blocks):
        if block.target <= number:  # what a loop finds in memory, its next turn needs too
            first, last = spans[block.target].start + 1, block.end
            for allocation, life in lifetimes.items():
                if life.start < first < life.stop <= last:
                    lifetimes[allocation] = range(life.start, last + 1)
    return lifetimes


def _padded(allocation: Allocation, limit: int) -> int:
    nbytes = max(-(-(allocation.nbytes + allocation.slack) // ALIGNMENT), 1) * ALIGNMENT
    if nbytes > limit:
        raise DeviceError(f"a tensor needs {nbytes:,} bytes, and the device's limit is {limit:,}")
    return nbytes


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
