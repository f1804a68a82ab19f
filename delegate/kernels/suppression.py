"""Greedy non-maximum suppression, over one list of scores or over one for each class.

Each turn picks the best score of all, and lowers or strikes the scores of what overlaps its box in
that list. So there are as many turns as detections, and nothing is sorted. The best score of each
block of a list is kept, so that picking is quick and spent blocks are passed over.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from delegate.codegen import maths
from delegate.codegen.index import Index, block_start
from delegate.codegen.maths import Number, where
from delegate.codegen.permutations import across_lanes
from delegate.codegen.scalars import FLOAT32, INT32
from delegate.codegen.values import Value, lane_numbers, literal
from delegate.graph import Tensor
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.sizes import ceil_div, power_of_two_within
from delegate.symbolic import least, lesser

SIDES = 4
STRUCK = -math.inf  # the score of a box that is out of the running
NONE = -1  # the pick, once all are
BLOCK_VECTORS = 8
MOST_TURNS = 10_000
LAUNCHES_A_TURN = 3  # to pick, to strike and to write back

ReadScores = Callable[[TensorKernel, Index, Index, int], Value]  # of a list, a box and lanes


class Box(NamedTuple):
    """The sides of a box, for kernels and references alike."""

    top: Number
    left: Number
    bottom: Number
    right: Number

    @property
    def is_inside_out(self) -> Number:
        return (self.top > self.bottom) | (self.left > self.right)

    @property
    def area(self) -> Number:
        return (self.bottom - self.top) * (self.right - self.left)

    def intersection_over_union(self, other: "Box") -> Number:
        height = maths.minimum(self.bottom, other.bottom) - maths.maximum(self.top, other.top)
        width = maths.minimum(self.right, other.right) - maths.maximum(self.left, other.left)
        shared = maths.maximum(height, 0.0) * maths.maximum(width, 0.0)
        return where(shared > 0, maths.divide(shared, self.area + other.area - shared), 0.0)


# The new scores of some boxes, given the chosen box, theirs, their scores, and which is the chosen.
Rescore = Callable[[TensorKernel, Box, Box, Value, Value], Value]


def load_box(k: TensorKernel, boxes: Tensor, at: Index, lanes: int = 1) -> Box:
    """Loads boxes from a [side, box] tensor."""
    return Box(*(k.load(boxes, at + side * boxes.shape[1], lanes) for side in range(SIDES)))


def lanes_for(k: TensorKernel, count: int) -> int:
    """The widest vector that is sure to fit in some elements, of which there is at least one."""
    return min(k.schedule.lanes, power_of_two_within(max(least(count), 1)))


@contextmanager
def over_vectors(k: TensorKernel, count: int) -> Iterator[Index]:
    """A loop of `lanes_for` elements a turn, in which the last two vectors may overlap."""
    with k.loop(ceil_div(count, lanes_for(k, count))) as turn:
        yield block_start(turn, lanes_for(k, count), count)


def _positions(start: Index, lanes: int) -> Value:
    return lane_numbers(lanes) + start.value


def _first_best(k: TensorKernel, scores: Tensor, start: Index, count: int) -> tuple[Value, Index]:
    """The best of some scores, and how far it is from their start."""
    lanes = lanes_for(k, count)
    best, place = k.variable(literal(STRUCK, FLOAT32, lanes)), k.variable(literal(0, INT32, lanes))
    with over_vectors(k, count) as at:
        score = k.load(scores, start + at, lanes)
        k.assign(place, where(score > best, _positions(at, lanes), place))
        k.assign(best, maths.maximum(best, score))
    top = k.variable(across_lanes(maths.maximum, best))
    first = k.variable(across_lanes(maths.minimum, where(best < top, count, place)))
    return top, Index.from_data(first, count)


class Suppression:
    """The launches of a non-maximum suppression.

    A kernel cannot write what it reads, so a list is struck by way of a copy.
    """

    def __init__(
        self,
        lowering: Lowering,
        boxes: Tensor,
        turns: int,
        rescore: Rescore,
        lists: int = 1,
        most_of_a_list: int = MOST_TURNS,
    ) -> None:
        self._lowering, self._boxes, self._rescore = lowering, boxes, rescore
        self._turns, self._most_of_a_list = turns, most_of_a_list
        self._lists, self._count, lanes = lists, boxes.shape[1], lowering.schedule.lanes
        self._block = lesser(BLOCK_VECTORS * lanes, self._count)
        self._blocks = ceil_div(self._count, BLOCK_VECTORS * lanes)
        # To spare buffers, the scores are followed by each block's best, and the copy by whether
        # each of its blocks has changed.
        self._bests = Index(lists * self._count)
        self._scores = lowering.scratch((lists * (self._count + self._blocks),))
        self._copy = lowering.scratch((self._count + self._blocks,))
        # Each turn's position among the [list, box] scores, and its score.
        self.picks = lowering.scratch((ceil_div(turns, lanes) * lanes,), "int32")
        self.tops = lowering.scratch((turns,))

    def lower(self, read: ReadScores) -> None:
        lowering = self._lowering
        with lowering.kernel() as k, k.grid(self._blocks, self._lists) as (block, which):
            self._fill(k, which, block, partial(read, k, which))
        with lowering.repeat(self._turns) as timed:
            for build in (self._pick, self._strike, self._write_back):
                with lowering.kernel(0) as k:
                    build(k, k.argument(self._turns))
                timed.append(lowering.plan.launches[-1])

    def _start(self, block: Index) -> Index:
        return block_start(block, self._block, self._count)

    def _best_at(self, which: Index, block: Index) -> Index:
        return self._bests + which * self._blocks + block

    def _fill(
        self, k: TensorKernel, which: Index, block: Index, read: Callable[[Index, int], Value]
    ) -> None:
        best = k.variable(literal(STRUCK, FLOAT32, lanes_for(k, self._block)))
        with over_vectors(k, self._block) as offset:
            at = self._start(block) + offset
            score = read(at, best.lanes)
            k.write(self._scores, which * self._count + at, score)
            k.assign(best, maths.maximum(best, score))
        k.write(self._scores, self._best_at(which, block), across_lanes(maths.maximum, best))

    def _pick(self, k: TensorKernel, turn: Index) -> None:
        with k.grid(1):
            top, at = _first_best(k, self._scores, self._bests, self._lists * self._blocks)
            which, block = divmod(at, self._blocks)
            start = which * self._count + self._start(block)
            _, within = _first_best(k, self._scores, start, self._block)
            k.write(self.picks, turn, where(top > STRUCK, (start + within).value, NONE))
            k.write(self.tops, turn, top)

    @contextmanager
    def _after_pick(self, k: TensorKernel, turn: Index) -> Iterator[tuple[Index, Index, Index]]:
        """Yields the list and the box that were picked, and this thread's block."""
        with k.grid(self._blocks) as (block,):
            pick = k.load(self.picks, turn)
            with k.when(pick > NONE):
                which, box = divmod(Index.from_data(pick, self._lists * self._count), self._count)
                yield which, box, block

    def _strike(self, k: TensorKernel, turn: Index) -> None:
        lanes = lanes_for(k, self._block)
        with self._after_pick(k, turn) as (which, box, block):
            changed = k.variable(literal(0, FLOAT32, lanes))
            with k.when(k.load(self._scores, self._best_at(which, block)) > STRUCK):
                chosen, full = load_box(k, self._boxes, box), self._is_full(k, which, turn)
                k.hoist(*chosen)
                with over_vectors(k, self._block) as offset:
                    at = self._start(block) + offset
                    score = k.load(self._scores, which * self._count + at, lanes)
                    others = load_box(k, self._boxes, at, lanes)
                    is_chosen = maths.equal(_positions(at, lanes), box.value)
                    new = where(full, STRUCK, self._rescore(k, chosen, others, score, is_chosen))
                    k.write(self._copy, at, new)
                    k.assign(changed, where(maths.equal(new, score), changed, 1.0))
            k.write(self._copy, block + self._count, across_lanes(maths.maximum, changed))

    def _is_full(self, k: TensorKernel, which: Index, turn: Index) -> Value | bool:
        if self._most_of_a_list >= self._turns:
            return False
        taken = k.variable(literal(0, INT32, k.schedule.lanes))
        with over_vectors(k, self.picks.size) as at:
            pick, first = k.load(self.picks, at, taken.lanes), (which * self._count).value
            own = (pick >= first) & (pick < first + self._count)
            k.assign(taken, taken + maths.to_int(own & (_positions(at, taken.lanes) <= turn.value)))
        return k.variable(across_lanes(lambda a, b: a + b, taken) >= self._most_of_a_list)

    def _write_back(self, k: TensorKernel, turn: Index) -> None:
        with (
            self._after_pick(k, turn) as (which, _, block),
            k.when(k.load(self._copy, block + self._count) > 0),
        ):
            self._fill(k, which, block, partial(k.load, self._copy))
