"""Every op takes extents that arrive at run time: one plan gives the stock answer for any shape."""

import numpy as np
import pytest

from delegate import ops
from delegate.graph.control import COPY, REPLACE_ROWS, SIZES, WINDOW_AT
from delegate.modelbuilder import ModelBuilder
from tests.control import repeat, with_row
from tests.ops import test_free_extents_of_rare_ops, test_shape_arithmetic
from tests.ops.cases import I8, I16, U8, case, flags, ints, per_channel, q, w, x
from tests.ops.recurrent_models import Layers
from tests.ops.resizing import check_resizing, follow
from tests.runtime import test_lengths
from tests.support import noise

IMAGE, ROWS = ("n", "t", "u"), ("n", "t")
SAME, VALID = {"padding": "SAME"}, {"padding": "VALID"}
POSITIVE = {"span": (0.5, 2)}
UNARY = """
    ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH LEAKY_RELU LOGISTIC NEG RELU RELU6 RELU_0_TO_1
    RELU_N1_TO_1 ROUND SIGN SIN SQUARE TANH ZEROS_LIKE
""".split()
BINARY = "ADD ATAN2 MAXIMUM MINIMUM MUL SQUARED_DIFFERENCE SUB".split()
COMPARISONS = "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL".split()


def weights(*shape):
    return w(*shape, **q(0.01))


def bias(count):
    return w(count, span=(-500, 500), **q(5e-4, dtype="int32"))


