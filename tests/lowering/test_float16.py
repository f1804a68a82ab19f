"""precision_loss_allowed: half the memory, and never a ruined answer."""

import numpy as np
import pytest

from delegate import get_backend
from delegate.backends.base import KernelDevice
from delegate.lowering.halves import for_truncating
from delegate.modelbuilder import ModelBuilder
from tests.support import assert_same, check, convolve, create, infer, load, noise, unsupported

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


@pytest.mark.families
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


@pytest.mark.families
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
    model.output(model.op("MINIMUM", model.op("REVERSE_V2", scaled, [0]), 1e6))
    x = np.ones(SIZE, np.float32)
    x[-1] = 100
    (got,) = infer(load(model, create(target, precision_loss_allowed=True)), [x])
    assert got[0] == pytest.approx(1e5)


def test_a_nan_caused_by_rounding_is_answered_in_float32(backend):
    model = ModelBuilder()
    stored = model.op("REVERSE_V2", model.op("NEG", model.input((4,))), [0])
    model.output(model.op("SQRT", model.op("SUB", stored, 1.00005)))
    gpu, inputs = create(backend, precision_loss_allowed=True), [np.full(4, -1.0001, np.float32)]
    interpreter = load(model, gpu)
    assert_same(infer(interpreter, inputs), infer(load(model), inputs))
    assert gpu.report.partitions[0].precision == "float32"


def reversed_then(op, *more, **params):
    return lambda m, x: m.op(op, m.op("REVERSE_V2", m.op("NEG", x), [1]), *more, **params)


def rotary(model, positions):
    rates = (10000 ** -np.linspace(0.01, 1, 8)).astype(np.float32)[:, None]
    return model.op("SIN", model.op("FULLY_CONNECTED", positions, rates, None))


def log_power(model, frames):
    power, bank = model.op("SQUARE", frames), abs(noise(3, 8))
    return model.op("LOG", model.op("FULLY_CONNECTED", power, bank, np.full(3, 1e-10, "f")))


def normalised(model, frames):
    frames = model.op("FULLY_CONNECTED", frames, np.eye(8, dtype="f"), None)
    power = model.op("MEAN", model.op("SQUARE", frames), 1, keep_dims=True)
    return model.op("MUL", frames, model.op("RSQRT", power))


def sine_after_a_node_that_is_left(model, positions):
    angles = reversed_then("RESHAPE", [1, 2, 1, 4])(model, positions)
    return model.op("SIN", unsupported(model, angles))


POSITIONS = np.arange(4001, 4009, dtype=np.float32).reshape(8, 1)
ONE_QUIET_FRAME = noise(4, 8) * np.float32([[1], [1], [1e-7], [1]])


@pytest.mark.parametrize(
    ("build", "values"),
    [
        (rotary, POSITIONS),
        (sine_after_a_node_that_is_left, POSITIONS.T),
        (reversed_then("FLOOR_MOD", 7.0), POSITIONS.T),
        (reversed_then("EQUAL", -4001.0, dtype="bool"), POSITIONS.T),
        (reversed_then("CAST", dtype="int32"), POSITIONS.T),
        (log_power, ONE_QUIET_FRAME),
        (normalised, noise(4, 8) * np.float32([[1], [1], [1e-4], [1]])),
        (reversed_then("L2_NORMALIZATION"), ONE_QUIET_FRAME * 10),
    ],
    ids=["rotary", "left", "remainder", "equal", "cast", "log", "norm", "L2"],
)
@pytest.mark.parametrize("target", ["cpu", "cpu-numpy"], indirect=True)
def test_what_needs_its_digits_stays_in_float32(target, build, values):
    model = ModelBuilder()
    model.output(build(model, model.input(values.shape)))
    gpu = create(target, precision_loss_allowed=True)
    (got,), (want,) = (infer(load(model, *each), [values]) for each in ([gpu], []))
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-3)
    assert not any(partition.float32_calls for partition in gpu.report.partitions)


@pytest.mark.parametrize(
    "head",
    [
        lambda m, x: m.op("LOG", m.op("SOFTMAX", x)),
        lambda m, x: m.op("L2_NORMALIZATION", x),
        lambda m, x: m.op("CAST", m.op("MUL", x, 20.0), dtype="uint8"),
    ],
    ids=["log of softmax", "embedding", "pixels"],
)
def test_such_a_head_leaves_the_network_before_it_in_float16(head):
    model = ModelBuilder()
    x = convolve(model, convolve(model, model.input((1, 9, 9, 1)), 64), 64, stride=2)
    model.output(head(model, convolve(model, x, 2)))
    gpus = [create("cpu", precision_loss_allowed=allowed) for allowed in (False, True)]
    interpreters = [load(model, gpu) for gpu in gpus]
    assert interpreters and gpus[1].report.memory_bytes < 0.6 * gpus[0].report.memory_bytes


def test_few_weights_are_not_rounded(backend):
    model, weights, x = ModelBuilder(), abs(noise(32, 16)), abs(noise(1, 16))
    model.output(model.op("FULLY_CONNECTED", model.input(x.shape), weights, None))
    (got,) = infer(load(model, create(backend, precision_loss_allowed=True)), [x])
    assert got == pytest.approx(x @ weights.T, rel=1e-6)


def test_a_large_bias_keeps_the_digits_that_it_cancels():
    model, x = ModelBuilder(), 100 + noise(1, 64)
    stored = model.op("REVERSE_V2", model.input(x.shape), [1])
    model.output(model.op("FULLY_CONNECTED", stored, np.eye(64, dtype="f"), np.full(64, -100, "f")))
    check(model, "cpu", [x], precision_loss_allowed=True)


def test_a_device_that_truncates_is_given_the_nearest_float16():
    x = np.append(noise(999) + 2, np.float32([np.inf, -np.inf, np.nan, 0, -3.0009]))
    np.testing.assert_array_equal(for_truncating(x), x.astype(np.float16))


def test_a_ranking_keeps_its_order():
    model = ModelBuilder()
    x = model.op("FULLY_CONNECTED", model.input((1, 64)), noise(64, 64), noise(64))
    scores = model.op("FULLY_CONNECTED", x, noise(64, 64) * 1e-4 + noise(64), None)
    model.output(*model.multi_op("TOPK_V2", scores, 8, dtypes=("float32", "int32")))
    check(model, "cpu", precision_loss_allowed=True)


@pytest.mark.parametrize("scale", [1e6, 1e-9])
def test_weights_that_do_not_fit_stay_float32(backend, scale):
    model, weights, x = ModelBuilder(), abs(noise(64, 64)), abs(noise(1, 64))
    weights[2] *= scale
    model.output(model.op("FULLY_CONNECTED", model.input(x.shape), weights, None))
    (got,) = infer(load(model, create(backend, precision_loss_allowed=True)), [x])
    assert got == pytest.approx(x @ weights.T, rel=1e-4, abs=0)
