"""The choice between GEMM algorithms. test_weighted.py has the shapes that they must get right."""

from dataclasses import replace

import numpy as np
import pytest

from delegate import get_backend
from delegate.kernels import gemm
from delegate.kernels.gemm.multiply_add import MultiplyAddGemm
from delegate.targets.gpu import family_of
from delegate.targets.target import Limits
from tests.ops.cases import I8, build, case, check_cases, given, q, table, w, x
from tests.ops.test_weighted import conv, int8, transposed, uint8
from tests.support import create, emitted_kernels, load


def test_products_whose_operands_pass_through_shared_memory(backend, monkeypatch):
    device, kernels = get_backend(backend).all_devices()[0], []
    if not device.target.limits.shared_bytes:
        pytest.skip("a processor has no shared memory")
    limits = replace(device.target.limits, integer_products=Limits().integer_products)
    sharing = replace(family_of("NVIDIA").schedule, workers=1)
    monkeypatch.setattr(device, "target", device.target.refitted(sharing, limits))
    kernels = emitted_kernels(monkeypatch)
    layers = [
        case("CONV_2D", x(1, 9, 15, 16), w(60, 3, 2, 16), w(60), activation="RELU"),
        case("BATCH_MATMUL", x(2, 61, 32), x(2, 32, 63)),
        int8("CONV_2D", (1, 11, 11, 24), (64, 1, 1, 24)),
    ]
    check_cases(layers, backend)
    assert sum(len(kernel.arrays) == 2 for kernel in kernels) == len(layers)


def matmul(left, right, adj_y=False, kind=None):
    if kind:
        return case("BATCH_MATMUL", x(*left, **I8), x(*right, **kind), adj_y=adj_y, **q(0.9, 5))
    return case("BATCH_MATMUL", x(*left), x(*right), adj_y=adj_y)


def at_run_time(layer):
    inputs = [replace(each, constant=False) for each in layer.inputs[:2]]
    return case(layer.op, *inputs, *layer.inputs[2:], **layer.params)


@table(
    few_columns=[
        conv((1, 9, 11, 13), (3, 3, 5, 13), activation="RELU"),
        conv((2, 3, 3, 32), (1, 3, 3, 32), dilation=2),
        conv((1, 2, 9, 40), (4, 3, 3, 20), dilation=30),
        transposed((1, 4, 5, 19), (2, 3, 3, 19), [1, 8, 10, 2], stride=2),
        int8("CONV_2D", (1, 9, 11, 7), (3, 3, 3, 7)),
        uint8("FULLY_CONNECTED", (40, 33), (1, 33)),
    ],
    read_in_place=[
        matmul((3, 1, 37), (3, 21, 37), adj_y=True),
        matmul((2, 1, 2, 64), (2, 3, 9, 64), adj_y=True),
        matmul((3, 1, 37), (3, 37, 43)),
        matmul((3, 1, 37), (3, 41, 37), adj_y=True, kind=q(0.02, 9)),
        matmul((3, 1, 37), (3, 37, 41), kind=q(0.02, 9)),
    ],
    packed_at_run_time=[
        matmul((2, 19, 22), (2, 37, 22), adj_y=True, kind=q(0.02, 9)),
        matmul((2, 19, 23), (23, 37), kind=q(0.02)),
        matmul((39, 8), (8, 3), kind=q(0.02, -100)),
        at_run_time(uint8("CONV_2D", (1, 7, 7, 3), (7, 3, 3, 3))),
        matmul((70, 9), (9, 21)),
    ],
)
def test_shapes_that_have_their_own_algorithms(cases, target):
    check_cases(cases, target)


@pytest.mark.parametrize(("right", "adj_y"), [((4, 50, 64), True), ((4, 64, 50), False)])
def test_a_vector_meets_a_run_time_matrix_with_no_packing(right, adj_y, backend):
    (model, _, _), gpu = build([matmul((4, 1, 64), right, adj_y)]), create(backend)
    interpreter = load(model, gpu)
    assert gpu.report.partitions[0].launches == 1, interpreter


def test_an_input_that_two_vectors_share_may_be_infinite():
    values = np.where(np.arange(21) == 10, np.inf, 1)
    check_cases([case("FULLY_CONNECTED", given([values]), w(2, 21), None)], "cpu", xnnpack=True)


def test_an_added_algorithm_takes_just_what_it_suits(monkeypatch):
    taken = []

    class OneRow(MultiplyAddGemm):
        @classmethod
        def suits(cls, lowering, product):
            return product.rows == (1,)

        def lower(self):
            taken.append(self.gemm.columns)
            super().lower()

    monkeypatch.setattr(gemm, "ALGORITHMS", (OneRow, *gemm.ALGORITHMS))
    layers = [case("FULLY_CONNECTED", x(n, 9), w(n + 4, 9), w(n + 4)) for n in (1, 3)]
    check_cases(layers, "cpu")
    assert taken == [5]