GROUPS = {
    "unary": [
        *(case(op, x(*ROWS)) for op in UNARY),
        *(case(op, x(*ROWS, 3, **POSITIVE)) for op in ("LOG", "RSQRT", "SQRT")),
        case("LOGISTIC", x(*ROWS, **I8), **q(1 / 256, -128)),
        case("LOGICAL_NOT", flags(*ROWS)),
        case("CAST", ints(*ROWS), dtype="float32"),
        case("BITCAST", x(*ROWS), dtype="int32"),
        case("QUANTIZE", x(*ROWS), **I8),
        case("DEQUANTIZE", x(*ROWS, 5, **U8), dtype="float32"),
    ],
    "binary": [
        *(case(op, x(*ROWS), x(*ROWS)) for op in BINARY),
        *(case(op, ints(*ROWS), ints("t"), dtype="bool") for op in COMPARISONS),
        *(case(op, flags(*ROWS), flags("n", 1)) for op in ("LOGICAL_AND", "LOGICAL_OR")),
        *(case(op, ints(*ROWS), ints("t", span=(1, 9))) for op in ("FLOOR_DIV", "FLOOR_MOD")),
        *(case(op, ints(*ROWS), ints("t", span=(0, 9))) for op in ("BITWISE_XOR", "RIGHT_SHIFT")),
        *(case(op, x(*ROWS, **POSITIVE), x(1, "t", **POSITIVE)) for op in ("DIV", "POW")),
        case("ADD_N", x(*ROWS), x(*ROWS), x(*ROWS)),
    ],
    "broadcasts": [
        case("ADD", x(*IMAGE, 3), w(3)),
        case("MUL", x(*IMAGE, 8), x("n", 1, 1, 8)),
        case("SUB", x("n", "t", 1), x("n", 1, "u")),
        case("ADD", x(*ROWS, 20, **I8), x("t", 1, **I8), **I8),
        case("PRELU", x(*IMAGE, 5), w(1, 1, 5)),
        case("SELECT", flags("n"), x(*ROWS), x(*ROWS)),
        case("SELECT", flags(*ROWS), x(*ROWS), x(*ROWS)),
        case("SELECT_V2", flags("n", 1, "u"), x(*IMAGE), x("t", 1), dtype="float32"),
    ],
    "convolutions": [
        case("CONV_2D", x(*IMAGE, 3), w(8, 3, 3, 3), w(8), stride=2, **SAME),
        case("CONV_2D", x("n", "t+4", "u+2", 4), w(20, 3, 2, 4), w(20), dilation=2, **VALID),
        case("CONV_2D", x(*IMAGE, 24), w(40, 1, 1, 24), w(40), activation="RELU"),
        case("CONV_2D", x(*IMAGE, 8), w(6, 3, 5, 4), w(6), stride=(3, 1), **SAME),
        case("CONV_2D", x(1, 1, "t", 16), w(1, 1, 11, 16), w(1), **SAME),
        case("CONV_3D", x(1, *IMAGE, 2), w(2, 3, 3, 2, 4), w(4), **SAME),
    ],
    "winograd": [case("CONV_2D", x(*IMAGE, 32), w(32, 3, 3, 32, span=(-0.1, 0.1)), w(32), **SAME)],
    "depthwise": [
        case("DEPTHWISE_CONV_2D", x(*IMAGE, 20), w(1, 3, 3, 20), w(20), **SAME),
        case("DEPTHWISE_CONV_2D", x(*IMAGE, 3), w(1, 5, 5, 6), w(6), stride=2, **SAME),
        case("DEPTHWISE_CONV_2D", x("n", "t", 1, 8), w(1, 9, 1, 8), w(8), **SAME),
        case(
            "DEPTHWISE_CONV_2D", x(*IMAGE, 16, **I8), w(1, 3, 3, 16, **q(0.01)), bias(16), **q(0.2)
        ),
    ],
    "quantized": [
        case("CONV_2D", x(*IMAGE, 8, **I8), weights(12, 3, 3, 8), bias(12), stride=2, **q(0.4)),
        case("FULLY_CONNECTED", x("t", 70, **I8), weights(40, 70), bias(40), **q(0.4)),
        case(
            "FULLY_CONNECTED",
            x("t", 70, **I16),
            w(9, 70, **per_channel(9, 0)),
            None,
            **q(8e-3, 0, "int16"),
        ),
        case("BATCH_MATMUL", x(*ROWS, 8, **I8), x("n", 8, "u", **I8), **q(0.8)),
        case("BATCH_MATMUL", x(*IMAGE, **I8), x("n", "u", 8, **I8), **q(1.5)),
    ],
    "products": [
        case("FULLY_CONNECTED", x(*ROWS, 33), w(70, 33), w(70), keep_num_dims=True),
        case("FULLY_CONNECTED", x("t", 600), w(300, 600, span=(-0.1, 0.1)), None),
        case("FULLY_CONNECTED", x("t", 64), w(2, 64), w(2)),
        case("BATCH_MATMUL", x(*ROWS, 8), x("n", 8, "u")),
        case("BATCH_MATMUL", x(*ROWS, 20), x("n", "u", 20), adj_y=True),
        case("BATCH_MATMUL", x(*IMAGE), x("u", 24)),
        case("BATCH_MATMUL", x("n", "u", "t"), x("n", 3, "u"), adj_x=True, adj_y=True),
    ],
    "pools": [
        case("MAX_POOL_2D", x(*IMAGE, 5), filter=3, stride=2, **SAME),
        case("MAX_POOL_2D", x(*IMAGE, 20, **I8), filter=5, stride=1, **SAME),
        case("AVERAGE_POOL_2D", x(*IMAGE, 8), filter=3, stride=2, **SAME),
        case("AVERAGE_POOL_2D", x("n", "t+1", "u+1", 3), filter=2, stride=2, **VALID),
        case("L2_POOL_2D", x("n", "t", 3, "u"), filter=2, stride=1, **SAME),
    ],
    "resizing": [
        case("RESIZE_BILINEAR", x(*IMAGE, 3), [7, 10], half_pixel_centers=True),
        case("RESIZE_BILINEAR", x(*IMAGE, 4, **I16), [5, 9], align_corners=True),
        case("RESIZE_NEAREST_NEIGHBOR", x(*IMAGE, 3), [6, 14], align_corners=True),
        case("RESIZE_NEAREST_NEIGHBOR", x(*IMAGE, 5, **U8), [6, 14], half_pixel_centers=True),
    ],
    "reductions": [
        case("MEAN", x(*IMAGE, 8), [1, 2]),
        case("MEAN", x(*IMAGE, 8, **I8), [1, 2], **I8),
        case("SUM", x(*IMAGE), [2]),
        case("SUM", x("t*u*9", **POSITIVE), [0]),
        case("REDUCE_MAX", x(*IMAGE, 3), [0, 2], keep_dims=True),
        case("REDUCE_MIN", x("t", 4), [1]),
        case("REDUCE_PROD", x(*ROWS, **POSITIVE), [0]),
        case("REDUCE_ALL", flags(*ROWS, share=0.9), [1]),
        case("REDUCE_ANY", flags(*ROWS, share=0.1), [1]),
        case("CUMSUM", x(*IMAGE), 1, reverse=True),
        case("ARG_MAX", x(*ROWS), 1, dtype="int32", output_type="int32"),
        case("ARG_MIN", x(*IMAGE), 1, dtype="int64", output_type="int64"),
    ],
    "norms": [
        case("SOFTMAX", x(*ROWS)),
        case("SOFTMAX", x("t", 5)),
        case("SOFTMAX", x(*ROWS, **I8), **q(1 / 256, -128)),
        case("LOG_SOFTMAX", x(*ROWS, 40)),
        case("L2_NORMALIZATION", x(*ROWS)),
        case("LOCAL_RESPONSE_NORMALIZATION", x(*IMAGE, 6), radius=2, bias=1, alpha=0.5, beta=0.75),
    ],
    "views": [
        case("RESHAPE", x(*IMAGE, 2), [-1, 2]),
        case("SQUEEZE", x("n", 1, "t"), squeeze_dims=[1]),
        case("EXPAND_DIMS", x(*ROWS), -1),
        case("TRANSPOSE", x(*IMAGE), [0, 2, 1]),
        case("TRANSPOSE", x(*IMAGE, 3), [0, 3, 1, 2]),
        case("TRANSPOSE", x("n", 3, "t", "u", **I8), [0, 2, 3, 1]),
        case("REVERSE_V2", x(*IMAGE), [1]),
        case("REVERSE_V2", x(*ROWS), [1]),
        case("TILE", x(*ROWS), [2, 3]),
        case("DEPTH_TO_SPACE", x(*IMAGE, 8), block_size=2),
        case("SPACE_TO_DEPTH", x("n", "2*t", "2*u", 3), block_size=2),
        case("SHAPE", x(*IMAGE), dtype="int64", out_type="int64"),
        case("RANK", x(*IMAGE), dtype="int32"),
    ],
    "slices": [
        case("SLICE", x("n", "t+1", 4), [0, 1, 1], [1, 1, 2]),
        case("STRIDED_SLICE", x(*IMAGE), [0, -1, 0], [9, 0, 30], [1, 1, 2], shrink_axis_mask=2),
        case("STRIDED_SLICE", x("n", "t+2"), [0, -2], [0, 0], [1, -3], end_mask=3),
        case("SPLIT", 1, x("n", "2*t", 3), dtypes=["float32"] * 2, num_splits=2),
        case("SPLIT_V", x("n", "t+2"), [2, -1], 1, dtypes=["float32"] * 2, num_splits=2),
        case("UNPACK", x(*ROWS, 2), dtypes=["float32"] * 2, axis=2, num=2),
        case("CONCATENATION", x(*ROWS), x("n", "u"), x("n", 2), axis=1),
        case("PACK", x(*ROWS), x(*ROWS), axis=1, values_count=2),
    ],
    "margins": [
        case("PAD", x(*IMAGE, 3), [[0, 0], [1, 2], [3, 0], [0, 0]]),
        case("PADV2", x(*ROWS), [[1, 0], [2, 5]], 1.5),
        case("MIRROR_PAD", x("n", "t+2", "u+1"), [[0, 0], [2, 1], [1, 1]]),
        case("MIRROR_PAD", x(*ROWS, 8), [[0, 0], [1, 1], [0, 0]], mode="SYMMETRIC"),
        case("SPACE_TO_BATCH_ND", x("n", "2*t", "3*u-1", 3), [2, 3], [[2, 0], [0, 1]]),
        case("BATCH_TO_SPACE_ND", x("4*n", "t", "u", 3), [2, 2], [[0, 1], [0, 0]]),
    ],
    "indices": [
        case("GATHER", w(10, 6), ints(*ROWS, span=(0, 10))),
        case("GATHER", x("n", "t+2", "u"), ints("u", span=(0, 3)), axis=1),
        case("GATHER_ND", x("n+1", "t+1", 3), ints("u", 2, span=(0, 2))),
        case("EMBEDDING_LOOKUP", ints("t", span=(0, 7)), w(7, 12), dtype="float32"),
        case("ONE_HOT", ints(*ROWS, span=(0, 5)), 5, 1.0, 0.0, axis=1, dtype="float32"),
        case("REVERSE_SEQUENCE", x("n", "t+2", 3), ints("n", span=(0, 4)), seq_dim=1, batch_dim=0),
        case("DYNAMIC_UPDATE_SLICE", x("n", "t+u", 4), x("n", "u", 4), ints(3, span=(0, 9))),
    ],
}


