"""Non-maximum suppression of plain boxes, with results of a fixed length that end in zeros."""

from typing import Any, NamedTuple

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index
from delegate.codegen.maths import Number, where
from delegate.codegen.scalars import INT32
from delegate.codegen.values import Value, literal
from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.kernels.suppression import (
    LAUNCHES_A_TURN,
    MOST_TURNS,
    NONE,
    SIDES,
    STRUCK,
    Box,
    Suppression,
)
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import FLOAT, Fusion, Op, Signature, check_type, register
from delegate.symbolic import assume_at_least, same_shape

FIRST_SETTING = 3  # among the inputs


class Settings(NamedTuple):
    """The scalar inputs, for kernels and references alike."""

    most_overlap: Number
    least_score: Number
    sigma: Number = 0.0  # over zero, a box that overlaps less than the most still loses score

    def in_the_running(self, score: Number) -> Number:
        return where(score > self.least_score, score, STRUCK)

    def rescored(self, chosen: Box, others: Box, score: Number) -> Number:
        """The scores after a box is chosen. One with no area overlaps nothing, not even itself."""
        has_area = (chosen.area > 0) & (others.area > 0)
        overlap = where(has_area, chosen.intersection_over_union(others), 0.0)
        if isinstance(self.sigma, Value) or self.sigma > 0:
            decay = maths.exp(maths.divide(-0.5, self.sigma) * overlap * overlap)
            is_soft = (overlap > 0) & (self.sigma > 0)
            score = self.in_the_running(where(is_soft, score * decay, score))
        return where(overlap >= self.most_overlap, STRUCK, score)


def _upright(y0: Number, x0: Number, y1: Number, x1: Number) -> Box:
    """The box that has two points as opposite corners."""
    lows = maths.minimum(y0, y1), maths.minimum(x0, x1)
    return Box(*lows, maths.maximum(y0, y1), maths.maximum(x0, x1))


@register("NON_MAX_SUPPRESSION_V4")
class NonMaxSuppression(Op):
    """An op from boxes, scores, a count and two thresholds to the chosen boxes and their number."""

    signature = Signature(FLOAT, (5, 5), outputs=2, static=(2,), static_types=("int32",))
    fusion = Fusion.NONE
    unrolls = True

    def check(self, node: Node) -> None:
        indices, *scores, count = node.outputs
        self.check_types([*self.data_inputs(node), *scores])
        check_type(indices, ("int32",))
        check_type(count, ("int32",))
        if node.input(2).data is not None:
            self.turns(node)

    def turns(self, node: Node) -> int:
        require(node.input(2).size == 1, "it needs one count")
        count = int(node.integers(2)[0])
        require(0 <= count <= MOST_TURNS, f"it chooses {count:,} boxes; we take to {MOST_TURNS:,}")
        return count

    def work(self, node: Node) -> int:
        return 64 * node.input(0).size

    def unrolled_launches(self, node: Node) -> int:
        return 0 if node.input(2).data is None else LAUNCHES_A_TURN * self.turns(node)

    def shapes(self, node: Node) -> list[Shape]:
        boxes, scores, *scalars = node.present_inputs
        fits = scores.rank == 1 and same_shape(boxes.shape, (scores.size, SIDES))
        require(fits, "it needs a list of boxes, and a score for each")
        require(not any(each.rank for each in scalars), "its count and thresholds must be scalars")
        return [*[(self.turns(node),)] * (len(node.outputs) - 1), ()]

    def reference(self, node: Node, *values: Any) -> list[Array]:
        boxes, settings = _upright(*values[0].T), Settings(*values[FIRST_SETTING:])
        require(not settings.sigma < 0, _bad_sigma(node))
        scores, count = settings.in_the_running(values[1]), 0
        indices, tops = np.zeros(self.turns(node), np.int32), np.zeros(self.turns(node), np.float32)
        most = min(len(indices), int(np.count_nonzero(scores > STRUCK)))
        while count < most and scores.max() > STRUCK:
            best = int(scores.argmax())
            indices[count], tops[count], count = best, scores[best], count + 1
            scores = settings.rescored(Box(*(side[best] for side in boxes)), boxes, scores)
        return [*[indices, tops][: len(node.outputs) - 1], np.array(count, np.int32)]

    def lower(self, node: Node, lowering: Lowering) -> None:
        if node.input(1).size and self.turns(node):
            assume_at_least(node.input(1).size, lowering.schedule.lanes)  # for `lanes_for`
            _Launches(node, lowering, self.turns(node)).add()
            return
        for output in (each for each in node.outputs if each.size):
            with lowering.kernel() as k, k.grid(output.size) as (at,):
                zero = literal(0, INT32)
                k.write(output, at, maths.to_float(zero) if output.dtype == "float32" else zero)


