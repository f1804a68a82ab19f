"""Rare ops and fused rows take free extents."""

import numpy as np
import pytest

from delegate.compiler import lower
from delegate.graph.fused import BY_ROWS, FORMULA
from delegate.modelbuilder import ModelBuilder
from tests.ops import test_audio, test_detection, test_lookups, test_stablehlo, test_suppression
from tests.ops.cases import I8, case, ints, x
from tests.ops.resizing import SIZES, check_resizing, follow
from tests.support import infer, load, noise
from tests.transformers import halves, layer_norm, rms_norm, rotate

IMAGES = [tuple(each.values()) for each in SIZES]
WINDOW = {"filter": (2, 3), "stride": (2, 3)}


def top(source, count):
    return case("TOPK_V2", source, count, dtypes=[source.dtype, "int32"])


GROUPS = {
    "top k": [
        top(ints("n", "9*t*u-6", span=(0, 40)), 3),
        top(x("n", "t*u+69", **I8), 70),
        top(x("t", 90), 5),
    ],
    "scatters": [
        case("SCATTER_ND", ints("t", 1, span=(0, 6)), x("t", 20), [6, 20]),
        case("SCATTER_ND", ints("4*t", "u*n", 2, span=(0, 3)), ints("4*t", "u*n"), [3, 4]),
    ],
}
RARER = {
    "stablehlo": test_stablehlo.OF_ANY_SIZE,
    "lookups": test_lookups.OF_ANY_SIZE,
    "audio": test_audio.OF_ANY_SIZE,
    "suppression": test_suppression.OF_ANY_SIZE,
}


def top_half(model, source):
    length = model.op("GATHER", shape_of(model, source), 1)
    count = model.op("FLOOR_DIV", model.op("ADD", length, 1), 2)
    outputs = [model.tensor((1, 1), dtype) for dtype in ("float32", "int32")]
    model.add("TOPK_V2", [source, count], outputs)
    return outputs


def shape_of(model, tensor):
    return model.op("SHAPE", tensor, dtype="int32", out_type="int32")


def scatters(model, base, indices, updates):
    body = model.subgraph()
    body.output(body.op("STABLEHLO_ADD", body.input(()), body.input(()), shape=()))
    axes = {"update_window_dims": [1], "inserted_window_dims": [0], "index_vector_dim": 1}
    axes |= {"scatter_dims_to_operand_dims": [0], "shape": base.shape, "subgraph": body.index}
    return [
        model.op("STABLEHLO_SCATTER", base, indices, updates, **axes),
        model.op("SCATTER_ND", indices, updates, shape_of(model, base), shape=base.shape),
    ]


def scatter_inputs(n, t, u):
    return [noise(n, u), np.int32(np.abs(noise(t, 1)) * n), noise(t, u)]


def pools(model, source):
    pooled = model.multi_op("MaxPoolingWithArgmax2D", source, dtypes=["float32"] * 2, **WINDOW)
    return [*pooled, model.op("MaxUnpooling2D", *pooled, **WINDOW)]


