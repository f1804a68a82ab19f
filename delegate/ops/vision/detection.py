"""The custom op that ends an SSD detector, and turns box encodings and scores into detections.

The fast mode thins the boxes by the score of each one's best class, and the regular mode thins each
class apart. Slots past the last detection are zero, where the stock kernel may leave them.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from delegate.codegen import maths
from delegate.codegen.index import Index, block_start
from delegate.codegen.maths import Number, where
from delegate.codegen.permutations import across_lanes
from delegate.codegen.scalars import FLOAT32, INT32
from delegate.codegen.values import Value, literal, stack
from delegate.errors import require
from delegate.graph import Array, Node, Shape, Tensor
from delegate.graph.params import DetectionParams
from delegate.kernels.suppression import (
    LAUNCHES_A_TURN,
    MOST_TURNS,
    NONE,
    SIDES,
    STRUCK,
    Box,
    ReadScores,
    Suppression,
    lanes_for,
    load_box,
    over_vectors,
)
from delegate.lowering import numerics
from delegate.lowering.context import Lowering
from delegate.lowering.tensor_kernel import TensorKernel
from delegate.ops.base import (
    FLOAT,
    Fusion,
    Op,
    Signature,
    check_positive,
    check_type,
    register,
)
from delegate.sizes import ceil_div
from delegate.symbolic import assume_at_least, same, same_shape

SMALLEST_SCALE = 1e-20  # the stock kernel divides by it in float64


@register("TFLite_Detection_PostProcess")
class DetectionPostProcess(Op):
    """An op from encodings, scores and anchors to boxes, classes, scores and their count."""

    signature = Signature(("float32", "uint8"), (3, 3), outputs=4)
    fusion = Fusion.NONE
    unrolls = True

    def check(self, node: Node) -> None:
        (encodings, scores, anchors), params = node.present_inputs, node.params_as(DetectionParams)
        self.check_types([encodings, anchors])
        self.check_types([scores])
        for output in node.outputs:
            check_type(output, FLOAT)
        for name in ("max_detections", "max_classes_per_detection", "num_classes"):
            check_positive(name, getattr(params, name))
        check_positive("detections_per_class", _most_of_a_list(params))
        count, threshold = params.max_detections, params.nms_iou_threshold
        require(
            count <= MOST_TURNS,
            f"it has {count:,} detections, past our limit of {MOST_TURNS:,}",
        )
        require(
            0 < threshold <= 1, f"its nms_iou_threshold is {threshold}; we take over 0, up to 1"
        )
        scales = params.y_scale, params.x_scale, params.h_scale, params.w_scale
        require(min(map(abs, scales)) > SMALLEST_SCALE, "one of its scales is too near 0")
        require(anchors.data is None or anchors.size, "it has no anchors")

    def work(self, node: Node) -> int:
        return 8 * (node.input(0).size + node.input(1).size)

    def unrolled_launches(self, node: Node) -> int:
        return LAUNCHES_A_TURN * node.params_as(DetectionParams).max_detections

    def shapes(self, node: Node) -> list[Shape]:
        (encodings, scores, anchors), params = node.present_inputs, node.params_as(DetectionParams)
        require(encodings.rank == scores.rank == anchors.rank + 1 == 3, "its ranks must be 3, 3, 2")
        batch, count, length = encodings.shape
        require(same(batch, 1) and count and length >= SIDES, "it takes one image's boxes")
        require(same_shape(scores.shape[:2], (1, count)), "it needs scores for each box")
        require(anchors.size >= count * SIDES, "it needs an anchor for each box")
        background = scores.shape[2] - params.num_classes
        require(0 <= background <= 1, f"it needs scores for {params.num_classes} classes")
        slots = params.max_detections * params.max_classes_per_detection
        return [(1, slots, SIDES), (1, slots), (1, slots), (1,)]

    def reference(self, node: Node, *values: Any) -> list[Array]:
        ((encodings,), (scores,), anchors), params = values, node.params_as(DetectionParams)
        anchors = anchors.ravel()[: len(encodings) * SIDES].reshape(-1, SIDES)
        boxes = _decoded(params, encodings.T[:SIDES], anchors.T)
        require(not boxes.is_inside_out.any(), _inside_out(node))
        scores = scores[:, -params.num_classes :]
        lists = scores.T if params.use_regular_nms else np.fmax.reduce(scores, axis=1)[None]
        picks = _pick_by_reference(params, boxes, _in_the_running(params, lists))
        return Results(node).reference(picks[picks > NONE], boxes, scores)

    def lower(self, node: Node, lowering: Lowering) -> None:
        params = node.params_as(DetectionParams)
        assume_at_least(node.input(0).shape[1], lowering.schedule.lanes)  # for `lanes_for`
        boxes = _decode_boxes(lowering, node)
        if params.use_regular_nms:
            lists, read = params.num_classes, _scores_by_class(node)
        else:
            lists, read = 1, _best_scores(lowering, node)

        def rescore(_: TensorKernel, *arguments: Any) -> Number:
            return _rescored(params, *arguments)

        turns, most = params.max_detections, _most_of_a_list(params)
        suppression = Suppression(lowering, boxes, turns, rescore, lists, most)
        suppression.lower(read)
        Results(node).lower(lowering, suppression.picks, boxes)


def _most_of_a_list(params: DetectionParams) -> int:
    return params.detections_per_class if params.use_regular_nms else params.max_detections


def _rescored(
    params: DetectionParams, chosen: Box, others: Box, score: Number, is_chosen: Number
) -> Number:
    threshold = params.nms_iou_threshold  # rounding must not take an overlap past 1
    overlaps = (chosen.intersection_over_union(others) > threshold) & (threshold < 1)
    return where(overlaps | is_chosen, STRUCK, score)


def _inside_out(node: Node) -> str:
    return f"{node} has an anchor of negative size"


def _decoded(params: DetectionParams, encoding: Sequence[Number], anchor: Sequence[Number]) -> Box:
    """Decodes a box. Its encoding and its anchor have a centre's y and x, a height and a width."""
    scales = params.y_scale, params.x_scale, params.h_scale, params.w_scale
    scaled = [each / scale for each, scale in zip(encoding, scales, strict=True)]
    y, x = (maths.multiply_add(scaled[axis], anchor[axis + 2], anchor[axis]) for axis in (0, 1))
    down, across = (0.5 * maths.exp(scaled[axis]) * anchor[axis] for axis in (2, 3))
    return Box(y - down, x - across, y + down, x + across)