@register("NON_MAX_SUPPRESSION_V5")
class SoftNonMaxSuppression(NonMaxSuppression):
    """The form that also takes a sigma, and gives the chosen boxes' scores."""

    signature = Signature(FLOAT, (6, 6), outputs=3, static=(2,), static_types=("int32",))


def _bad_sigma(node: Node) -> str:
    return f"{node} has a negative sigma"


class _Launches:
    """The kernels around a suppression.

    To spare buffers, each setting that arrives at run time starts a further row of the boxes.
    """

    def __init__(self, node: Node, lowering: Lowering, turns: int) -> None:
        self._node, self._lowering, self._turns = node, lowering, turns
        self._count, self._given = node.input(1).size, node.present_inputs[FIRST_SETTING:]
        self._boxes = lowering.scratch((SIDES + len(self._given), self._count))

    def add(self) -> None:
        node, lowering = self._node, self._lowering
        self._prepare()
        suppression = Suppression(lowering, self._boxes, self._turns, self._rescored)
        suppression.lower(lambda k, _, box, lanes: self._scores(k, box, lanes))
        self._count_results(suppression.picks)
        for output, found in zip(
            node.outputs[:-1], (suppression.picks, suppression.tops), strict=False
        ):
            with lowering.kernel() as k, k.grid(self._turns) as (turn,):
                is_filled = turn.value < k.load(node.outputs[-1], Index())
                k.write(output, turn, where(is_filled, k.load(found, turn), 0))

    def _prepare(self) -> None:
        with self._lowering.kernel() as k, k.grid(self._count) as (box,):
            corners = (k.load(self._node.input(0), box * SIDES + at) for at in range(SIDES))
            for row, value in enumerate(_upright(*corners)):
                k.write(self._boxes, box + row * self._count, value)
        for row, given in enumerate(self._given, SIDES):
            is_sigma = row == SIDES + Settings._fields.index("sigma")
            if given.data is None or (is_sigma and given.data < 0):
                with self._lowering.kernel() as k, k.grid(1):
                    k.write(self._boxes, Index(row * self._count), value := k.load(given, Index()))
                    if is_sigma:
                        k.status.fail_when(value < 0, _bad_sigma(self._node))

    def _settings(self, k: TensorKernel) -> Settings:
        def setting(row: int, given: Tensor) -> Number:
            is_known = given.data is not None
            return (
                float(given.elements) if is_known else k.load(self._boxes, Index(row * self._count))
            )

        return Settings(*(setting(*each) for each in enumerate(self._given, SIDES)))

    def _scores(self, k: TensorKernel, box: Index, lanes: int) -> Number:
        return self._settings(k).in_the_running(k.load(self._node.input(1), box, lanes))

    def _rescored(
        self, k: TensorKernel, chosen: Box, others: Box, score: Value, _: Value
    ) -> Number:
        return self._settings(k).rescored(chosen, others, score)

    def _count_results(self, picks: Tensor) -> None:
        """A box may be chosen again and again, but there are no more results than candidates."""
        with self._lowering.kernel() as k, k.grid(1) as (at,):
            found, candidates = k.variable(literal(0, INT32)), k.variable(literal(0, INT32))
            with k.loop(self._turns) as turn:
                k.assign(found, found + maths.to_int(k.load(picks, turn) > NONE))
            with k.loop(self._count) as box:
                k.assign(candidates, candidates + maths.to_int(self._scores(k, box, 1) > STRUCK))
            k.write(self._node.outputs[-1], at, maths.minimum(found, candidates))
