"""Float16 arithmetic, on a device that has it, and where precision loss is allowed."""

import numpy as np
import pytest

from delegate import get_backend
from delegate.modelbuilder import ModelBuilder
from tests.lowering.test_float16 import relative_error
from tests.support import convolve, create, infer, load, noise


@pytest.fixture
def in_halves(target):
    """Runs a model, whose products must be in float16 just if the device can do that."""
    own = getattr(get_backend(target).all_devices()[0], "target", None)

    def run(model, values):
        gpu = create(target, precision_loss_allowed=True, profiling=True)
        interpreter = load(model, gpu)
        (got,) = infer(interpreter, [values])
        (partition,) = gpu.report.partitions
        count = sum("in float16" in each.schedule for each in partition.layers)
        assert bool(count) == bool(own and own.limits.half_arithmetic)
        assert not partition.float32_calls
        return got

    return run


def stored(model, shape):
    """An input as a float16 tensor."""
    return model.op("REVERSE_V2", model.input(shape), [1])


def test_layers_stay_close(in_halves):
    model = ModelBuilder()
    x = convolve(model, stored(model, (1, 6, 7, 12)), 40, activation="RELU")
    x = model.op("DEPTHWISE_CONV_2D", x, noise(1, 5, 3, 40), noise(40))
    x = model.op("CONV_2D", x, noise(14, 4, 4, 20), noise(14))  # in two groups
    model.output(model.op("FULLY_CONNECTED", x, noise(7, 588), noise(7)))
    values = noise(1, 6, 7, 12)
    assert relative_error(in_halves(model, values), infer(load(model), [values])[0]) < 3e-3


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