@pytest.mark.parametrize("cases", GROUPS.values(), ids=GROUPS)
def test_one_plan_takes_every_shape(cases, target):
    check_resizing(cases, target)


RECURRENT = {
    "lstm": lambda **sizes: Layers(units=21, **sizes).lstm(),
    "integers": lambda **sizes: Layers("integer", **sizes).lstm(time_major=True),
    "everything": lambda **sizes: Layers(**sizes).lstm(projection=4, peephole=True, norm=True),
    "both ways": lambda **sizes: Layers(**sizes).bidirectional_lstm(time_major=True),
    "rnn": lambda **sizes: Layers(**sizes).rnn(),
    "rnn both ways": lambda **sizes: Layers(**sizes).bidirectional_rnn(),
    "lstm step": lambda **sizes: Layers(**sizes).lstm("LSTM"),
    "rnn step": lambda **sizes: Layers(**sizes).rnn("RNN"),
    "svdf": lambda **sizes: Layers(**sizes).svdf(2, 5),
}


@pytest.mark.parametrize("build", RECURRENT.values(), ids=RECURRENT)
def test_recurrent_layers_take_any_batch_and_length(build, backend):
    """A program that changes the batch has to resize the state too."""
    sizes, random = [(2, 5), (3, 21), (1, 1), (1, 40), (9, 2)], np.random.default_rng(0)
    models = [build(batch=batch, steps=steps).model for batch, steps in sizes]

    def values(tensor):
        scale = 128 if tensor.quantization else 1
        return (random.uniform(-1, 1, tensor.shape) * scale).astype(tensor.dtype)

    def resize_state(interpreter, inputs):
        model = next(each for each in models if each.inputs[0].shape == inputs[0].shape)
        for tensor in (each for each in model.tensors if each.is_variable):
            interpreter.resize_tensor_input(tensor.index, tensor.shape)

    calls = [[*map(values, each.inputs)] for each in models]
    follow(models[0], backend, calls, before=resize_state)


