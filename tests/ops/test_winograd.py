"""Winograd's convolution gives the plain one's answer, and is taken only where it pays."""

from dataclasses import replace

import numpy as np
import pytest

from delegate.graph import Quantization
from delegate.kernels.conv import winograd
from delegate.kernels.conv.winograd import stages
from delegate.modelbuilder import ModelBuilder
from delegate.ops.linear import convolution
from tests.ops.cases import build, check_cases
from tests.ops.test_weighted import conv
from tests.support import assert_same, check, convolve, create, infer, load, noise

MARKS = -9999, -1e30, np.finfo(np.float32).min, np.inf, np.nan
# Only these mix a pixel into outputs whose windows do not hold it.
large_squares = pytest.mark.parametrize(
    "forced", winograd.TRANSFORMS[1:], ids=["4x4"], indirect=True
)


@pytest.fixture(params=winograd.TRANSFORMS, ids=lambda each: f"{each.outputs}x{each.outputs}")
def forced(request, monkeypatch):
    monkeypatch.setattr(convolution, "best_transform", lambda *_: request.param)


def test_ragged_edges_and_channels(forced, target):
    layers = [
        conv((2, 7, 9, 5), (19, 3, 3, 5), activation="RELU6"),
        conv((1, 3, 10, 16), (4, 3, 3, 16), padding="VALID"),
    ]
    check_cases(layers, target)


