"""Lets a work item do nothing if all that it stores lies past its tensor's valid length."""

import operator
from collections.abc import Callable, Mapping
from functools import reduce

from delegate.codegen.index import Index
from delegate.codegen.values import Condition, Value
from delegate.graph import Tensor, ValidLength
from delegate.lowering.storage import stored_size

MOST_TESTS = 16


class Stores:
    """The stores of one work item, and the test of whether any lies within a valid length."""

    def __init__(self, valid_lengths: Mapping[Tensor, ValidLength]) -> None:
        self._valid_lengths = valid_lengths
        self._made: list[tuple[ValidLength, Index, int]] = []
        self._all_may_go = bool(valid_lengths)

    def note(self, tensor: Tensor, position: Index, lanes: int) -> None:
        if valid := self._valid_lengths.get(tensor):
            # Lengths count elements, and a kernel addresses the two floats of a complex one.
            parts = stored_size(tensor) // max(tensor.size, 1)
            stored = valid._replace(unit=valid.unit * parts, period=valid.period * parts)
            self._made.append((stored, position, lanes))
        else:
            self._all_may_go = False

    def any_is_needed(
        self, is_known: Callable[[Value], bool], load: Callable[[Tensor, Index], Value]
    ) -> Condition:
        """Builds the test of whether any store is needed.

        It uses only the values which are known where the item starts.
        """
        if not (self._all_may_go and self._made):
            return True
        runs: dict[object, tuple[ValidLength, Index, int]] = {}  # each one's start and length
        for valid, position, lanes in self._made:
            first, spread = position.lowest(is_known)
            key, length = (valid, tuple((id(x), n) for x, n in first.terms)), spread + lanes
            _, other, its_length = runs.get(key, (valid, first, length))
            start = first if first.offset < other.offset else other
            end = max(first.offset + length, other.offset + its_length)
            runs[key] = valid, start, end - start.offset
        if len(runs) > MOST_TESTS or any(x.period <= n for x, _, n in runs.values()):
            return True
        tests = []
        for valid, first, length in runs.values():
            within = first % valid.period
            reaches_next = valid.repeats and within >= valid.period - length + 1
            # A tile may start ahead of its tensor, and store only the part that is inside.
            reaches_first = first < 0
            count = load(valid.counts, Index(valid.slot))
            tests.append(((within // valid.unit).value < count) | reaches_next | reaches_first)
        needed: Condition = reduce(operator.or_, tests)
        return needed
