"""After the first few, a new length or batch size compiles nothing, and gives the stock answer."""

from functools import partial

import numpy as np
import pytest

from delegate.graph import Quantization
from delegate.modelbuilder import ModelBuilder
from delegate.runtime.variants import FIRST_FEW
from tests import control
from tests.ops.resizing import ask, follow
from tests.ops.test_dynamic_range import signs
from tests.support import assert_same, convolve, create, infer, load, noise, run_python, unsupported
from tests.tflite.test_fast_path import our_frames_in
from tests.transformers import dense, encoder_block

LENGTHS = [9, 23, 60, 17, 64, 1, 2, 33, 49, 18, 5]


def length_of(model, x, axis=1):
    shape = model.op("SHAPE", x, dtype="int32", out_type="int32")
    return model.op("STRIDED_SLICE", shape, [axis], [axis + 1], [1], shrink_axis_mask=1)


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


def separable(model, x):
    """The depthwise convolution runs inside the pointwise one, and the padding inside that."""
    x = model.op("PAD", model.op("RESHAPE", x, [1, 2, -1, 16]), [[0, 0], [9, 1], [1, 1], [0, 0]])
    x = model.op("DEPTHWISE_CONV_2D", x, noise(1, 3, 3, 16), noise(16), padding="VALID")
    return [convolve(model, x, 24, size=1)]


def skip_connection(model, x):
    """The two sides of its sum are equal only because its input's length is even."""
    x = model.op("RESHAPE", model.op("TILE", x, [1, 2, 1]), [1, -1, 4, 8])
    small = convolve(model, x, 8, stride=2)
    size = model.op("MUL", model.op("PACK", length_of(model, small), 2, values_count=2), 2)
    large = model.op("RESIZE_NEAREST_NEIGHBOR", small, size, shape=x.shape)
    return [model.op("ADD", x, large), model.op("CONCATENATION", x, large, axis=3)]


def loop_and_branch(model, x):
    (y,) = control.repeat(model, 3, lambda body, _, y: [body.op("SIN", dense(body, y, 32))], x)
    positive = model.op("GREATER", model.op("SUM", y, [0, 1, 2]), 0.0, dtype="bool")
    branches = (lambda body, z, op=op: [body.op(op, z)] for op in ("NEG", "ABS"))
    return control.branch(model, positive, *branches, y)


def turns_from_the_length(model, x):
    return control.repeat(model, length_of(model, x), lambda body, _, y: [body.op("COS", y)], x)


def model_of(layers, shape=(1, 9, 32)):
    model = ModelBuilder()
    model.output(*layers(model, model.input(shape, has_unknown_size=True)))
    return model.build()


def by_length(lengths=LENGTHS):
    return [[noise(1, length, 32)] for length in lengths]


@pytest.mark.parametrize(
    "layers",
    [
        *(encoder, decoder, audio, winograd, reductions, movement, indices, quantized, spectra),
        *(upsampling, separable, skip_connection, loop_and_branch, turns_from_the_length),
    ],
)
def test_every_length_shares_one_plan(layers, backend):
    follow(model_of(layers), backend, by_length(), poisons=layers is not indices)


def test_batch_and_length_together(backend):
    def layers(model, x):
        rows = model.op("FULLY_CONNECTED", x, noise(32, 32), None)
        y = model.op(
            "RESHAPE", rows, model.op("SHAPE", x, dtype="int32", out_type="int32"), shape=x.shape
        )
        return [model.op("BATCH_MATMUL", y, x, adj_x=True), rows]

    sizes = [(1, 9), (7, 12), (3, 15), (8, 16), (1, 1), (5, 3), (1, 16), (8, 2)]
    follow(model_of(layers), backend, [[noise(*each, 32)] for each in sizes])


def flattened(model, x):
    return [dense(model, model.op("RESHAPE", x, [-1, 32]), 5)]


def after_the_first(model, x):
    """Its inner tensors are empty for a length of one."""
    rest = model.op("SLICE", x, [0, 1, 0], [-1, -1, -1])
    return [*flattened(model, rest), model.op("CONCATENATION", rest, x, axis=1)]


@pytest.mark.parametrize("layers", [flattened, after_the_first])
def test_an_empty_extent_needs_no_other_plan(layers, backend):
    sizes = [(1, 9), (2, 3), (3, 5), (0, 4), (4, 4), (2, 1), (0, 1)]
    sizes += [(3, 0), (0, 0), (0, 7), (5, 0)] * (layers is flattened)
    follow(model_of(layers), backend, [[noise(*each, 32)] for each in (*sizes, (2, 2))])


