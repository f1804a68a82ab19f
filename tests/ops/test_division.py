"""Float quotients and remainders are the stock kernels', however loosely a device divides."""

import numpy as np
import pytest

from delegate.codegen import maths
from delegate.codegen.operations import Operation
from delegate.codegen.values import Value, apply
from delegate.modelbuilder import ModelBuilder
from tests.ops.cases import case, check_cases, given, run_delegated
from tests.support import create, infer, load

AWKWARD = [
    *[(0.5, 0.1), (3, 0.1), (41, 41), (-7, 2), (1.7e9, 7), (1e9, 6.2831855), (-0.5, 0.1)],
    *[(1e-30, -1e30), (3e38, 3e38), (3e38, 3), (1e18, 1e-20), (0, -3), (6, -3), (1, 1e30)],
]


def operands():
    random = np.random.default_rng(0)
    whole = random.integers(1, 4000, (2, 300)).astype(np.float32)
    signs = random.choice([-1, 1], (2, 600))
    spread = signs * 2 ** random.uniform(-60, 60, signs.shape)
    fractions = random.uniform(0.01, 9, 300).astype(np.float32)
    multiples = [whole[0] * whole[1], whole[1]], [whole[0] * fractions, fractions]
    return list(np.hstack([np.transpose(AWKWARD), spread, *multiples]).astype(np.float32))


@pytest.fixture(params=[0, -3, 3], ids=["as it is", "too small", "too large"])
def loose_division(request, backend, monkeypatch):
    """GLSL, WGSL and OpenCL allow 2.5 units in the last place. Software drivers need none."""
    if not request.param:
        return
    if str(backend) not in ("OPENCL", "OPENGL", "VULKAN"):
        pytest.skip("its division is correctly rounded")

    def loose(a, b):
        quotient = apply(Operation.DIVIDE, a, b)
        moved = maths.bits_as_float(maths.float_bits(quotient) + request.param)
        return maths.where((abs(quotient) > 1e-37) & (abs(quotient) < 3e38), moved, quotient)

    monkeypatch.setattr(Value, "__truediv__", loose)


def test_quotients_and_remainders_are_exact(backend, loose_division):
    model, inputs = ModelBuilder(), operands()
    a, b = (model.input(each.shape) for each in inputs)
    model.output(*(model.op(op, a, b) for op in ("DIV", "FLOOR_MOD", "FLOOR_DIV")))
    got, want = run_delegated(model, inputs, backend), infer(load(model), inputs)
    np.testing.assert_array_equal(got[:2], want[:2])
    small = abs(want[2]) <= 2**24  # past this, a float cannot hold every integer
    np.testing.assert_array_equal(got[2][small], want[2][small])
    np.testing.assert_allclose(got[2], want[2], rtol=2**-23)


def test_a_quotient_that_is_then_rounded(backend, loose_division):
    model, x = ModelBuilder(), np.arange(1, 200, dtype=np.float32)
    a = model.input(x.shape)
    model.output(model.op("FLOOR", model.op("DIV", a, a)))
    model.output(model.op("CAST", model.op("DIV", model.op("MUL", a, 41.0), 41.0), dtype="int32"))
    ones, same = run_delegated(model, [x], backend)
    assert (ones == 1).all() and (same == x).all()


def test_zeros_infinities_and_the_widest_ratio(backend):
    a = given([1, -1, 0, np.inf, 2, -2, np.nan, 5, 0, 3e38])
    b = [np.inf, np.inf, 3, 2, -np.inf, np.nan, 1]
    remainders = case("FLOOR_MOD", a, given([*b, 0, 0, 3e-30]))
    check_cases([remainders, case("FLOOR_DIV", a, given([*b, 1, 2, 3e-30]))], backend)


def test_floor_division_by_zero_fails_as_it_does_in_the_stock_kernel(target):
    model, inputs = ModelBuilder(), [np.float32([1, 2, 3, 4]), np.float32([np.nan, 0, 2, 1])]
    model.output(model.op("FLOOR_DIV", model.input((4,)), model.input((4,))))
    for delegates, message in (([], "Division by 0"), ([create(target)], "divides by zero")):
        with pytest.raises(RuntimeError, match=message):
            infer(load(model, *delegates), inputs)