def test_windows_at_run_time_places(backend):
    """A loop reads a row on each turn, and writes one as Keras does."""

    def turn(body, count, done, rows):
        place = body.op("PACK", count, 0, values_count=2)
        row = body.op("SLICE", rows, place, [1, -1], shape=(1, 4))
        return [
            with_row(body, done, count, body.op("SIN", body.op("SQUEEZE", row, squeeze_dims=[0]))),
            rows,
        ]

    model = ModelBuilder()
    rows = model.input((5, 4), has_unknown_size=True)
    turns = test_lengths.length_of(model, rows, 0)
    model.output(repeat(model, turns, turn, model.op("NEG", rows), rows)[0])
    follow(model, backend, [[noise(*each)] for each in ((5, 4), (9, 7), (1, 1), (30, 3), (2, 20))])


def test_a_product_whose_free_columns_never_fill_a_vector(target):
    model = ModelBuilder()
    rows = model.input((5, 4), has_unknown_size=True)
    last = model.op("STRIDED_SLICE", rows, [0, -3], [0, 0], [1, 1], end_mask=3)
    model.output(model.op("BATCH_MATMUL", rows, last, adj_x=True))
    follow(model, target, [[noise(*each)] for each in ((5, 4), (9, 7), (1, 1), (30, 3), (2, 20))])


def test_every_op_is_tested_with_free_extents():
    models = [build().model for build in RECURRENT.values()]
    models += map(test_shape_arithmetic.model_of, test_shape_arithmetic.MODELS)
    control = ModelBuilder()
    test_lengths.loop_and_branch(control, control.input((1, 9, 32)))
    tested = {node.op for model in (*models, control) for node in model.nodes}
    tested |= {each.op for cases in GROUPS.values() for each in cases}
    tested |= test_free_extents_of_rare_ops.COVERED | {WINDOW_AT, REPLACE_ROWS}
    # No file names the first two, and the last takes only a constant.
    assert set(ops.REGISTRY) - tested == {COPY, SIZES, "DENSIFY"}
