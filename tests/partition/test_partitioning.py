"""What is taken, what is left and why, and the answers across the seams."""

import numpy as np
import pytest

from delegate.errors import require
from delegate.graph import Quantization
from delegate.graph.params import Activation
from delegate.modelbuilder import ModelBuilder
from delegate.ops.linear.convolution import Convolution
from tests.support import (
    Interpreter,
    assert_same,
    check,
    convolve,
    create,
    infer,
    load,
    noise,
    noise_for,
    unsupported,
)

IMAGE = (1, 6, 6, 4)


@pytest.fixture
def sandwich(monkeypatch):
    """Three convolutions, of which the delegate leaves the middle one and XNNPACK can take it."""
    usual_check = Convolution.check

    def refuse_relu6(op, node):
        require(node.activation is not Activation.RELU6, "the test refuses it")
        usual_check(op, node)

    def build(weights):
        model = ModelBuilder()
        x = model.input(IMAGE)
        kernels = [weights(model, noise(4, 3, 3, 4, seed=seed)) for seed in range(3)]
        for kernel, activation in zip(kernels, ("RELU", "RELU6", "NONE"), strict=True):
            x = model.op("CONV_2D", x, kernel, noise(4), activation=activation)
        model.output(x)
        return model

    monkeypatch.setattr(Convolution, "check", refuse_relu6)
    return build


def float16(model, data):
    return model.op("DEQUANTIZE", data.astype(np.float16), dtype="float32")


def sparse(model, data):
    return model.op("DENSIFY", model.sparse_constant(data * (data > 0.3)))


def sparse_float16_blocks(model, data):
    data = (data * (data[..., ::2] > 0).repeat(2, axis=-1)).astype(np.float16)
    dense = model.op("DENSIFY", model.sparse_constant(data, block=2))
    return model.op("DEQUANTIZE", dense, dtype="float32")


@pytest.mark.parametrize("xnnpack", [False, True])
@pytest.mark.parametrize(
    ("weights", "left"),
    [
        (float16, ["DEQUANTIZE"]),
        (sparse, ["DENSIFY"]),
        (sparse_float16_blocks, ["DENSIFY", "DEQUANTIZE"]),
    ],
)
def test_a_left_convolution_keeps_its_weights(sandwich, backend, weights, left, xnnpack):
    report = check(sandwich(weights), backend, left=[*left, "CONV_2D"], xnnpack=xnnpack)
    assert len(report.partitions) == 2
    assert "makes a constant" in report.left[0].reason
    # One launch each: the later partition has its weights as constants, not as inputs.
    assert all(part.launches <= 1 for part in report.partitions)


def test_listed_after_another_delegate(sandwich, backend):
    model, first, second = (
        sandwich(float16),
        create("cpu", max_delegated_partitions=1),
        create(backend),
    )
    stock = load(model)
    inputs = noise_for(stock)
    subject = load(model, first, second)
    assert_same(infer(subject, inputs), infer(stock, inputs))
    assert len(first.report.partitions) == len(second.report.partitions) == 1
    assert "another delegate has taken it" in [node.reason for node in second.report.left]


def test_branches_around_a_left_node_make_two_partitions(backend):
    model = ModelBuilder()
    stem = model.op("RELU", model.input(IMAGE))
    for _ in range(3):
        model.output(model.op("ADD", unsupported(model, model.op("NEG", stem)), stem))
    assert len(check(model, backend, left=["CONV_2D"] * 3).partitions) == 2


def test_our_first_nodes_wait_if_that_saves_a_partition(backend):
    model = ModelBuilder()
    x, scale = model.input(IMAGE), float16(model, noise(4))
    model.output(model.op("MUL", model.op("ADD", model.op("ABS", x), unsupported(model, x)), scale))
    assert len(check(model, backend, left=["CONV_2D"], xnnpack=True).partitions) == 1


def test_a_folded_constant_can_be_an_output(backend):
    model = ModelBuilder()
    constant = float16(model, noise(4))
    model.output(constant, model.op("ADD", model.input((4,)), constant))
    check(model, backend)


def test_sparse_weights_without_densify(backend):
    model, weights = ModelBuilder(), noise(3, 8) * (noise(3, 8, seed=1) > 0)
    model.output(
        model.op("FULLY_CONNECTED", model.input((2, 8)), model.sparse_constant(weights), None)
    )
    x = noise(2, 8)
    assert_same(infer(load(model, create(backend)), [x]), [x @ weights.T])


def chain(*lengths, image=IMAGE):
    """Runs of our nodes, with a left one between each two."""
    model = ModelBuilder()
    x = model.input(image)
    for position, length in enumerate(lengths):
        x = unsupported(model, x) if position else x
        for _ in range(length):
            x = model.op("NEG", x)
    model.output(x)
    return model


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, [1, 3, 2]),
        ({"max_delegated_partitions": 1}, [3]),
        ({"max_delegated_partitions": 2}, [3, 2]),
        ({"min_nodes_per_partition": 2}, [3, 2]),
        ({"min_nodes_per_partition": 4}, []),
    ],
)
def test_partition_limits(options, sizes):
    model, gpu = chain(1, 3, 2), create("cpu", **options)
    stock, subject = load(model), load(model, gpu)
    assert_same(infer(subject, noise_for(stock)), infer(stock, noise_for(stock)))
    assert [len(part.nodes) for part in gpu.report.partitions] == sizes
    assert all(next(iter(options)) in each.reason for each in gpu.report.left if each.op == "NEG")


