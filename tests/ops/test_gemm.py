"""The choice between GEMM algorithms. test_weighted.py has the shapes that they must get right."""

from dataclasses import replace

import pytest

from delegate import get_backend
from delegate.codegen.target import GPU, Limits, Target
from delegate.ops import gemm
from delegate.ops.gemm.multiply_add import MultiplyAddGemm
from tests.ops.cases import case, check_cases, w, x
from tests.ops.test_weighted import int8


def test_products_whose_weights_pass_through_shared_memory(backend, monkeypatch):
    device, kernels = get_backend(backend).all_devices()[0], []
    if not device.target.limits.shared_bytes:
        pytest.skip("a processor has no shared memory")
    limits = replace(device.target.limits, integer_products=Limits().integer_products)
    schedules = Target.fitting(replace(GPU, workers=1), limits).alternatives()
    (sharing,) = (each for each in schedules if each.shared_depth)
    monkeypatch.setattr(device, "target", Target(limits, sharing))
    compile_ = device.compile
    monkeypatch.setattr(device, "compile", lambda x: kernels.extend(x) or compile_(x))
    layers = [
        case("CONV_2D", x(1, 7, 9, 16), w(20, 3, 3, 16), w(20), activation="RELU"),
        case("BATCH_MATMUL", x(2, 37, 32), x(2, 32, 19)),
        int8("CONV_2D", (1, 11, 7, 24), (40, 1, 1, 24)),
    ]
    check_cases(layers, backend)
    assert sum(bool(kernel.arrays) for kernel in kernels) == len(layers)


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
