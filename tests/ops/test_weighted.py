"""Convolutions, dense layers and matmul. Sizes are primes, or lie just around a tile."""

from dataclasses import replace

import numpy as np
import pytest

from delegate.modelbuilder import ModelBuilder
from tests.ops.cases import (
    I8,
    U8,
    build,
    case,
    check_cases,
    given,
    per_channel,
    q,
    run_delegated,
    table,
    w,
    x,
)
from tests.support import assert_same, infer, load, noise


def conv(image, weights, op="CONV_2D", **params):
    channels = weights[0 if op == "CONV_2D" else -1]
    return case(op, x(*image), w(*weights), w(channels), **params)


def depthwise(image, weights, **params):
    return conv(image, weights, "DEPTHWISE_CONV_2D", **params)


def transposed(image, weights, output, **params):
    return case("TRANSPOSE_CONV", output, w(*weights), x(*image), w(weights[0]), **params)


def int8(op, source, weights, axis=0, **params):
    channels = weights[axis]
    bias = w(channels, span=(-3000, 3000), **per_channel(channels, 0, 0.05 * 0.01, "int32"))
    inputs = x(*source, **I8), w(*weights, **per_channel(channels, axis)), bias
    if op == "TRANSPOSE_CONV":
        inputs = params.pop("output"), inputs[1], inputs[0], bias
    return case(op, *inputs, **q(0.4, 5), **params)


def uint8(op, source, weights, axis=0, zero=131, **params):
    bias = w(weights[axis], span=(-3000, 3000), **q(0.05 * 0.01, dtype="int32"))
    inputs = x(*source, **U8), w(*weights, **q(0.01, zero, "uint8")), bias
    return case(op, *inputs, **q(0.3, 100, "uint8"), **params)