@pytest.mark.parametrize("choice", ["unset", "auto"])
def test_a_partition_must_pay_for_its_copies(choice):
    model = ModelBuilder()
    heavy = convolve(model, model.input((1, 32, 32, 8)), channels=8)
    model.output(model.op("NEG", unsupported(model, heavy)))
    report = check(model, choice, left=["CONV_2D", "NEG"])
    assert "cost more than its work" in report.left[1].reason
    check(chain(1), choice)  # the whole graph is always taken


def test_quantized_models_can_be_left(backend):
    model = ModelBuilder()
    steps = model.op(
        "QUANTIZE", model.input((5,)), dtype="int8", quantization=Quantization((0.1,), (0,))
    )
    model.output(model.op("NEG", model.op("DEQUANTIZE", steps, dtype="float32")))
    check(model, backend, left=["QUANTIZE", "DEQUANTIZE"], quantized_models_allowed=False)


def test_quantize_saturates_infinities(backend):
    model, scale = ModelBuilder(), Quantization((0.1,), (3,))
    model.output(model.op("QUANTIZE", model.input((5,)), dtype="int8", quantization=scale))
    (got,) = infer(load(model, create(backend)), [np.float32([np.inf, -np.inf, 1e30, -1e30, 0])])
    assert got.tolist() == [127, -128, 127, -128, 3]


REFUSALS = {
    "stride_w is 0": lambda m: convolve(m, m.input(IMAGE), stride=(1, 0), shape=IMAGE),
    "is int16; we take": lambda m: m.op("ELU", m.input((3,), "int16")),
    "must have zero point 0": lambda m: m.op(
        "RELU", m.input((3,), "int16", quantization=Quantization((1.0,), (4,)))
    ),
    "gives only zeros": lambda m: m.op(
        "BATCH_MATMUL",
        m.input((3, 2), "int8", quantization=Quantization((1.0,), (0,))),
        m.constant(np.ones((2, 2), np.int8), Quantization((1.0, 2.0), (0, 0), 1)),
    ),
    "must be 1/32768": lambda m: m.op(
        "TANH", m.input((3,), "int16", quantization=Quantization((0.01,), (0,)))
    ),
    "no scale": lambda m: m.op("RELU", m.input((3,), "int8")),
    "not a positive number": lambda m: m.op(
        "RELU", m.input((3,), "int8", quantization=Quantization((-1.0,), (0,)))
    ),
    "data in input 1": lambda m: m.op(
        "RESHAPE", m.input((6,)), m.input((2,), "int32"), shape=(2, 3)
    ),
    "input 1 is missing": lambda m: m.op("ADD", m.input((3,)), None, shape=(3,)),
    "options have 4 bytes": lambda m: m.op(
        "Convolution2DTransposeBias", m.input(IMAGE), noise(4, 1, 1, 4), options=bytes(4)
    ),
    "more entries than it has": lambda m: m.op(
        "STRIDED_SLICE", m.input((3,)), [0], [2], [1], new_axis_mask=2, shape=(2,)
    ),
    "an offset, and inserts": lambda m: m.op(
        "STRIDED_SLICE", m.input((9,)), [2], [4], [1], ellipsis_mask=1, offset=True, version=8
    ),
    "alpha would overflow": lambda m: m.op(
        "LEAKY_RELU", m.input((3,), "int8", quantization=Quantization((1.0,), (0,))), alpha=1e38
    ),
    "not supported": lambda m: m.op("RANDOM_UNIFORM", m.input((2,), "int32"), shape=(3, 3)),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_refusal_gives_its_reason(reason):
    model, gpu = ModelBuilder(), create("cpu")
    model.output(REFUSALS[reason](model))
    Interpreter(model_content=model.build(), experimental_delegates=[gpu])
    (node,) = gpu.report.left
    assert reason in node.reason


@pytest.mark.filterwarnings("ignore:.*experimental_preserve_all_tensors")
def test_a_range_that_is_parted_from_its_limit():
    """Preserving all tensors makes each node a partition, and a left node has them all weighed."""
    model = ModelBuilder()
    x = unsupported(model, model.input(IMAGE))
    shape = model.op("SHAPE", x, dtype="int32", out_type="int32")
    width = model.op("STRIDED_SLICE", shape, [2], [3], [1], shrink_axis_mask=1)
    places = model.op("RANGE", 0, width, 2, dtype="int32", shape=(3,))
    model.output(model.op("GATHER", x, places, axis=2))
    gpu, stock = create("auto"), load(model)
    subject = Interpreter(
        model_content=model.build(),
        experimental_delegates=[gpu],
        experimental_preserve_all_tensors=True,
    )
    subject.allocate_tensors()
    assert_same(infer(subject, inputs := noise_for(stock)), infer(stock, inputs))
    assert subject.get_tensor(places.index).tolist() == [0, 2, 4]
