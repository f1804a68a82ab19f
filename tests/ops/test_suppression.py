"""Non-maximum suppression of plain boxes, hard and soft."""

import numpy as np
import pytest

from tests.ops.cases import build, case, check_cases, given, table, x
from tests.support import create, infer, load


def suppress(boxes, count, *settings, scores=None):
    if isinstance(boxes, int | str):
        boxes = x(boxes, 4, span=(0, 1))  # whose corners are in any order
    scores = scores or x(boxes.shape[0], span=(0, 1))
    version, outputs = (5, ["float32"]) if len(settings) == 3 else (4, [])
    op = f"NON_MAX_SUPPRESSION_V{version}"
    return case(op, boxes, scores, count, *settings, dtypes=["int32", *outputs, "int32"])


OF_ANY_SIZE = [suppress("t*u", 4, 0.3, 0.2), suppress("t", 3, 0.5, 0.1, 0.4)]
WITH_A_LINE = given([[0, 0, 1, 1], [0, 0, 0, 1], [2, 2, 3, 3]]), given([0.9, 0.8, 0.7])


@table(
    hard=[
        suppress(300, 20, 0.4, 0.2),
        suppress(9, 12, given(0.2), given(0.5), given(0.0)),
        suppress(20, 3, 0.0, -9.0),
        suppress(5, 3, 0.5, 2.0),
        suppress(WITH_A_LINE[0], 5, 0.5, 0.0, scores=WITH_A_LINE[1]),
        suppress(0, 2, 0.5, 0.0, 0.0),
        suppress(4, 0, 0.5, 0.0),
    ],
    soft=[suppress(150, 15, 0.7, 0.3, 0.5), suppress(10, 10, 1.0, given(0.1), given(0.2))],
)
def test_suppression(cases, target):
    check_cases(cases, target)


def test_equal_scores_go_in_the_order_of_their_boxes(backend):
    apart = given(np.arange(40)[:, None] + [0, 0, 0.5, 0.5])
    model, inputs, _ = build([suppress(apart, 6, 0.5, 0.0, scores=given([0.5] * 40))])
    assert infer(load(model, create(backend)), inputs)[0].tolist() == list(range(6))


def test_a_negative_sigma_fails_the_call(backend):
    model, inputs, _ = build([suppress(5, 2, 0.5, 0.0, given(-1))])
    with pytest.raises(RuntimeError, match="negative sigma"):
        infer(load(model, create(backend)), inputs)