@table(
    conv_tiles=[
        conv((1, 7, 7, 5), (n, 1, 1, 5), activation=activation)
        for n, activation in [(1, "NONE"), (7, "RELU"), (16, "RELU6"), (17, "RELU_N1_TO_1")]
    ]
    + [conv((1, 1, 1, 8), (131, 1, 1, 8)), conv((2, 19, 29, 8), (40, 1, 1, 8))],
    conv_windows=[
        conv((2, 9, 7, 3), (5, 3, 3, 3)),
        conv((1, 10, 50, 4), (8, 3, 3, 4), stride=2),
        conv((1, 11, 8, 2), (3, 2, 5, 2), stride=(3, 1), padding="VALID"),
        conv((1, 9, 9, 4), (6, 3, 2, 4), dilation=(2, 3)),
        conv((1, 13, 9, 1), (4, 3, 3, 1), dilation=2, stride=2, padding="VALID"),
        conv((1, 2, 3, 3), (4, 7, 7, 3)),
        conv((1, 8, 8, 4), (4, 1, 1, 4), stride=2),
    ],
    conv_of_half_vectors=[
        conv((1, 5, 11, 18), (8, 1, 1, 18)),
        conv((2, 7, 9, 16), (24, 3, 3, 16), stride=2, activation="RELU"),
        conv((1, 3, 6, 40), (80, 1, 2, 20)),
        case("FULLY_CONNECTED", x(7, 34), w(56, 34), w(56)),
    ],
    conv_groups=[
        conv((2, 5, 5, 6), (9, 3, 3, 2)),
        conv((1, 5, 6, 16), (16, 1, 1, 8)),
        conv((1, 4, 4, 5), (5, 2, 2, 1), stride=2),
    ],
    conv_run_time_weights=[
        case("CONV_2D", x(1, 5, 5, 3), x(7, 3, 3, 3), x(7)),
        case("CONV_2D", w(1, 5, 5, 4), x(6, 1, 2, 2), w(6)),
        case("DEPTHWISE_CONV_2D", x(1, 5, 5, 3), x(1, 3, 3, 6), x(6)),
        case("FULLY_CONNECTED", x(3, 5), x(9, 5), x(9)),
        case("TRANSPOSE_CONV", [1, 6, 6, 2], x(2, 3, 3, 4), x(1, 3, 3, 4), stride=2),
    ],
    conv_3d=[
        conv((1, 4, 5, 6, 3), (2, 3, 3, 3, 5), "CONV_3D", activation="RELU"),
        conv((2, 7, 6, 5, 2), (3, 2, 1, 2, 4), "CONV_3D", stride=(2, 1, 3), padding="VALID"),
        conv((1, 7, 6, 7, 4), (2, 2, 3, 4, 3), "CONV_3D", dilation=(3, 1, 2)),
    ],
    depthwise=[
        depthwise((1, 9, 9, 8), (1, 3, 3, 8), activation="RELU6"),
        depthwise((2, 8, 11, 13), (1, 5, 5, 13), stride=2),
        depthwise((1, 9, 10, 3), (1, 2, 3, 12), stride=(1, 3), padding="VALID"),
        depthwise((1, 9, 9, 4), (1, 3, 3, 4), dilation=(4, 2)),
        depthwise((1, 3, 23, 1), (1, 1, 11, 5)),
        depthwise((1, 1, 1, 16), (1, 3, 3, 16)),
    ],
    depthwise_blocks=[
        depthwise((2, 23, 1, 8), (1, 13, 1, 8)),
        depthwise((1, 7, 5, 4), (1, 3, 1, 4)),
        depthwise((1, 1, 30, 6), (1, 1, 9, 6), dilation=2),
        depthwise((1, 9, 1, 4), (1, 3, 1, 8), stride=(2, 1)),
        depthwise((1, 13, 15, 48), (1, 3, 3, 48)),
        depthwise((1, 21, 15, 64), (1, 5, 3, 64), stride=(2, 1)),
    ],
    bytes_in_words=[
        int8("CONV_2D", (1, 3, 7, 56), (36, 1, 1, 56), activation="RELU"),
        int8("CONV_2D", (1, 5, 6, 8), (12, 3, 3, 8), dilation=40),
        int8("FULLY_CONNECTED", (1, 88), (3, 88)),
        uint8("CONV_2D", (1, 3, 5, 22), (9, 1, 1, 22)),
        int8("DEPTHWISE_CONV_2D", (2, 6, 11, 19), (1, 5, 5, 19), axis=3, stride=2),
        int8("DEPTHWISE_CONV_2D", (1, 7, 9, 8), (1, 2, 3, 8), axis=3, dilation=2),
        uint8("DEPTHWISE_CONV_2D", (1, 5, 9, 12), (1, 3, 3, 12), axis=3),
    ],
    depthwise_by_columns=[
        int8("DEPTHWISE_CONV_2D", (1, 9, 10, 40), (1, 3, 3, 40), axis=3, activation="RELU"),
        int8("DEPTHWISE_CONV_2D", (1, 3, 4, 16), (1, 8, 7, 16), axis=3),
        int8("DEPTHWISE_CONV_2D", (1, 9, 9, 17), (1, 4, 1, 17), axis=3, padding="VALID"),
        uint8("DEPTHWISE_CONV_2D", (2, 6, 9, 24), (1, 5, 5, 24), axis=3, stride=2),
        uint8("DEPTHWISE_CONV_2D", (1, 6, 6, 16), (1, 3, 3, 16), axis=3, dilation=4, zero=128),
        uint8("DEPTHWISE_CONV_2D", (1, 4, 5, 16), (1, 2, 2, 16), axis=3, zero=0),
        uint8("DEPTHWISE_CONV_2D", (1, 4, 5, 16), (1, 2, 2, 16), axis=3, zero=255),
    ],
    dense=[
        case("FULLY_CONNECTED", x(1, 37), w(101, 37), w(101), activation="RELU"),
        case("FULLY_CONNECTED", x(13, 16), w(24, 16), None),
        case("FULLY_CONNECTED", x(2, 3, 4, 5), w(3, 20), w(3)),
        case("FULLY_CONNECTED", x(2, 3, 5), w(7, 5), w(7), keep_num_dims=True),
        case("FULLY_CONNECTED", x(4, 1), w(1, 1), w(1)),
    ],
    matmul=[
        case("BATCH_MATMUL", x(5, 7), x(7, 3)),
        case("BATCH_MATMUL", x(2, 7, 5), x(2, 7, 9), adj_x=True),
        case("BATCH_MATMUL", x(3, 1, 5, 8), x(2, 17, 8), adj_y=True),
        case("BATCH_MATMUL", x(2, 1, 3, 4, 5), w(2, 1, 6, 4), adj_x=True, adj_y=True),
        case("BATCH_MATMUL", w(4, 5), x(3, 5, 1)),
    ],
    transposed=[
        transposed((1, 4, 5, 3), (5, 3, 3, 3), [1, 8, 10, 5], stride=2),
        transposed((2, 4, 3, 4), (2, 4, 2, 4), [2, 7, 9, 2], stride=(2, 3)),
        transposed((1, 3, 3, 2), (9, 3, 5, 2), [1, 8, 9, 9], stride=2, padding="VALID"),
        transposed((1, 5, 5, 2), (3, 3, 3, 2), [1, 5, 5, 3], activation="RELU", version=4),
        transposed((1, 2, 2, 1), (1, 9, 9, 1), [1, 8, 8, 1], stride=4),
    ],
    int8=[
        int8("CONV_2D", (1, 7, 7, 3), (5, 3, 3, 3), stride=2),
        int8("CONV_2D", (1, 7, 7, 3), (5, 1, 1, 3), activation="RELU6"),
        int8("CONV_2D", (2, 5, 5, 16), (24, 1, 1, 16)),
        int8("CONV_2D", (1, 5, 5, 8), (6, 2, 2, 4), dilation=2),
        int8("DEPTHWISE_CONV_2D", (1, 7, 7, 11), (1, 3, 3, 11), axis=3),
        int8("DEPTHWISE_CONV_2D", (1, 6, 6, 2), (1, 3, 3, 8), axis=3, activation="RELU"),
        int8("DEPTHWISE_CONV_2D", (1, 9, 8, 1), (1, 4, 5, 8), axis=3, stride=2),
        int8("FULLY_CONNECTED", (3, 21), (10, 21)),
        int8("TRANSPOSE_CONV", (1, 3, 3, 4), (3, 3, 3, 4), output=[1, 6, 6, 3], stride=2),
        case("BATCH_MATMUL", x(2, 5, 7, **I8), x(2, 7, 3, **q(0.02, 9)), **q(0.4, 5)),
    ],
    uint8=[
        uint8("CONV_2D", (1, 7, 7, 3), (7, 3, 3, 3)),
        uint8("DEPTHWISE_CONV_2D", (1, 7, 7, 8), (1, 3, 3, 8), axis=3, stride=2),
        uint8("FULLY_CONNECTED", (2, 12), (5, 12), activation="RELU"),
    ],
)
def test_weighted(cases, target):
    check_cases(cases, target)