def pooled(source):
    n, height, width, channels = source.shape
    cells = source.reshape(n, height // 2, 2, width // 3, 3, channels)
    best = cells.max(axis=(2, 4), keepdims=True)
    taps = cells.swapaxes(2, 3).reshape(n, height // 2, width // 3, 6, channels).argmax(axis=3)
    unpooled = np.where(cells == best, cells, 0).reshape(source.shape)
    return [best.squeeze((2, 4)), np.float32(taps + 0.1), unpooled]


def resampled(image, points):
    across, down = (
        np.maximum(1 - np.abs(points[..., axis, None] - np.arange(image.shape[2 - axis])), 0)
        for axis in (0, 1)
    )
    return [np.float32(np.einsum("nijy,nijx,nyxc->nijc", down, across, image))]


def upsample(model, source):
    return [model.op("Convolution2DTransposeBias", source, noise(5, 4, 3, 4), noise(5), stride=2)]


def stock_answers(add, inputs, xnnpack=False):
    """Builds the model for just these shapes, as some stock kernels refuse a resize."""
    return infer(load(model_of(add, inputs), xnnpack=xnnpack), inputs)


# What builds a model, its inputs at some sizes, and its answers if the stock kernels have none.
MODELS = {
    "a free k": (top_half, lambda n, t, u: [noise(n, t * u)], None),
    "a free result": (scatters, scatter_inputs, None),
    "pools": (pools, lambda n, t, u: [noise(n, 2 * t, 3 * u, 5)], pooled),
    "resampler": (
        lambda model, *inputs: [model.op("Resampler", *inputs)],
        lambda n, t, u: [noise(n, t, u, 5), noise(n, u, t + 1, 2) * 4 + 2],
        resampled,
    ),
    "transposed convolution": (
        upsample,
        lambda n, t, u: [noise(n, t, u, 4)],
        lambda *inputs: stock_answers(upsample, inputs, xnnpack=True),
    ),
}


def model_of(add, inputs):
    model = ModelBuilder()
    tensors = [model.input(x.shape, x.dtype.name) for x in inputs]
    model.output(*add(model, *tensors))
    return model


COVERED: set[str] = {
    *(each.op for cases in GROUPS.values() for each in cases),
    *(each.op for cases in RARER.values() for each in cases),
    *(node.op for add, at, _ in MODELS.values() for node in model_of(add, at(*IMAGES[0])).nodes),
    test_detection.OP,
}


@pytest.mark.families
@pytest.mark.parametrize("cases", GROUPS.values(), ids=GROUPS)
def test_one_plan_takes_every_shape(cases, target):
    check_resizing(cases, target)


@pytest.mark.parametrize("cases", RARER.values(), ids=RARER)
def test_one_plan_takes_every_shape_of_a_rarer_op(cases, backend):
    check_resizing(cases, backend)


@pytest.mark.parametrize(("add", "inputs_at", "answers"), MODELS.values(), ids=MODELS)
def test_one_plan_takes_a_model_through_every_shape(add, inputs_at, answers, target):
    calls = [inputs_at(*each) for each in IMAGES]
    follow(model_of(add, calls[0]), target, calls, oracle=answers and (lambda x: answers(*x)))


@pytest.mark.parametrize(
    "variant",
    [
        {"fed_anchors": True},
        {"quantized": True, "use_regular_nms": True, "detections_per_class": 2},
    ],
    ids=["fed anchors", "fewer boxes than anchors"],
)
def test_a_free_number_of_boxes(variant, target):
    def differences(got, want, _):
        test_detection.assert_same_detections(got, want)
        return []

    model, inputs = test_detection.detector(**variant)
    counts = 301, 150, 1, 3, 16, 17, 128, 129, 300
    calls = [[each[..., :count, :] for each in inputs] for count in counts]
    follow(model, target, calls, poisons=False, differences=differences)


def norms(model, source):
    return [layer_norm(model, source), rms_norm(model, source)]


def views(model, source, angles):
    gate, linear = halves(model, model.op("NEG", source))
    gated = model.op("MUL", model.op("LOGISTIC", gate), linear)
    return [rotate(model, source, angles, angles), gated]


def free_norm(model, source):
    centred = model.op("SUB", source, model.op("MEAN", source, [-1], keep_dims=True))
    squares = model.op("MEAN", model.op("SQUARE", centred), [-1], keep_dims=True)
    return [model.op("MUL", centred, model.op("RSQRT", model.op("ADD", squares, 1e-2)))]


def free_gate(model, source):
    gate, linear = model.multi_op("SPLIT", 2, source, dtypes=["float32"] * 2, num_splits=2)
    return [model.op("MUL", model.op("LOGISTIC", gate), linear)]


@pytest.mark.parametrize(
    ("add", "shapes_at", "fused"),
    [
        (norms, lambda n, t, u: [(n, t, 40)], [BY_ROWS] * 2),
        (views, lambda n, t, u: [(n, t, 40), (t, 20)], [FORMULA] * 2),
        (free_norm, lambda n, t, u: [(n, t, u)], [BY_ROWS]),
        (free_gate, lambda n, t, u: [(n, t, 2 * u)], [FORMULA]),
    ],
    ids=["norms", "views", "norm of a free length", "gate of a free length"],
)
def test_rows_and_views_still_fuse(add, shapes_at, fused, backend, monkeypatch):
    graphs, optimise = [], lower.optimise
    monkeypatch.setattr(lower, "optimise", lambda *x: graphs.append(optimise(*x)) or graphs[-1])
    calls = [[noise(*shape) for shape in shapes_at(*each)] for each in IMAGES]
    follow(model_of(add, calls[0]), backend, calls, oracle=lambda x: stock_answers(add, x))
    free = next(each for each in graphs if each.constraints)
    assert [node.op for node in free.nodes if node.inner] == fused
