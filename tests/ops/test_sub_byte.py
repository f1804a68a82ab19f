"""Weights of four bits or two, with a scale for each channel or each block."""

from dataclasses import replace

import numpy as np
import pytest

from delegate.graph import Quantization
from delegate.graph.tensor import Blocks
from delegate.modelbuilder import ModelBuilder, serialise
from tests.ops import test_int16, test_weighted
from tests.ops.cases import case, check_cases, ints, per_channel, q, table, w, x
from tests.support import Interpreter, assert_same, create, infer, load, noise


def in_blocks(rows, length, size, positive=False):
    scales = (noise(rows, length // size) / 10).astype(np.float16)
    scales = abs(scales) if positive else scales
    return {"dtype": "int4", "quantization": Quantization((1.0,), (0,), 0, Blocks(size, scales))}


def narrowed(layer, dtype="int4"):
    """The 8-bit layer with sub-byte weights, and finer steps for its smaller results."""
    source, weights, bias = layer.inputs
    output = layer.params["quantization"]
    finer = replace(output, scales=(output.scales[0] / 16,))
    inputs = source, replace(weights, dtype=dtype), replace(bias, span=(-500, 500))
    return case(layer.op, *inputs, **{**layer.params, "quantization": finer})


def look_up(shape, result="float32", stored="int4", **fields):
    rows = w(*shape, **{"dtype": stored, "quantization": fields["quantization"]})
    return case("EMBEDDING_LOOKUP", ints(5, span=(0, shape[0])), rows, dtype=result)


@table(
    quantized=[
        narrowed(test_weighted.int8("FULLY_CONNECTED", (3, 21), (19, 21))),
        narrowed(test_weighted.int8("FULLY_CONNECTED", (9, 64), (3, 64))),
        narrowed(test_weighted.int8("CONV_2D", (1, 7, 7, 3), (5, 3, 3, 3), stride=2)),
        narrowed(test_weighted.int8("CONV_2D", (1, 5, 5, 12), (18, 2, 2, 6), dilation=2)),
        narrowed(test_weighted.int8("DEPTHWISE_CONV_2D", (1, 5, 5, 21), (1, 3, 3, 21), axis=3)),
        narrowed(test_weighted.int8("DEPTHWISE_CONV_2D", (1, 5, 5, 32), (1, 3, 3, 32), axis=3)),
        narrowed(test_int16.weighted("CONV_2D", (1, 5, 5, 6), (9, 3, 3, 6))),
    ],
    tables=[
        look_up((20, 38), **per_channel(20, 0)),
        look_up((7, 2, 3), "float16", **q(0.25)),
        look_up((9, 96), **in_blocks(9, 96, 32)),
        look_up((9, 18), **in_blocks(9, 18, 6)),
        case("DEQUANTIZE", w(5, 7, **per_channel(5, 0, dtype="int4")), dtype="float32"),
    ],
    int2=[
        narrowed(test_weighted.int8("FULLY_CONNECTED", (3, 37), (19, 37)), "int2"),
        narrowed(test_weighted.int8("FULLY_CONNECTED", (9, 64), (3, 64)), "int2"),
        look_up((20, 36), stored="int2", **per_channel(20, 0)),
        case("DEQUANTIZE", w(5, 7, **per_channel(5, 0, dtype="int2")), dtype="float32"),
    ],
)
def test_sub_byte(cases, target):
    check_cases(cases, target)


@pytest.mark.families
def test_float_inputs_give_the_answer_of_float_weights(target):
    """The stock kernels also quantize the inputs, so the same weights in float are the judge."""
    layers = [
        ("CONV_2D", (1, 6, 6, 5), (7, 3, 3, 5), per_channel(7, 0)),
        ("FULLY_CONNECTED", (2, 27), (6, 27), q(0.1)),
        ("FULLY_CONNECTED", (1, 96), (37, 96), in_blocks(37, 96, 32)),
        ("FULLY_CONNECTED", (9, 36), (5, 36), in_blocks(5, 36, 12)),
        ("FULLY_CONNECTED", (3, 53), (21, 53), per_channel(21, 0, dtype="int2")),
    ]
    narrow, plain = ModelBuilder(), ModelBuilder()
    for op, source, shape, fields in layers:
        dtype, most = ("int2", 2) if fields["dtype"] == "int2" else ("int4", 8)
        stored, scales = np.floor(noise(*shape) * most).astype(np.int8), fields["quantization"]
        real = (stored.T * np.float32(scales.scales)).T
        if scales.blocks:
            real *= np.repeat(scales.blocks.scales, scales.blocks.size, axis=1)
        for model, weights in (
            (narrow, narrow.sub_byte_constant(stored, scales, dtype)),
            (plain, real),
        ):
            bias = noise(shape[0])
            model.output(model.op(op, model.input(source), weights, bias, activation="RELU6"))
    inputs = [noise(*source) for _, source, _, _ in layers]
    subject = load(narrow, gpu := create(target, dynamic_quantization_allowed=False))
    assert_same(infer(subject, inputs), infer(load(plain), inputs))
    assert not gpu.report.left


LARGE = {
    "blocks": case("FULLY_CONNECTED", x(1, 512), w(512, 512, **in_blocks(512, 512, 32)), None),
    "int8": narrowed(test_weighted.int8("FULLY_CONNECTED", (1, 512), (512, 512))),
    "table": look_up((512, 512), **per_channel(512, 0)),
    "int2": case("FULLY_CONNECTED", x(1, 1024), w(512, 1024, **q(0.1, 0, "int2")), None),
}


@pytest.mark.parametrize("name", LARGE)
def test_weights_keep_their_width_on_the_device(name, backend):
    model, gpu = ModelBuilder(), create(backend)
    LARGE[name].add_to(model, np.random.default_rng(0))
    interpreter = load(model, gpu)
    assert 0.5 <= gpu.report.partitions[0].memory_bytes / 512**2 < 0.7, interpreter


def test_weights_that_the_file_dequantizes_stay_in_four_bits():
    model, scales = ModelBuilder(), per_channel(512, 0)["quantization"]
    stored = model.sub_byte_constant(np.floor(noise(512, 512) * 8).astype(np.int8), scales)
    weights = model.op("DEQUANTIZE", stored, dtype="float32")
    model.output(model.op("FULLY_CONNECTED", model.input((1, 512)), weights, None))
    gpu, inputs = create("cpu"), [noise(1, 512)]
    interpreter = load(model, gpu)
    assert_same(infer(interpreter, inputs), infer(load(model), inputs))
    assert gpu.report.partitions[0].memory_bytes < 0.7 * 512**2


REFUSED = {
    "rows that end within a byte": look_up((4, 7), **q(0.1)),
    "in blocks of 3": look_up((4, 6), **in_blocks(4, 6, 3)),
    "a constant float16 scale for each block": look_up((4, 64), **in_blocks(3, 64, 32)),
    "constant and dense": case("DEQUANTIZE", x(4, **q(0.1, 0, "int4")), dtype="float32"),
    "is int4; we take": narrowed(
        test_int16.weighted("DEPTHWISE_CONV_2D", (1, 5, 5, 4), (1, 3, 3, 4), axis=3)
    ),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_gives_its_reason(reason):
    model, gpu = ModelBuilder(), create("cpu")
    REFUSED[reason].add_to(model, np.random.default_rng(0))
    Interpreter(model_content=model.build(), experimental_delegates=[gpu])
    (node,) = gpu.report.left
    assert reason in node.reason


def test_blocks_with_zero_points_are_left(monkeypatch):
    model, gpu, tensors = ModelBuilder(), create("cpu"), serialise._tensors
    look_up((4, 64), **in_blocks(4, 64, 32)).add_to(model, np.random.default_rng(0))
    zero_points = model.constant(np.full((4, 2), 3, np.int32))

    def with_zero_points(*arguments):
        tables = tensors(*arguments)
        tables[1][4][5][1] = np.int32(zero_points.index)  # the table's quantization's details
        return tables

    monkeypatch.setattr(serialise, "_tensors", with_zero_points)
    Interpreter(model_content=model.build(), experimental_delegates=[gpu])
    assert "its blocks have zero points" in gpu.report.left[0].reason