def test_a_result_from_an_empty_tensor_takes_one_more_plan(backend):
    content = model_of(lambda model, x: [model.op("SUM", x, [1])])
    sizes = [(1, 9), (2, 3), (2, 0), (4, 4), (3, 0), (0, 0), (1, 2)]
    follow(content, backend, [[noise(*each, 32)] for each in sizes], plans=2)


def test_a_tensor_that_is_always_empty(backend):
    def layers(model, x):
        backwards = model.op("REVERSE_V2", x, [1])
        parts = model.multi_op("SPLIT_V", x, [0, -1], 2, dtypes=["float32"] * 2, num_splits=2)
        turned = model.op("TRANSPOSE", parts[0], [0, 2, 1])
        return [turned, model.op("CONCATENATION", *parts, backwards, axis=2)]

    follow(model_of(layers), backend, by_length())


def test_lengths_that_keep_their_difference(backend):
    """A cache of keys starts empty, and its mask is one longer."""
    model = ModelBuilder()
    past, mask = (model.input((n, 4), has_unknown_size=True) for n in (1, 2))
    model.output(model.op("ADD", model.op("CONCATENATION", past, noise(1, 4)), mask))
    follow(model, backend, [[noise(n, 4), noise(n + 1, 4)] for n in (1, 20, 0, 1, 2, 37)])


def test_an_axis_that_is_broadcast_in_only_some_calls():
    model = ModelBuilder()
    model.output(model.op("MUL", *(model.input((2, 5)) for _ in "ab")))
    sizes = [(2, 2), (7, 7), (1, 1), (1, 6), (4, 1), (3, 3), (1, 9), (5, 1)]
    follow(model, "cpu", [[noise(a, 5), noise(b, 5, seed=1)] for a, b in sizes], plans=3)


def test_a_shape_that_the_model_cannot_take_is_refused_and_forgotten():
    subject = follow(model_of(decoder), "cpu", by_length(LENGTHS[:3]))
    with pytest.raises(RuntimeError, match="cannot take inputs of shape"):
        ask(subject, [noise(1, 5, 31)])
    with pytest.raises(RuntimeError, match="index that is out of range"):
        ask(subject, [noise(1, 65, 32)])
    assert_same(ask(subject, values := [noise(1, 7, 32)]), ask(load(model_of(decoder)), values))


def test_a_shape_that_crosses_a_seam(backend):
    def layers(model, x):
        shape = model.op("SHAPE", model.op("NEG", x), dtype="int32", out_type="int32")
        left = unsupported(model, model.op("RESHAPE", model.op("ABS", x), [1, -1, 8, 4]))
        return [model.op("SIN", model.op("RESHAPE", left, shape, shape=x.shape))]

    follow(model_of(layers), backend, by_length(), plans=3, left=["CONV_2D"])


def test_only_the_first_few_shapes_have_plans_of_their_own(builds):
    subject = load(model_of(encoder), create("cpu"))
    for (values,) in by_length(LENGTHS[1:]):
        ask(subject, [values])
    for _ in range(500):
        subject.invoke()
    assert [bool(each.origin) for each in builds] == [False] * FIRST_FEW + [True]


def test_interpreters_that_each_take_one_shape_never_need_free_axes(builds):
    content, gpu = model_of(flattened), create("cpu")
    for _ in range(8):
        ask(load(content, gpu), [noise(1, 20, 32)])
    assert not any(each.origin for each in builds)


def test_a_partition_that_is_made_anew_remembers_its_shapes(builds):
    """A resize makes tflite-runtime 2.14 undo its delegates, and apply them again."""
    model = ModelBuilder()
    x = model.input((1, 9, 4, 8), has_unknown_size=True)
    model.output(convolve(model, model.op("MIRROR_PAD", x, [[0, 0], [1, 1], [0, 0], [0, 0]])))
    stock, subject = load(model), load(model, create("cpu"), xnnpack=True)
    for length in range(10, 20):
        assert_same(ask(subject, values := [noise(1, length, 4, 8)]), ask(stock, values))
    assert sum(not each.origin for each in builds) == FIRST_FEW


def test_the_plan_for_every_length_is_cached(monkeypatch):
    follow(model_of(encoder), "cpu", by_length())
    monkeypatch.setattr("delegate.runtime.executors.compiling.compile", None)
    follow(model_of(encoder), "cpu", by_length([9, 40, 3]))


