"""Split-K: long sums with few results, which a GPU shares between the threads of a group."""

import numpy as np
import pytest

from delegate.modelbuilder import ModelBuilder
from delegate.targets.gpu import FAMILIES
from delegate.targets.target import Limits, Target
from tests.ops.cases import I8, build, case, check_cases, q, table, w, x
from tests.ops.test_weighted import conv, int8, uint8
from tests.support import check
from tests.transformers import layer_norm, rms_norm
from tools.targets.plans import launches_of
from tools.targets.weighting import longest_chain


@table(
    products=[
        case("FULLY_CONNECTED", x(1, 404), w(10, 404), w(10), activation="RELU"),
        case("FULLY_CONNECTED", x(3, 131), w(6, 131), w(6)),
        case("BATCH_MATMUL", x(2, 5, 200), x(2, 200, 7)),
        conv((1, 3, 3, 100), (5, 3, 2, 100)),
        int8("FULLY_CONNECTED", (2, 403), (9, 403)),
        uint8("CONV_2D", (1, 2, 2, 176), (3, 2, 2, 176)),
    ],
    reductions=[
        case("SOFTMAX", x(2, 1001)),
        case("SOFTMAX", x(3, 259, **I8), **q(1 / 256, -128)),
        case("L2_NORMALIZATION", x(5, 70)),
        case("REDUCE_MAX", x(3, 9001), [1]),
        case("MEAN", x(1, 13, 11, 10), [1, 2]),
        case("REDUCE_MIN", x(2100, 5, **I8), [0], **I8),
    ],
)
def test_they_give_the_stock_answer(cases, target):
    check_cases(cases, target)


def test_norms(target):
    model = ModelBuilder()
    model.output(layer_norm(model, model.input((3, 203))), rms_norm(model, model.input((1, 576))))
    check(model, target)


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_no_few_threads_are_left_with_long_loops(family, tmp_path):
    layers = [
        case("FULLY_CONNECTED", x(1, 2048), np.ones((2048, 2048), np.float32), None),
        case("SOFTMAX", x(2, 1001)),
        case("SOFTMAX", x(1, 49152)),
        case("MEAN", x(1, 56, 56, 32), [1, 2]),
    ]
    (path := tmp_path / "model.tflite").write_bytes(build(layers)[0].build())
    target = Target.fitting(family.schedule, Limits())
    kernels = [each.kernel for each in launches_of(path, target, float16=False)]
    assert len(kernels) >= len(layers)
    assert not [each for each in kernels if longest_chain(each) >= 128 and each.threads < 4096]
