"""Which nodes share a launch. `check` also holds each graph to the stock answer."""

import numpy as np
import pytest

from delegate import GpuBackend
from delegate.graph import Quantization
from delegate.modelbuilder import ModelBuilder
from tests.support import check, convolve, noise

IMAGE = (1, 8, 8, 4)
TO_CHANNELS_LAST, TO_CHANNELS_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def launches(model, backend):
    (partition,) = check(model, backend).partitions
    return partition.launches


def depthwise(model, x, **params):
    return model.op("DEPTHWISE_CONV_2D", x, noise(1, 3, 3, x.shape[3]), noise(x.shape[3]), **params)


def test_padding_epilogue_and_reshape_cost_no_launch(backend):
    model = ModelBuilder()
    x = model.input(IMAGE)
    y = convolve(model, model.op("PAD", x, [[0, 0], [2, 0], [1, 1], [0, 0]]), padding="VALID")
    y = model.op("MUL", y, model.op("LOGISTIC", y))
    y = model.op("PRELU", model.op("ADD", x, y), noise(4))
    model.output(model.op("RESHAPE", y, [-1]))
    assert launches(model, backend) == 1


def test_explicit_padding_adds_to_same_padding(backend):
    model = ModelBuilder()
    padded = model.op("PAD", model.input(IMAGE), [[0, 0], [0, 1], [3, 0], [0, 0]])
    model.output(convolve(model, padded, stride=2), convolve(model, padded, size=1))
    assert launches(model, backend) == 2


def test_a_result_that_others_need_is_stored(backend):
    model = ModelBuilder()
    y = convolve(model, model.input(IMAGE))
    rectified = model.op("RELU", y)
    model.output(y, model.op("ADD", rectified, convolve(model, rectified)))
    assert launches(model, backend) == 3


def test_an_epilogue_broadcasts_across_its_producers_vectors(target):
    model = ModelBuilder()
    joined = model.op("CONCATENATION", model.input((2, 5, 3)), model.input((2, 2, 3)), axis=1)
    model.output(model.op("ADD", model.op("MUL", joined, noise(3)), model.input((7, 1))))
    check(model, target)


@pytest.mark.parametrize("axis", [1, 3])
def test_a_concatenation_is_written_by_the_makers_of_its_parts(backend, axis):
    model = ModelBuilder()
    x = model.input(IMAGE)
    parts = [convolve(model, x, 5, seed=seed) for seed in range(3)]
    model.output(model.op("CONCATENATION", *parts, axis=axis))
    assert launches(model, backend) == 3


def test_a_part_that_others_read_is_copied_into_a_concatenation(backend):
    model = ModelBuilder()
    x = model.input(IMAGE)
    first = convolve(model, x)
    model.output(model.op("CONCATENATION", first, convolve(model, first, 3), x, axis=3))
    assert launches(model, backend) == 4


def test_channel_padding_for_a_residual_costs_no_launch(backend):
    model = ModelBuilder()
    x = model.input((1, 8, 8, 6))
    padded = model.op("PAD", x, [[0, 0], [0, 0], [0, 0], [0, 5]])
    model.output(model.op("ADD", padded, convolve(model, x, 11)))
    assert launches(model, backend) == 1


def test_transposes_between_convolutions_cancel(backend):
    model = ModelBuilder()
    y = model.op("TRANSPOSE", convolve(model, model.input(IMAGE), 6), TO_CHANNELS_FIRST)
    y = model.op("PAD", model.op("MUL", y, noise(6, 1, 1)), [[0, 0], [0, 0], [1, 0], [0, 2]])
    model.output(convolve(model, model.op("TRANSPOSE", y, TO_CHANNELS_LAST)))
    assert launches(model, backend) == 2


@pytest.mark.parametrize("stride", [1, 2])
def test_a_depthwise_and_pointwise_pair_is_one_launch_on_a_processor(stride):
    model = ModelBuilder()
    x = model.input((2, 19, 21, 22))
    y = convolve(model, depthwise(model, x, stride=stride, activation="RELU6"), 22, size=1)
    model.output(model.op("ADD", x, y) if stride == 1 else y)
    assert launches(model, GpuBackend.CPU) == 1


@pytest.mark.parametrize("width", [17, 33, 50])
@pytest.mark.parametrize("columns", [24, 80])
def test_a_fused_pair_covers_a_line_of_several_tiles(width, columns):
    model = ModelBuilder()
    x = depthwise(model, model.input((1, 9, width, 40)), dilation=2)
    model.output(convolve(model, x, columns, size=1))
    assert launches(model, GpuBackend.CPU) == 1


def test_int4_weights_behind_a_dequantize_stay_small():
    model, stored = ModelBuilder(), np.floor(noise(256, 256) * 8).astype(np.int8)
    narrow = model.sub_byte_constant(stored, Quantization((0.1,), (0,)))
    weights = model.op("DEQUANTIZE", narrow, dtype="float32")
    model.output(model.op("FULLY_CONNECTED", model.input((1, 256)), weights))
    assert check(model, "cpu").memory_bytes < stored.size
