"""After the first few, a new length or batch size compiles nothing, and gives the stock answer."""

import numpy as np
import pytest

from delegate import get_backend
from delegate.graph import Quantization
from delegate.modelbuilder import ModelBuilder
from delegate.runtime import buckets, session
from tests import control
from tests.ops.test_dynamic_range import signs
from tests.runtime.test_shapes import resize
from tests.support import assert_same, convolve, create, infer, load, mismatch, noise
from tests.transformers import dense, encoder_block

FIRST, LATER = [23, 60, 17, 54], [64, 1, 2, 33, 49, 18, 63, 5]


def length_of(model, x):
    shape = model.op("SHAPE", x, dtype="int32", out_type="int32")
    return model.op("STRIDED_SLICE", shape, [1], [2], [1], shrink_axis_mask=1)


def encoder(model, x):
    return [model.op("MEAN", encoder_block(model, x), [1])]


def decoder(model, x):
    """Its positions and its causal mask follow from its length. It answers for the last token."""
    places = model.op("RANGE", 0, length_of(model, x), 1, dtype="int32", shape=(x.shape[1],))
    later = model.op("GREATER", places, model.op("EXPAND_DIMS", places, 1), dtype="bool")
    mask = model.op("MUL", model.op("CAST", later, dtype="float32"), -1e9)
    x = model.op("ADD", x, model.op("GATHER", noise(64, 32), places))
    x = encoder_block(model, x, change=lambda scores: model.op("ADD", scores, mask))
    ends = {"begin_mask": 1, "end_mask": 1, "shrink_axis_mask": 2}
    return [dense(model, model.op("STRIDED_SLICE", x, [0, -1], [0, 0], [1, 1], **ends), 5)]


def audio(model, x):
    x = convolve(model, model.op("RESHAPE", x, [1, -1, 8, 4]), 8, stride=2, activation="RELU")
    x = model.op("DEPTHWISE_CONV_2D", x, noise(1, 5, 3, 8), noise(8), dilation=2)
    x = model.op("MAX_POOL_2D", model.op("NEG", x), filter=3, stride=1)
    x = convolve(model, model.op("PAD", x, [[0, 0], [1, 2], [0, 0], [0, 0]]), padding="VALID")
    return [x, model.op("AVERAGE_POOL_2D", x, filter=(1, 2), stride=1, padding="VALID")]


def winograd(model, x):
    x = model.op("RESHAPE", dense(model, x, 16 * 32), [1, -1, 16, 32])
    return [convolve(model, convolve(model, x, 32), 32)]


def reductions(model, x):
    positive = model.op("GREATER", x, -0.9, dtype="bool")
    return [
        *(model.op(op, x, [1]) for op in ("SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")),
        *(model.op(op, positive, [1]) for op in ("REDUCE_ALL", "REDUCE_ANY")),
        model.op("ARG_MIN", x, 1, dtype="int32", output_type="int32"),
        model.op("CUMSUM", x, 1, reverse=True),
        model.op("LOG_SOFTMAX", model.op("TRANSPOSE", x, [0, 2, 1])),
        model.op("DIV", x, model.op("CAST", length_of(model, x), dtype="float32")),
    ]


def movement(model, x):
    turned = model.op("TRANSPOSE", x, [0, 2, 1])
    joined = model.op("CONCATENATION", noise(1, 2, 32), x, model.op("NEG", x), axis=1)
    return [
        model.op("CONCATENATION", joined, noise(1, 1, 32), axis=1),
        model.op("RESHAPE", turned, [-1]),
        model.op("REVERSE_V2", x, [1]),
        model.op("TILE", x, [1, 2, 1]),
        model.op("PACK", x, x, axis=0, values_count=2),
        *model.multi_op("SPLIT", 1, turned, dtypes=["float32"] * 2, num_splits=2),
    ]


