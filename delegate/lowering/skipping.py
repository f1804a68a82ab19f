"""Lets a work item do nothing if no result needs what it stores, as in padding to a capacity."""

import operator
from collections.abc import Callable, Mapping
from functools import reduce

from delegate.codegen.index import Index
from delegate.codegen.values import Condition, Value
from delegate.graph import Tensor, ValidLength
from delegate.lowering.storage import stored_size

MOST_TESTS = 16


class Stores:
    """Those of one work item."""

    def __init__(self, valid_lengths: Mapping[Tensor, ValidLength]) -> None:
        self._needs = valid_lengths
        self._made: list[tuple[ValidLength, Index, int]] = []
        self._all_may_go = bool(valid_lengths)

    def note(self, tensor: Tensor, position: Index, lanes: int) -> None:
        if need := self._needs.get(tensor):
            # A need counts elements, and a kernel addresses the two floats of a complex one.
            parts = stored_size(tensor) // max(tensor.size, 1)
            stored = need._replace(unit=need.unit * parts, period=need.period * parts)
            self._made.append((stored, position, lanes))
        else:
            self._all_may_go = False

    def any_is_needed(
        self, is_known: Callable[[Value], bool], load: Callable[[Tensor, Index], Value]
    ) -> Condition:
        """A test that uses only the values which are known where the item starts."""
        if not (self._all_may_go and self._made):
            return True
        runs: dict[object, tuple[ValidLength, Index, int]] = {}  # each one's start and length
        for need, position, lanes in self._made:
            first, spread = position.lowest(is_known)
            key, length = (need, tuple((id(x), n) for x, n in first.terms)), spread + lanes
            _, other, its_length = runs.get(key, (need, first, length))
            start = first if first.offset < other.offset else other
            end = max(first.offset + length, other.offset + its_length)
            runs[key] = need, start, end - start.offset
        if len(runs) > MOST_TESTS or any(x.period <= n for x, _, n in runs.values()):
            return True
        tests = []
        for need, first, length in runs.values():
            within = first % need.period
            reaches_next = need.repeats and within >= need.period - length + 1
            # A tile may start ahead of its tensor, and store only the part that is inside.
            reaches_first = first < 0
            count = load(need.counts, Index(need.slot))
            tests.append(((within // need.unit).value < count) | reaches_next | reaches_first)
        needed: Condition = reduce(operator.or_, tests)
        return needed