def looks_up_and_counts(model, x):
    """It has a large table, a variable, and int64 results."""
    best = model.op("ARG_MAX", x, 2, dtype="int64", output_type="int64")
    (total,) = control.variables(model, total=np.zeros(1, "f"))
    total.assign(model, after := model.op("ADD", total.read(model), 1.0))
    return [best, model.op("MUL", model.op("GATHER", noise(5000, 64), best), after)]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("layers", [encoder, winograd, looks_up_and_counts])
def test_a_resize_and_its_call_run_no_python(layers, threads):
    stock, subject = (
        load(model_of(layers)),
        load(model_of(layers), create("cpu", num_threads=threads)),
    )

    def resize_and_invoke(value):
        subject.resize_tensor_input(0, value.shape)
        subject.allocate_tensors()
        subject.set_tensor(0, value)
        subject.invoke()

    for number, values in enumerate(by_length([*LENGTHS, 700])):
        frames = our_frames_in(partial(resize_and_invoke, *values))
        got = [subject.get_tensor(each["index"]) for each in subject.get_output_details()]
        assert_same(got, ask(stock, values))
        assert number <= FIRST_FEW or not frames


def test_memory_follows_the_largest_shape():
    code = """
        import resource, sys
        import numpy as np
        from tests.ops.resizing import ask
        from tests.support import ModelBuilder, convolve, create, load
        model = ModelBuilder()
        x = model.input((1, 8, 8, 3))
        for channels in (16, 16, 3):
            x = convolve(model, x, channels)
        model.output(x)
        subject = load(model, create("cpu")) if {} else load(model, xnnpack=True)
        for side in (1400, 1390, 1380, 300, 1410, 1000, 1420):
            ask(subject, [np.ones((1, side, side, 3), np.float32)])
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    ours, stock = (int(run_python(code.format(each)).stdout) for each in (True, False))
    assert ours < 1.2 * stock


def test_rows_are_quantized_alike_at_any_length():
    subject = load(model_of(lambda model, x: [signs(model, x, 0)], (1, 64)), create("cpu"))
    (want,) = ask(subject, [values := noise(30, 64)])
    for rows in (20, 31, 32):
        ask(subject, [np.full((rows, 64), np.nan, np.float32)])
    for rows in (1, 7, 29):
        assert_same(ask(subject, [values[:rows]]), [want[:rows]])


@pytest.mark.parametrize("rows", [2, 5, 200])
def test_an_image_is_quantized_alike_on_either_plan(rows, builds):
    def layers(model, x):
        stored = (noise(32, 2, 3, 32) * 127).astype(np.int8)
        weights = model.constant(stored, Quantization((0.01,), (0,)))
        return [model.op("CONV_2D", model.op("NEG", x), weights, noise(32))]

    values = [noise(2, rows, 3, 32)]
    want = infer(load(model_of(layers, values[0].shape), create("cpu")), values)
    subject = load(model_of(layers, (1, 6, 3, 32)), create("cpu"))
    for height in (20, 31, 32):
        ask(subject, [np.full((1, height, 3, 32), 1e6, np.float32)])
    assert_same(ask(subject, values), want)
    assert builds[-1].origin


def test_a_pixel_with_no_data_at_any_size():
    content = model_of(lambda model, x: [convolve(model, x, 32)], (1, 9, 16, 32))
    image = noise(1, 41, 16, 32)
    image[0, 40, 5], image[0, 21, 9] = np.nan, np.nan
    follow(content, "cpu", [[noise(1, 9, 16, 32)], [noise(1, 50, 16, 32)], [image]])


def test_float16_at_any_length_until_it_falls_short(backend):
    def layers(model, x):
        return [model.op("SUM", model.op("SOFTMAX", dense(model, dense(model, x, 48), 32)), [1])]

    gpu = create(backend, precision_loss_allowed=True)
    stock, subject = load(model_of(layers)), load(model_of(layers), gpu)
    for scale in (1, 1e7):
        for (values,) in by_length():
            (got,), (want,) = (ask(each, [values * scale]) for each in (subject, stock))
            np.testing.assert_allclose(got, want, atol=0.01)
        (partition,) = gpu.report.partitions
        assert bool(partition.float32_calls) == (scale > 1)


def test_the_profile_covers_calls_at_any_length(backend):
    gpu = create(backend, profiling=True)
    stock, subject = load(model_of(winograd)), load(model_of(winograd), gpu)
    for values in by_length(LENGTHS[:6]):
        assert_same(ask(subject, values), ask(stock, values))
    layers = gpu.report.partitions[0].layers
    assert sum("CONV_2D" in each.ops for each in layers if each.seconds > 0) == 2
