"""Counts the instructions that one thread runs, by matching a listing's loops with its kernel's.

Every branch counts as taken. A compiler may have unrolled any of the loops.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from delegate.codegen.kernel import Assign, Compute, Kernel, Loop, Read, Statement, Store, When
from delegate.codegen.operations import DOT4, Operation
from delegate.codegen.values import Apply, Value
from tools.targets.listings import Listing

PRODUCTS = {Operation.MULTIPLY_ADD: 1} | dict.fromkeys(DOT4.values(), 4)


@dataclass
class Written:
    """A loop of the kernel, or its whole body. The counts are of one turn, less inner loops."""

    turns: int
    inner: list["Written"]
    size: int = 0
    multiply_adds: int = 0


@dataclass
class Compiled:
    span: range
    inner: list["Compiled"]

    @property
    def own(self) -> list[int]:
        return [at for at in self.span if not any(at in each.span for each in self.inner)]


Match = tuple[float, list[tuple[int, float]]]  # its misfit, and how often each instruction runs


def longest_chain(kernel: Kernel) -> int:
    """Of loop turns in one thread, however they are unrolled."""

    def turns(body: Sequence[Statement]) -> int:
        return sum(
            each.count * max(turns(each.body), 1) if isinstance(each, Loop) else turns(each.body)
            for each in body
            if isinstance(each, Loop | When)
        )

    return turns(kernel.body)


def executed(kernel: Kernel, listing: Listing) -> Counter[str]:
    """By pipe."""
    written = Written(1, [])
    _add(written, kernel.body, set())
    ends: dict[int, int] = {}
    for start, end in listing.jumps:
        ends[start] = max(end, ends.get(start, 0))
    spans = [range(*each) for each in sorted(ends.items())]
    match = _best_match(written, _nested(range(len(listing.code)), spans), listing)
    if match is None:
        raise RuntimeError(f"the compiled loops, {spans}, are not the kernel's: {written}")
    counts: Counter[str] = Counter()
    for at, times in match[1]:
        counts[listing.code[at].pipe] += times * listing.code[at].slots  # type: ignore[assignment]
    return counts


def _add(loop: Written, body: Sequence[Statement], seen: set[Value]) -> None:
    for each in body:
        if isinstance(each, When):
            _add(loop, each.body, seen)
        elif isinstance(each, Loop):
            turns, rest = divmod(each.count, each.unroll) if each.unroll < each.count else (0, 0)
            if turns:
                loop.inner.append(Written(turns, []))
            for copy in range(each.unroll + rest if turns else each.count):
                _add(loop.inner[-1] if turns and copy < each.unroll else loop, each.body, {*seen})
        elif isinstance(each, Assign | Compute | Read | Store):
            pending = [each.load if isinstance(each, Read) else each.value]
            while pending:
                if (value := pending.pop()) not in seen:
                    seen.add(value)
                    pending += value.args
                    if isinstance(value, Apply):
                        loop.size += value.lanes
                        loop.multiply_adds += value.lanes * PRODUCTS.get(value.operation, 0)


def _nested(whole: range, spans: Sequence[range]) -> Compiled:
    inner, pending = [], list(spans)
    while pending:
        first = pending.pop(0)
        within = [each for each in pending if each.start < first.stop]
        first = range(first.start, max(each.stop for each in (first, *within)))
        inner.append(_nested(first, within))
        pending = pending[len(within) :]
    return Compiled(whole, inner)


def _best_match(written: Written, compiled: Compiled, listing: Listing) -> Match | None:
    return min(_matches(written, compiled, listing), key=lambda each: each[0], default=None)


def _unrollings(loop: Written, most: int) -> Iterator[Written]:
    """The loop after each choice of inner ones to unroll that leaves no more than so many."""
    choices = [
        [
            Written(1, [each]),
            *(
                Written(1, x.inner * x.turns, x.size * x.turns, x.multiply_adds * x.turns)
                for x in _unrollings(each, most // each.turns)
            ),
        ]
        for each in loop.inner
    ]
    for parts in itertools.product(*choices):
        if len(inner := [each for part in parts for each in part.inner]) <= most:
            size = loop.size + sum(part.size for part in parts)
            products = loop.multiply_adds + sum(part.multiply_adds for part in parts)
            yield Written(loop.turns, inner, size, products)


def _matches(written: Written, compiled: Compiled, listing: Listing) -> Iterator[Match]:
    own, count = compiled.own, len(compiled.inner)
    for loop in (each for each in _unrollings(written, count) if len(each.inner) == count):
        pairs = zip(loop.inner, compiled.inner, strict=True)
        inner = [match for pair in pairs if (match := _best_match(*pair, listing))]
        if len(inner) < count:
            continue
        size, products = loop.size, loop.multiply_adds
        found = sum(listing.code[at].multiply_adds for at in own)
        copies = min(max(round(found / products), 1), written.turns) if products else 1
        misfit = abs(math.log((len(own) + 10) / (size * copies + 10)))
        runs = [(at, 1.0) for at in own] + [each for _, runs in inner for each in runs]
        turns = written.turns // copies
        yield misfit + sum(x for x, _ in inner), [(at, times * turns) for at, times in runs]
