"""Float16 arithmetic, on a device that has it, and where precision loss is allowed."""

import numpy as np
import pytest

from delegate import get_backend
from delegate.kernels.half_sums import Scaled
from delegate.modelbuilder import ModelBuilder
from tests.lowering.test_float16 import relative_error
from tests.support import convolve, create, infer, load, noise

pytestmark = pytest.mark.families


@pytest.fixture
def run_counting(target, monkeypatch):
    """Gives a model's answer, and how many of its layers were built to multiply in float16."""
    layers, scaled = [], Scaled.of
    monkeypatch.setattr(Scaled, "of", lambda *given: layers.append(given) or scaled(*given))

    def run(model, values):
        interpreter = load(model, gpu := create(target, precision_loss_allowed=True))
        (got,) = infer(interpreter, [values])
        (partition,) = gpu.report.partitions
        assert not partition.float32_calls
        return got, len(layers)

    return run


@pytest.fixture
def has_halves(request, target):
    own = getattr(get_backend(target).all_devices()[0], "target", None)
    found = bool(own and own.limits.half_arithmetic)
    assert found or not request.config.getoption("--half-arithmetic"), "no float16 arithmetic"
    return found


@pytest.fixture
def in_halves(has_halves, run_counting):
    """Runs a model, of which so many layers must multiply in float16."""
    if not has_halves:
        pytest.skip("the target has no float16 arithmetic")

    def run(model, values, layers=1):
        got, count = run_counting(model, values)
        assert count == layers
        return got

    return run


def stored(model, shape):
    """An input as a float16 tensor."""
    return model.op("REVERSE_V2", model.input(shape), [1])


def test_layers_stay_close_and_use_float16_only_if_the_device_has_it(has_halves, run_counting):
    model = ModelBuilder()
    x = convolve(model, stored(model, (1, 6, 7, 12)), 40, activation="RELU")
    x = model.op("DEPTHWISE_CONV_2D", x, noise(1, 5, 3, 40), noise(40))
    x = model.op("CONV_2D", x, noise(14, 4, 4, 20), noise(14))  # in two groups
    model.output(model.op("FULLY_CONNECTED", x, noise(7, 588), noise(7)))
    values = noise(1, 6, 7, 12)
    got, count = run_counting(model, values)
    assert relative_error(got, infer(load(model), [values])[0]) < 3e-3
    assert count == (4 if has_halves else 0)


@pytest.mark.large
def test_layers_that_fill_a_gpu_and_so_have_whole_tiles(in_halves):
    model, values = ModelBuilder(), noise(1, 57, 42, 68)
    x = convolve(model, stored(model, values.shape), 68, size=1, activation="RELU")
    x = model.op("DEPTHWISE_CONV_2D", x, noise(1, 3, 3, 68), noise(68))
    model.output(convolve(model, x, 22, stride=2))
    got, (want,) = in_halves(model, values, layers=3), infer(load(model), [values])
    np.testing.assert_allclose(got, want, rtol=0, atol=3e-3 * abs(want).max())


def test_a_sum_that_passes_float16s_range_is_still_right(in_halves):
    model, weights = ModelBuilder(), np.full((4, 4096), 3, np.float32)
    weights[1, 2048:] = -3
    model.output(model.op("FULLY_CONNECTED", stored(model, (1, 4096)), weights, None))
    got = in_halves(model, np.full((1, 4096), 60000, np.float32))
    np.testing.assert_allclose(got[0], 60000 * weights.sum(1), rtol=0, atol=3e-3 * 60000 * 3 * 4096)


def test_each_channel_keeps_its_digits_whatever_its_scale(in_halves):
    model, scales = ModelBuilder(), np.float32([1e-12, 1, 0, 1e12])
    weights, values = abs(noise(4, 1024)) * scales[:, None], abs(noise(2, 1024))
    model.output(model.op("FULLY_CONNECTED", stored(model, (2, 1024)), weights, None))
    np.testing.assert_allclose(in_halves(model, values), values[:, ::-1] @ weights.T, rtol=3e-3)