def _pick_by_reference(params: DetectionParams, boxes: Box, scores: Array) -> Array:
    """Suppresses in NumPy, and gives each turn's position among the [list, box] scores.

    Ties go to the first.
    """
    scores, picks = scores.copy(), np.full(params.max_detections, NONE)
    for turn in range(params.max_detections):
        best = int(scores.argmax())
        which, box = divmod(best, scores.shape[1])
        if scores[which, box] == STRUCK:
            break
        picks[turn] = best
        full = np.count_nonzero(picks // scores.shape[1] == which) >= _most_of_a_list(params)
        chosen = Box(*(side[box] for side in boxes))
        is_chosen = np.arange(scores.shape[1]) == box
        scores[which] = (
            STRUCK if full else _rescored(params, chosen, boxes, scores[which], is_chosen)
        )
    return picks


def _in_the_running(params: DetectionParams, score: Number) -> Number:
    return where(score >= params.nms_score_threshold, score, STRUCK)


def _column(k: TensorKernel, tensor: Tensor, at: Index, stride: int, lanes: int) -> Value:
    return numerics.decode(tensor, stack([k.load(tensor, at + x * stride) for x in range(lanes)]))


def _decode_boxes(lowering: Lowering, node: Node) -> Tensor:
    """Adds the launch that decodes the boxes, and returns them as [side, box]."""
    _, count, length = node.input(0).shape
    boxes = lowering.scratch((SIDES, count))
    with lowering.kernel() as k, k.grid(ceil_div(count, lanes := lanes_for(k, count))) as (block,):
        at = block_start(block, lanes, count)
        encoding, anchor = (
            [_column(k, tensor, at * stride + side, stride, lanes) for side in range(SIDES)]
            for tensor, stride in ((node.input(0), length), (node.input(2), SIDES))
        )
        box = _decoded(node.params_as(DetectionParams), encoding, anchor)
        wrong = across_lanes(maths.maximum, maths.to_int(box.is_inside_out))
        k.status.fail_when(wrong > 0, _inside_out(node))
        for side, value in enumerate(box):
            k.write(boxes, at + side * count, value)
    return boxes


def _scores_by_class(node: Node) -> ReadScores:
    params, scores, length = node.params_as(DetectionParams), node.input(1), node.input(1).shape[2]

    def read(k: TensorKernel, which: Index, box: Index, lanes: int) -> Value:
        at = (box + 1) * length - params.num_classes + which
        return _in_the_running(params, _column(k, scores, at, length, lanes))

    return read


def _best_scores(lowering: Lowering, node: Node) -> ReadScores:
    params, scores = node.params_as(DetectionParams), node.input(1)
    (_, count, length), classes = scores.shape, params.num_classes
    lists = lowering.scratch((1, count))
    lowest = literal(STRUCK, FLOAT32) if scores.dtype == "float32" else literal(0, INT32)
    with lowering.kernel() as k, k.grid(count) as (box,):
        best = k.variable(lowest.splat(lanes_for(k, classes)))
        with over_vectors(k, classes) as at:
            score = k.load(scores, box * length + (length - classes) + at, best.lanes)
            k.assign(best, maths.maximum(best, score))
        score = numerics.decode(scores, across_lanes(maths.maximum, best))
        k.write(lists, box, _in_the_running(params, score))
    return lambda k, _, box, lanes: k.load(lists, box, lanes)


class Results:
    """The filling of a detector's outputs from the picks.

    A detection has several slots. The fast mode fills them with its best classes, in order.
    """

    def __init__(self, node: Node) -> None:
        self._node, self._params = node, node.params_as(DetectionParams)
        self._turns, self._slots = (
            self._params.max_detections,
            self._params.max_classes_per_detection,
        )
        self._regular, self._classes = self._params.use_regular_nms, self._params.num_classes
        self._filled = 1 if self._regular else min(self._slots, self._classes)
        _, self._count, self._length = node.input(1).shape

    def _slot(self, turn: Number, rank: Number) -> Number:
        return rank * self._turns + turn if self._regular else turn * self._slots + rank

    def reference(self, picks: Array, boxes: Box, scores: Array) -> list[Array]:
        which, chosen = np.divmod(picks[:, None], self._count)
        if not self._regular:
            which = np.argsort(-scores[chosen[:, 0]], kind="stable")[:, : self._filled]
        slots = self._slot(np.arange(len(picks))[:, None], np.arange(self._filled))
        results = [np.zeros(output.shape[1:], np.float32) for output in self._node.outputs[:3]]
        found = np.stack(boxes, axis=1)[chosen], which, scores[chosen, which]
        for result, values in zip(results, found, strict=True):
            result[slots] = values
        return [*results, np.array([len(picks)], np.float32)]

    def lower(self, lowering: Lowering, picks: Tensor, boxes: Tensor) -> None:
        node = self._node
        with lowering.kernel() as k, k.grid(self._turns, self._slots) as (turn, rank):
            found, _, box = self._pick(k, picks, turn)
            for side, value in enumerate(load_box(k, boxes, box)):
                at = self._slot(turn, rank) * SIDES + side
                k.write(node.output, at, where(found & (rank < self._filled), value, 0.0))
        with lowering.kernel() as k, k.grid(self._turns) as (turn,):
            self._write_classes(k, picks, turn)
        with lowering.kernel() as k, k.grid(1):
            count = k.variable(literal(0, FLOAT32))
            with k.loop(self._turns) as turn:
                k.assign(count, count + maths.to_float(self._pick(k, picks, turn)[0]))
            k.write(node.outputs[3], Index(), count)

    def _pick(self, k: TensorKernel, picks: Tensor, turn: Index) -> tuple[Value, Index, Index]:
        """Loads a turn's pick: whether there is one, its list and its box."""
        pick, lists = k.load(picks, turn), self._classes if self._regular else 1
        which, box = divmod(Index.from_data(pick, lists * self._count), self._count)
        return pick > NONE, which, box

    def _write_classes(self, k: TensorKernel, picks: Tensor, turn: Index) -> None:
        found, which, box = self._pick(k, picks, turn)
        scores, first = self._node.input(1), (box + 1) * self._length - self._classes
        label = k.variable(which.value if self._regular else literal(-1, INT32))
        score = k.variable(
            k.load_real(scores, first + which) if self._regular else literal(math.inf, FLOAT32)
        )
        with k.loop(self._slots) as rank:
            shown = found & (rank < self._filled)
            with k.when(shown & (not self._regular)):
                last_label, last_score = k.variable(label), k.variable(score)
                k.assign(score, literal(STRUCK, FLOAT32))
                with k.loop(self._classes) as other:
                    own = k.load_real(scores, first + other)
                    later = (own < last_score) | ((own <= last_score) & (other.value > last_label))
                    better = k.variable(later & (own > score))
                    k.assign(label, where(better, other.value, label))
                    k.assign(score, where(better, own, score))
            for output, value in zip(self._node.outputs[1:3], (label, score), strict=True):
                k.write(output, self._slot(turn, rank), where(shown, maths.to_float(value), 0.0))
