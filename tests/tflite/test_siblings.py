"""An interpreter whose C++ objects are not laid out as we expect.

Moving where we look has the same effect as moving what we look for.
"""

import numpy as np
import pytest

from delegate.modelbuilder import ModelBuilder
from delegate.tflite import siblings
from tests.control import call, repeat, variables
from tests.support import check

OTHER_INTERPRETERS = {
    "its context ends sooner": ("SAME_LIBRARY", 0),
    "its nodes lie further on": ("SEARCHED_WORDS", siblings.NODES_TO_IO + 7),
    "its lists lie a word away": ("NODES_TO_IO", siblings.NODES_TO_IO + 1),
    "its lists lie a list away": ("NODES_TO_IO", siblings.NODES_TO_IO + 3),
}


def composite(model, x, y):
    return call(model, lambda body, a, b: [body.op("SUB", a, b)], x, y)[0]


def loop(model, x, y):
    return repeat(model, 3, lambda body, _, a, b: (body.op("SUB", a, b), b), x, y)[0]


def running_total(model, x, y):
    (total,) = variables(model, total=np.ones((2, 3), np.float32))
    total.assign(model, result := model.op("ADD", total.read(model), model.op("SUB", x, y)))
    return result


@pytest.mark.parametrize("interpreter", OTHER_INTERPRETERS)
@pytest.mark.parametrize(
    ("layer", "left"),
    [
        (composite, "STABLEHLO_COMPOSITE"),
        (loop, "WHILE"),
        (running_total, "CALL_ONCE VAR_HANDLE READ_VARIABLE VAR_HANDLE ASSIGN_VARIABLE"),
    ],
    ids=["composite", "loop", "variable"],
)
def test_a_caller_is_left_if_other_subgraphs_cannot_be_read(monkeypatch, interpreter, layer, left):
    model = ModelBuilder()
    model.output(model.op("TANH", layer(model, model.input((2, 3)), model.input((2, 3)))))
    check(model, "cpu")  # this interpreter itself lets us take every node

    monkeypatch.setattr(siblings, *OTHER_INTERPRETERS[interpreter])
    in_setup = ["VAR_HANDLE", "ASSIGN_VARIABLE"] * (layer is running_total)
    report = check(model, "cpu", left=[*left.split(), *in_setup])
    assert all(node.reason.endswith(siblings.UNREACHABLE) for node in report.left)
    assert report.subgraphs[0].partitions