def indices(model, x):
    """The padding has indices that are out of range, and zero divisors."""
    whole = model.op("CAST", model.op("ADD", model.op("ABS", x), 1.5), dtype="int32")
    shifted = model.op("SUB", whole, 1)
    return [model.op("GATHER", noise(2, 3), shifted), model.op("FLOOR_DIV", 7, whole)]


def quantized(model, x):
    steps = Quantization((2 / 255,), (3,))
    x = model.op("QUANTIZE", model.op("EXPAND_DIMS", x, 2), dtype="int8", quantization=steps)
    weights = model.constant(
        (noise(8, 3, 1, 32) * 127).astype(np.int8), Quantization((1e-3,), (0,))
    )
    bias = model.constant(np.zeros(8, np.int32), Quantization((2e-3 / 255,), (0,)))
    y = model.op("CONV_2D", x, weights, bias, stride=2)
    return [y, model.op("MEAN", x, [1])]


def spectra(model, x):
    """A complex element is two floats, also where a reshape has to copy it."""
    rows = model.op("RESHAPE", x, [-1, 1, 32])
    squares = model.op("RESHAPE", x, [-1, 4, 8])
    first, second = (
        model.op("RFFT2D", each, each.shape[1:], dtype="complex64") for each in (rows, squares)
    )
    flat = model.op("RESHAPE", first, [-1, 17])
    return [first, flat, *(model.op(op, second, dtype="float32") for op in ("COMPLEX_ABS", "IMAG"))]


def upsampling(model, x):
    """The first tile of a transposed convolution starts ahead of its output."""
    images = model.op("RESHAPE", x, [-1, 1, 8, 4])
    batch = model.op("EXPAND_DIMS", length_of(model, x), 0)
    shape = model.op("CONCATENATION", batch, [1, 16, 4], axis=0)
    weights = noise(4, 1, 4, 4)
    return [model.op("TRANSPOSE_CONV", shape, weights, images, stride=(1, 2), shape=(9, 1, 16, 4))]


def model_of(layers, shape=(1, 9, 32)):
    model = ModelBuilder()
    model.output(*layers(model, model.input(shape, has_unknown_size=True)))
    return model.build()


def ask(interpreter, values):
    resize(interpreter, values.shape)
    return infer(interpreter, [values])


def follow(content, backend, shapes, poison=None, **options):
    """`poison` is a shape at which a call leaves NaN in whatever the next does not write."""
    stock, subject = load(content), load(content, gpu := create(backend, **options))
    for number, shape in enumerate(shapes):
        if poison and number >= buckets.FIRST_FEW:
            ask(subject, np.full(poison, np.nan, np.float32))
        for got, want in zip(ask(subject, noise(*shape)), ask(stock, noise(*shape)), strict=True):
            if want.dtype == np.complex64:
                got, want = got.view(np.float32), want.view(np.float32)
            assert not mismatch(got, want, quantized=want.dtype == np.int8), shape
    assert not gpu.report.left
    return subject


@pytest.fixture
def any_waste(monkeypatch):
    monkeypatch.setattr(buckets, "MOST_WASTE", np.inf)


@pytest.mark.parametrize(
    "layers",
    [
        *(encoder, decoder, audio, winograd, reductions, movement, indices, quantized),
        *(spectra, upsampling),
    ],
)
def test_every_length_shares_one_plan(layers, backend, builds, any_waste):
    poison = None if layers is indices else (1, 64, 32)
    follow(model_of(layers), backend, [(1, n, 32) for n in FIRST + LATER], poison)
    assert len(builds) == buckets.FIRST_FEW + 1


def test_batch_and_length_together(backend, builds, any_waste):
    def layers(model, x):
        rows = model.op("FULLY_CONNECTED", x, noise(32, 32), None)
        y = model.op(
            "RESHAPE", rows, model.op("SHAPE", x, dtype="int32", out_type="int32"), shape=x.shape
        )
        return [model.op("BATCH_MATMUL", y, x, adj_x=True), rows]

    sizes = [(2, 5), (7, 12), (3, 15), (8, 16), (1, 1), (5, 3), (1, 16), (8, 2)]
    follow(model_of(layers), backend, [(*each, 32) for each in sizes], (8, 16, 32))
    assert len(builds) == buckets.FIRST_FEW + 1