@pytest.fixture(params=[True, False], ids=["in stages", "in one kernel"])
def in_stages(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(stages, "PRIVATE_STRIPS", ())
        monkeypatch.setattr(stages, "STRIP_BYTES", 0)
        monkeypatch.setattr(stages, "FEWEST_SQUARES", 5)
    monkeypatch.setattr(stages, "FAR_BYTES", 0)
    return request.param


def test_strips_with_fused_padding_and_an_epilogue(forced, backend, in_stages):
    model = ModelBuilder()
    x = model.input((1, 13, 14, 4))
    padded = model.op("PAD", x, [[0, 0], [2, 0], [0, 2], [0, 0]])
    model.output(model.op("ADD", convolve(model, padded, padding="VALID"), x))
    launches = check(model, backend).partitions[0].launches - 2  # those of the fallback
    if backend.name == "CPU" and not in_stages:
        assert launches == 1
    else:
        assert launches % 3 == 0 and (launches > 3 or backend.name != "CPU")


@pytest.mark.parametrize(
    ("layer", "taken"),
    [
        (conv((1, 28, 28, 64), (64, 3, 3, 64)), True),
        (conv((1, 28, 28, 3), (64, 3, 3, 3)), False),
        (conv((1, 2, 2, 64), (64, 3, 3, 64)), False),
        (conv((1, 28, 28, 64), (64, 3, 3, 64), stride=2), False),
        (conv((1, 28, 28, 64), (64, 3, 3, 32)), False),
        (conv((1, 64, 64, 16), (1, 3, 3, 16)), False),
    ],
    ids=["large", "shallow", "tiny", "strided", "grouped", "one filter"],
)
def test_where_it_is_taken(layer, taken):
    (model, inputs, _), gpu = build([layer]), create("cpu", profiling=True)
    (got,), (want,) = infer(subject := load(model, gpu), inputs), infer(load(model), inputs)
    assert ("Winograd" in gpu.report.partitions[0].layers[0].schedule) == taken, subject
    assert np.linalg.norm(got - want) < 3e-6 * np.linalg.norm(want)


def check_marks(subject, stock, shape):
    """Marks whole pixels and single elements, inside the image and at its corners."""
    places = (0, 0, 0), (0, 5, 6, 1), (0, 5, 7), (-1, -1, -1, -1), (-1, -2, 3)
    for mark in MARKS:
        image = noise(*shape)
        for place in places:
            image[place] = np.nan
        (spoilt,) = map(np.isnan, infer(stock, [image]))
        image[np.isnan(image)] = mark
        (got,), (want,) = infer(subject, [image]), infer(stock, [image])
        assert 0 < spoilt.mean() < 0.5
        assert_same([got[~spoilt]], [want[~spoilt]])
        if not abs(mark) > 1e30:  # past that, the stock kernel clamps its sums
            assert_same([got], [want])


@large_squares
def test_a_pixel_with_no_data_spoils_only_its_own_windows(forced, target):
    model, shape = ModelBuilder(), (2, 11, 13, 5)
    model.output(convolve(model, model.input(shape), 11))
    check_marks(load(model, create(target)), load(model), shape)


@large_squares
def test_no_data_in_strips_with_fused_neighbours(forced, in_stages):
    model, shape = ModelBuilder(), (1, 13, 14, 8)
    x = model.input(shape)
    y = convolve(model, model.op("PAD", x, [[0, 0], [2, 0], [0, 2], [0, 0]]), 8, padding="VALID")
    model.output(model.op("CONCATENATION", model.op("ADD", y, x), x, axis=3))
    check_marks(load(model, create("cpu")), load(model), shape)


@large_squares
def test_a_recomputed_square_replaces_stored_bytes(forced, backend):
    model, image = ModelBuilder(), noise(1, 9, 9, 4)
    y, steps = convolve(model, model.input(image.shape), 7), Quantization((0.05,), (0,))
    y = model.op("MINIMUM", model.op("MAXIMUM", y, -4.0), 4.0)
    model.output(model.op("QUANTIZE", y, dtype="int8", quantization=steps))
    image[0, 4, 5, 2] = -1e30
    got, want = (infer(load(model, *x), [image])[0] for x in ([create(backend)], []))
    np.testing.assert_allclose(got, want.astype(int), atol=1)


def test_no_data_in_float16(forced):
    """The activation bounds the outputs, so that nothing sends the call to float32."""
    model, image = ModelBuilder(), noise(1, 12, 12, 24)
    x = convolve(model, model.input(image.shape), 24, activation="RELU6")
    model.output(model.op("MAX_POOL_2D", x, filter=2, stride=2))
    image[0, 5, 6], image[0, 9, 2, 3] = -1e30, np.inf
    gpu = create("cpu", precision_loss_allowed=True)
    got, want = (infer(load(model, *x), [image]) for x in ([gpu], []))
    np.testing.assert_allclose(got, want, atol=0.05)
    assert not gpu.report.partitions[0].float32_calls


@large_squares
def test_a_channel_of_large_numbers_does_not_hide_a_mark(forced):
    model, scales = ModelBuilder(), np.float32([1e4, 1, 1, 1])
    model.output(
        model.op("CONV_2D", model.input((1, 8, 8, 4)), noise(4, 3, 3, 4) / scales, noise(4))
    )
    image = noise(1, 8, 8, 4) * scales
    image[0, 3, 3, 1] = -99999
    got, want = (infer(load(model, *x), [image])[0] for x in ([create("cpu")], []))
    assert_same([got[:, :2]], [want[:, :2]])


def test_ordinary_images_are_not_recomputed(forced, monkeypatch):
    write = winograd.Fallback._convolve

    def wrongly(fallback, k, weights, place):
        write(fallback, k, replace(weights, data=-weights.data), place)

    monkeypatch.setattr(winograd.Fallback, "_convolve", wrongly)
    model, image = ModelBuilder(), noise(1, 13, 14, 16)
    model.output(convolve(model, model.input(image.shape), 8))
    boxed, marked = image * 6, image.copy()
    boxed[:, :5], marked[0, 6, 6] = 0, -9999
    subject, stock = load(model, create("cpu")), load(model)
    for each in image, np.maximum(image, 0), image * 1e6, image * 1e-6, boxed, image * 0:
        assert_same(infer(subject, [each]), infer(stock, [each]))
    with pytest.raises(AssertionError):
        assert_same(infer(subject, [marked]), infer(stock, [marked]))


def test_an_infinite_weight_gives_no_nan():
    model, weights = ModelBuilder(), noise(32, 3, 3, 32)
    weights[5, 1, 1, 7] = np.inf
    x = model.input((1, 28, 28, 32))
    model.output(model.op("CONV_2D", x, weights, noise(32), activation="RELU6"))
    check(model, "cpu")


def test_a_window_of_nothing_but_padding():
    model, image = ModelBuilder(), np.full((1, 28, 28, 32), -1e9, np.float32)
    x = model.op("PAD", model.input(image.shape), [[0, 0], [3, 0], [0, 0], [0, 0]])
    model.output(convolve(model, x, 32, padding="VALID"))
    got, want = (infer(load(model, *x), [image])[0] for x in ([create("cpu")], []))
    assert_same([got[:, 0]], [want[:, 0]])


@pytest.mark.slow
@pytest.mark.large
def test_a_device_with_too_few_bindings_for_the_fallback(backend, limit):
    limit(bindings=4)
    model = ModelBuilder()
    x, other = (model.input((1, 28, 28, 64)) for _ in range(2))
    model.output(model.op("ADD", convolve(model, x, 64), other))
    check(model, backend)
