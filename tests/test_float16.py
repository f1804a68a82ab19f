"""precision_loss_allowed: half the memory, and never a ruined answer."""

import numpy as np
import pytest

from delegate import get_backend
from delegate.backends.base import KernelDevice
from delegate.modelbuilder import ModelBuilder
from tests.support import assert_same, check, convolve, create, infer, load, noise

SIZE = 301  # odd, so that a vector ends inside a word


def relative_error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def scaled_there_and_back(factor):
    """The reversal keeps the scaled tensor from being fused away."""
    model = ModelBuilder()
    scaled = model.op("MUL", model.input((SIZE,)), factor)
    model.output(model.op("DIV", model.op("REVERSE_V2", scaled, [0]), factor))
    return model, scaled


@pytest.fixture
def halving(target):
    device = get_backend(target).all_devices()[0]
    if isinstance(device, KernelDevice) and not device.target.limits.float16:
        pytest.skip("the processor has no float16 instructions")


@pytest.mark.parametrize("target", ["cpu-sse2"], indirect=True)
def test_a_processor_without_float16_stays_in_float32(target):
    report = check(scaled_there_and_back(100.0)[0], target, precision_loss_allowed=True)
    assert report.partitions[0].precision == "float32"


def test_memory_halves_and_the_answer_stays_close(target, halving):
    model = ModelBuilder()
    x = convolve(model, model.input((1, 9, 9, 1)), 32)
    x = model.op("DEPTHWISE_CONV_2D", convolve(model, x, 30), noise(1, 3, 3, 30), noise(30))
    model.output(model.op("MEAN", x, [1, 2]))
    inputs, gpus = (
        [noise(1, 9, 9, 1)],
        [create(target, precision_loss_allowed=b) for b in (False, True)],
    )
    interpreters = [load(model, gpu) for gpu in gpus]
    (exact,), (close,) = (infer(each, inputs) for each in interpreters)
    assert 0 < relative_error(close, exact) < 3e-3
    assert gpus[1].report.memory_bytes < 0.6 * gpus[0].report.memory_bytes
    assert gpus[1].report.partitions[0].float32_calls == 0


@pytest.mark.parametrize("harm", [1e4, 1e-9], ids=["overflow", "underflow"])
def test_a_tensor_that_does_not_fit_moves_to_float32(target, halving, harm):
    model, scaled = scaled_there_and_back(100.0)
    gpu = create(target, precision_loss_allowed=True)
    interpreter, x = load(model, gpu), noise(SIZE)
    assert 0 < relative_error(infer(interpreter, [x])[0], x[::-1]) < 2e-3
    assert_same(infer(interpreter, [x * harm]), [x[::-1] * harm])
    assert relative_error(infer(interpreter, [x * harm])[0], x[::-1] * harm) < 2e-3
    (partition,) = gpu.report.partitions
    assert scaled.index in partition.float32_tensors and partition.float32_calls == 1
    assert partition.precision == "float16" and "stay in float32" in str(gpu.report)


def test_one_overflowing_element_is_found_even_if_the_output_hides_it(target):
    model = ModelBuilder()
    scaled = model.op("MUL", model.input((SIZE,)), 1000.0)
    model.output(model.op("DIV", 1e6, model.op("REVERSE_V2", scaled, [0])))
    x = np.ones(SIZE, np.float32)
    x[-1] = 100
    (got,) = infer(load(model, create(target, precision_loss_allowed=True)), [x])
    assert got[0] == pytest.approx(10)


def test_a_nan_caused_by_rounding_is_answered_in_float32(backend):
    model = ModelBuilder()
    stored = model.op("REVERSE_V2", model.op("NEG", model.input((4,))), [0])
    model.output(model.op("LOG", model.op("SUB", stored, 1.0)))
    gpu, inputs = create(backend, precision_loss_allowed=True), [np.full(4, -1.0001, np.float32)]
    interpreter = load(model, gpu)
    assert_same(infer(interpreter, inputs), infer(load(model), inputs))
    assert gpu.report.partitions[0].precision == "float32"


@pytest.mark.parametrize("scale", [1e6, 1e-9])
def test_weights_that_do_not_fit_stay_float32(backend, scale):
    model, weights, x = ModelBuilder(), noise(5, 8), noise(1, 8)
    weights[2] *= scale
    model.output(model.op("FULLY_CONNECTED", model.input(x.shape), weights, None))
    (got,) = infer(load(model, create(backend, precision_loss_allowed=True)), [x])
    assert got == pytest.approx(x @ weights.T, rel=1e-4, abs=0)