def flattened(model, x):
    return [dense(model, model.op("RESHAPE", x, [-1, 32]), 5)]


def summed(model, x):
    """An empty input still gives a result."""
    return [model.op("SUM", model.op("TRANSPOSE", x, [1, 0, 2]), [0, 1])]


def after_the_first(model, x):
    """Its inner tensors are empty for a length of one."""
    rest = model.op("SLICE", x, [0, 1, 0], [-1, -1, -1])
    return [*flattened(model, rest), model.op("CONCATENATION", rest, x, axis=1)]


@pytest.mark.parametrize("layers", [flattened, summed, after_the_first])
def test_an_empty_extent_among_other_shapes(layers):
    sizes = [(1, 2), (2, 3), (3, 5), (0, 4), (4, 4), (2, 1), (0, 1)]
    sizes += [(3, 0), (0, 0), (0, 7), (5, 0)] * (layers is not after_the_first)
    follow(model_of(layers), "cpu", [(*each, 32) for each in (*sizes, (2, 2))])


def test_a_tensor_that_is_always_empty_does_not_stop_the_sharing(backend, builds, any_waste):
    def layers(model, x):
        backwards = model.op("REVERSE_V2", x, [1])
        parts = model.multi_op("SPLIT_V", x, [0, -1], 2, dtypes=["float32"] * 2, num_splits=2)
        turned = model.op("TRANSPOSE", parts[0], [0, 2, 1])
        return [turned, model.op("CONCATENATION", *parts, backwards, axis=2)]

    follow(model_of(layers), backend, [(1, n, 32) for n in FIRST + LATER], (1, 64, 32))
    assert len(builds) == buckets.FIRST_FEW + 1


def test_a_longer_input_gets_a_larger_capacity(builds):
    follow(model_of(encoder), "cpu", [(1, n, 32) for n in (*FIRST, 100, 70, 128, 40)])
    assert [each.inputs[0].shape[1] for each in builds] == [9, 23, 60, 64, 128]


def test_a_graph_that_cannot_skip_its_padding_gets_a_nearer_capacity(builds):
    follow(model_of(winograd), "cpu", [(1, n, 32) for n in (*FIRST, 19)])
    assert [each.inputs[0].shape[1] for each in builds] == [9, 23, 60, 20, 64]


def test_a_device_with_memory_of_its_own_is_not_sent_mostly_padding(backend, builds):
    follow(
        model_of(lambda model, x: [model.op("NEG", x)]), backend, [(1, n, 32) for n in (999, 2, 30)]
    )
    shared = get_backend(backend).all_devices()[0].shares_host_memory
    assert builds[-1].inputs[0].shape[1] == (1024 if shared else 32)


def test_no_kernel_works_on_rows_far_past_the_length(backend, monkeypatch, any_waste):
    kept, keep = [], buckets.ShapeBuckets._keep
    monkeypatch.setattr(buckets.ShapeBuckets, "_keep", lambda x, y: kept.append(y) or keep(x, y))
    content = model_of(lambda model, x: [dense(model, model.op("TANH", dense(model, x, 64)), 32)])
    subject = follow(content, backend, [(1, n, 32) for n in (1000, 2, 3)])
    (answer,) = ask(subject, np.ones((1, 7, 32), np.float32))
    ask(subject, np.zeros((1, 1023, 32), np.float32))
    source, result = kept[0].staging
    source[...] = 1
    ask(subject, noise(1, 6, 32))
    assert answer.all() and not np.isclose(result[0, 100:], answer[0, 0]).all(axis=1).any()