@table(
    mediapipe=[
        case("Convolution2DTransposeBias", x(1, 4, 5, 3), w(2, 2, 2, 3), w(2), stride=2),
        case("Convolution2DTransposeBias", x(2, 3, 3, 4), w(5, 4, 3, 4), w(5), stride=2),
        case(
            "Convolution2DTransposeBias",
            x(1, 3, 4, 2),
            w(3, 3, 3, 2),
            w(3),
            stride=(2, 1),
            padding="VALID",
        ),
        case(
            "Convolution2DTransposeBias",
            x(1, 3, 3, 2),
            w(3, 3, 3, 2),
            w(3),
            stride=2,
            shape=(1, 5, 5, 3),
        ),
    ]
)
def test_ops_that_only_xnnpack_has(cases, target):
    check_cases(cases, target, xnnpack=True)


@pytest.mark.large
@table(longer_than_a_driver_loop=[case("FULLY_CONNECTED", x(1, 70_001), w(3, 70_001), w(3))])
def test_long_products(cases, target):
    check_cases(cases, target)


def test_dynamic_range_weights_give_the_float_answer(target):
    """The stock kernels also quantize the inputs, so the same weights in float are the judge."""
    layers = [
        ("CONV_2D", (1, 6, 6, 5), (7, 3, 3, 5), 0),
        ("DEPTHWISE_CONV_2D", (1, 6, 6, 9), (1, 3, 3, 9), 3),
        ("FULLY_CONNECTED", (2, 11), (6, 11), 0),
    ]
    hybrid, plain = ModelBuilder(), ModelBuilder()
    for op, source, shape, axis in layers:
        stored, bias = (noise(*shape) * 127).astype(np.int8), noise(shape[axis])
        scales = per_channel(shape[axis], axis)["quantization"]
        real = np.moveaxis(np.moveaxis(stored, axis, -1) * np.float32(scales.scales), -1, axis)
        hybrid.output(hybrid.op(op, hybrid.input(source), hybrid.constant(stored, scales), bias))
        plain.output(plain.op(op, plain.input(source), real, bias))
    inputs = [noise(*source) for _, source, _, _ in layers]
    assert_same(run_delegated(hybrid, inputs, target), infer(load(plain), inputs))


@pytest.mark.parametrize("least", [-127, -128])
def test_the_largest_products_do_not_overflow(target, least):
    """Two of the second kind pass 16 bits, as they do in the stock kernel on a Cortex-A72."""
    weights = replace(given(np.full((5, 24), least), **q(1.0)), constant=True)
    layer = case(
        "FULLY_CONNECTED", given(np.full((2, 24), -128), **q(1.0)), weights, None, **q(4096)
    )
    (got,) = run_delegated(*build([layer])[:2], target)
    assert (got == round(24 * -128 * least / 4096)).all()


@pytest.mark.parametrize("columns", [4, 8, 16, 28])
@pytest.mark.parametrize("zero", [-128, -3, 127])
def test_sums_far_outside_the_outputs_range_saturate(target, columns, zero):
    """Scaled, these pass 16 bits, and the negative one turns the sign of the rounding constant."""
    signs = np.resize([1, -1, 0], columns)
    weights = replace(given(np.outer(signs, [127] * 24), **q(1.0)), constant=True)
    source = given([[127] * 24, [1] * 24], **q(1.0))
    layer = case("FULLY_CONNECTED", source, weights, None, **q(1 / 64, zero))
    (got,) = run_delegated(*build([layer])[:2], target)
    assert (got == np.clip(zero + 1000 * signs, -128, 127)).all()
