"""An inverted bottleneck that runs in bands gives the stock answer, in less memory."""

from functools import partial

import numpy as np
import pytest

from delegate.compiler.passes import bands
from delegate.graph import Quantization
from delegate.modelbuilder import ModelBuilder
from tests.support import check, convolve, create, infer, load, noise

WIDE = 24


@pytest.fixture
def tiny_cache(monkeypatch):
    monkeypatch.setattr(bands, "CACHED_BYTES", 0)
    monkeypatch.setattr(bands, "BAND_BYTES", 1)
    monkeypatch.setattr(bands, "ROWS_PER_SHARED", 2)


def block(model, x, size=3, between=lambda wide: wide, after=lambda wide, y: y, **params):
    wide = model.op("HARD_SWISH", convolve(model, x, WIDE, size=1))
    weights = noise(1, size, size, WIDE)
    y = model.op("DEPTHWISE_CONV_2D", between(wide), weights, noise(WIDE), **params)
    return convolve(model, after(wide, y), x.shape[3], size=1)


def is_banded(model):
    (partition,) = check(model, "cpu").partitions
    return partition.launches > 5


@pytest.mark.parametrize(
    ("shape", "params"),
    [
        ((1, 23, 9, 4), {}),
        ((1, 22, 10, 4), {"stride": 2}),
        ((1, 41, 11, 4), {"size": 5, "stride": (2, 3), "padding": "VALID"}),
        ((1, 30, 5, 4), {"dilation": (3, 2)}),
        ((1, 20, 8, 4), {"size": 1, "stride": 2}),
        ((3, 9, 6, 4), {"activation": "RELU"}),
    ],
)
def test_any_window(tiny_cache, shape, params):
    model = ModelBuilder()
    model.output(block(model, model.input(shape), **params))
    assert is_banded(model)


def test_residuals_scales_and_blocks_in_a_row(tiny_cache):
    model = ModelBuilder()
    x, scales = model.input((2, 17, 7, 4)), model.input((WIDE,))
    for _ in range(2):
        x = model.op("ADD", block(model, x, after=lambda _, y: model.op("MUL", y, scales)), x)
    model.output(x)
    assert is_banded(model)


@pytest.mark.parametrize(("rows", "banded"), [(1, True), (9, False)])
def test_explicit_padding(tiny_cache, rows, banded):
    def pad(wide):
        return model.op("PAD", wide, [[0, 0], [0, rows], [1, 2], [0, 0]])

    model = ModelBuilder()
    model.output(block(model, model.input((1, 20, 8, 4)), between=pad, stride=2, padding="VALID"))
    assert is_banded(model) == banded


@pytest.mark.parametrize(
    "after",
    [
        lambda model, wide, y: model.op("ADD", wide, y),
        lambda model, wide, y: model.op("ADD", y, noise(20, 1, 1)),
        lambda model, wide, y: model.output(wide) or y,
    ],
)
def test_a_block_stays_whole_if_what_else_it_reads_cannot_be_cut(tiny_cache, after):
    model = ModelBuilder()
    model.output(block(model, model.input((1, 20, 8, 4)), after=partial(after, model)))
    assert not is_banded(model)


def test_bytes_come_out_as_from_the_whole_block(request):
    def layer(op, x, *shape):
        weights = model.constant((noise(*shape) * 127).astype(np.int8), Quantization((0.01,), (0,)))
        channels = shape[0 if op == "CONV_2D" else 3]
        bias = model.constant(np.zeros(channels, np.int32), Quantization((0.001,), (0,)))
        return model.op(op, x, weights, bias)

    model = ModelBuilder()
    x = model.input((1, 21, 9, 8), "int8", quantization=Quantization((0.1,), (-7,)))
    x = layer("DEPTHWISE_CONV_2D", layer("CONV_2D", x, WIDE, 1, 1, 8), 1, 3, 3, WIDE)
    model.output(layer("CONV_2D", x, 8, 1, 1, WIDE))
    values = [(noise(1, 21, 9, 8) * 20).astype(np.int8)]
    whole = infer(load(model, create("cpu", cache_allowed=False)), values)
    request.getfixturevalue("tiny_cache")
    assert np.array_equal(infer(load(model, gpu := create("cpu")), values), whole)
    assert gpu.report.partitions[0].launches > 5


def test_float16_storage(tiny_cache):
    model, values = ModelBuilder(), [noise(1, 23, 9, 4)]
    model.output(block(model, model.input(values[0].shape)))
    (want,) = infer(load(model), values)
    (got,) = infer(load(model, create("cpu", precision_loss_allowed=True)), values)
    assert np.abs(got - want).max() < 0.005 * np.abs(want).max()


def test_a_photos_wide_tensor_never_exists():
    model = ModelBuilder()
    model.output(block(model, model.input((1, 400, 400, 4)), stride=2))
    (partition,) = check(model, "cpu").partitions
    assert partition.memory_bytes < 400 * 400 * WIDE * 4 / 4