def test_lengths_that_keep_their_difference(builds):
    model = ModelBuilder()
    past, mask = (model.input((n, 4), has_unknown_size=True) for n in (1, 2))
    model.output(model.op("ADD", model.op("CONCATENATION", past, noise(1, 4)), mask))
    stock, subject = load(model), load(model, create("cpu"))
    for length in range(20, 40):
        values = [noise(length, 4), noise(length + 1, 4)]
        for interpreter in stock, subject:
            for position, each in enumerate(values):
                interpreter.resize_tensor_input(position, each.shape)
            interpreter.allocate_tensors()
        assert_same(infer(subject, values), infer(stock, values))
    assert len(builds) == buckets.FIRST_FEW + 1


def test_rows_are_quantized_apart_from_the_padding():
    content = model_of(lambda model, x: [signs(model, x, 0)], (1, 64))
    subject = load(content, create("cpu"))
    (want,) = ask(subject, values := noise(30, 64))
    for rows in (20, 31, 32):
        ask(subject, np.full((rows, 64), np.nan, np.float32))
    assert_same(ask(subject, values[:7]), [want[:7]])


def test_an_image_is_quantized_apart_from_the_padding():
    def layers(model, x):
        stored = (noise(32, 2, 1, 32) * 127).astype(np.int8)
        weights = model.constant(stored, Quantization((0.01,), (0,)))
        return [model.op("CONV_2D", model.op("NEG", x), weights, noise(32), padding="VALID")]

    subject = load(model_of(layers, (1, 5, 3, 32)), create("cpu"))
    want = ask(subject, values := noise(1, 5, 3, 32))
    subject = load(model_of(layers, (1, 6, 3, 32)), create("cpu"))
    for rows in (20, 31, 32):
        ask(subject, np.full((1, rows, 3, 32), 1e6, np.float32))
    assert_same(ask(subject, values), want)


def test_a_pixel_with_no_data_on_a_padded_plan(builds, any_waste):
    content = model_of(lambda model, x: [convolve(model, x, 32)], (1, 9, 16, 32))
    subject = follow(content, "cpu", [(1, n, 16, 32) for n in FIRST])
    image = noise(1, 41, 16, 32)
    image[0, 40, 5], image[0, 21, 9] = np.nan, np.nan
    assert_same(ask(subject, image), ask(load(content), image))
    assert len(builds) == buckets.FIRST_FEW + 1


def test_a_shape_in_steady_use_gets_its_own_plan(builds):
    subject = follow(model_of(encoder), "cpu", [(1, n, 32) for n in FIRST])
    before = infer(subject, values := [noise(1, FIRST[-1], 32)])
    for _ in range(session.PATIENCE):
        subject.invoke()
    assert builds[-1].inputs[0].shape[1] == FIRST[-1]
    assert_same(infer(subject, values), before)


@pytest.mark.parametrize(
    "layers",
    [
        lambda model, x: [model.op("MIRROR_PAD", x, [[0, 0], [1, 1], [0, 0]])],
        lambda model, x: control.repeat(model, 2, lambda body, _, y: [body.op("SIN", y)], x),
    ],
    ids=["an op with no rule", "a loop"],
)
def test_any_other_graph_is_compiled_for_each_shape(layers, builds):
    follow(model_of(layers), "cpu", [(1, n, 32) for n in (*FIRST, 5)])
    assert [each.inputs[0].shape[1] for each in builds] == [9, *FIRST, 5]


def test_float16_that_is_allowed_does_not_trip_on_the_padding():
    content, gpu = model_of(encoder), create("cpu", precision_loss_allowed=True)
    stock, subject = load(content), load(content, gpu)
    for length in FIRST + LATER:
        (got,), (want,) = (ask(each, noise(1, length, 32)) for each in (subject, stock))
        np.testing.assert_allclose(got, want, atol=0.03)
    assert not gpu.report.partitions[0].float32_calls
