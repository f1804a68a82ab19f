"""What a model computes from its own shapes follows them at run time, with no other plan."""

import pytest

from delegate.modelbuilder import ModelBuilder
from tests.ops.resizing import follow
from tests.runtime.test_lengths import length_of
from tests.support import noise

SIZES = [(2, 6), (3, 21), (1, 1), (1, 2), (5, 3), (2, 16), (4, 67), (9, 9), (1, 33)]


def shape_of(model, x, dtype="int32"):
    return model.op("SHAPE", x, dtype=dtype, out_type=dtype)


def segments(model, x):
    """As Keras merges axes. The segment -1 is left out."""
    shape = shape_of(model, x)
    rows = model.op("UNSORTED_SEGMENT_PROD", shape, [0, 0, 1], 2)
    others = (
        model.op(f"UNSORTED_SEGMENT_{x}", shape, [1, 1, -1], 3) for x in ("SUM", "MAX", "MIN")
    )
    return [model.op("RESHAPE", x, rows, shape=(12, 4)), *others]


def broadcasts(model, x):
    column = model.op("MEAN", x, [0, 2], keep_dims=True)
    shape = model.op("BROADCAST_ARGS", shape_of(model, column), shape_of(model, x), shape=(3,))
    return [
        model.op("BROADCAST_TO", column, shape, shape=x.shape, version=2),
        model.op("FILL", shape, 2.5, dtype="float32", shape=x.shape),
        model.op("TILE", noise(1, 2, 1), shape, shape=(2, 12, 4)),
    ]


def integers(model, x):
    n, t = length_of(model, x, 0), length_of(model, x)
    names = "ADD SUB MUL DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM SQUARED_DIFFERENCE".split()
    sizes = [model.op("ABS", model.op(name, t, n)) for name in names]
    for name in ("LESS", "GREATER_EQUAL", "EQUAL", "NOT_EQUAL"):
        sizes.append(model.op("SELECT_V2", model.op(name, t, n, dtype="bool"), t, 3, dtype="int32"))
    sizes += [
        model.op(name, shape_of(model, x), [0]) for name in ("SUM", "REDUCE_PROD", "REDUCE_MAX")
    ]
    every = model.op("PACK", *sizes, values_count=len(sizes))
    total = model.op("GATHER", model.op("CUMSUM", every, 0), [len(sizes) - 1])
    return [every, model.op("FILL", total, 1, dtype="int32", shape=(1,))]


def floats(model, x):
    """As a resize by a factor is written."""
    length = model.op("CAST", length_of(model, x), dtype="float32")
    scaled = model.op("ADD", model.op("DIV", model.op("MUL", length, 0.7), 1.1), 1.0)
    sizes = [model.op(name, scaled) for name in ("CEIL", "FLOOR", "ROUND", "SQRT")]
    sizes.append(model.op("MAXIMUM", model.op("SUB", scaled, 2.0), 1.5))
    whole = [model.op("CAST", each, dtype="int32") for each in sizes]
    pairs = (model.op("PACK", *whole[at : at + 2], values_count=2) for at in (0, 2, 3))
    image = model.op("EXPAND_DIMS", x, 0)
    resized = (model.op("RESIZE_BILINEAR", image, each, shape=(1, 1, 1, 4)) for each in pairs)
    return [scaled, *resized, model.op("RANGE", 0.5, scaled, 0.3, shape=(1,))]


def positions(model, x):
    """As litert-torch writes positions, in int64, and a slice of a table."""
    length = model.op("GATHER", shape_of(model, x, "int64"), 1)
    zero, one = (model.op("CAST", each, dtype="int64") for each in (0, 1))
    places = model.op("RANGE", zero, length, one, shape=(6,))
    far = model.op("MUL", places, length)
    end = model.op("PACK", length_of(model, x), 4, values_count=2)
    table = model.op("STRIDED_SLICE", noise(100, 4), [0, 0], end, [1, 1], shape=(6, 4))
    downwards = model.op("RANGE", length_of(model, x), -2, -3, shape=(3,))
    hot = model.op(
        "ONE_HOT", [0, 2], length_of(model, x), 1.0, 0.0, axis=-1, dtype="float32", shape=(2, 6)
    )
    return [model.op("CAST", far, dtype="float32"), model.op("ADD", x, table), downwards, hot]


def dilation(model, x):
    """As TensorFlow pads an axis to a multiple, around a dilated convolution."""
    extra = model.op(
        "FLOOR_MOD", model.op("SUB", 4, model.op("FLOOR_MOD", length_of(model, x), 4)), 4
    )
    margins = model.op("RESHAPE", model.op("PACK", 0, extra, values_count=2), [1, 2])
    cells = model.op("SPACE_TO_BATCH_ND", x, [4], margins, shape=(8, 2, 4))
    back = model.op("BATCH_TO_SPACE_ND", model.op("SIN", cells), [4], margins, shape=x.shape)
    both = model.op("PAD", margins, [[1, 1], [0, 0]])
    return [model.op("ADD", back, x), model.op("PAD", x, both, shape=(2, 8, 4))]


def transposed(model, x):
    n, t = length_of(model, x, 0), length_of(model, x)
    image, results = model.op("EXPAND_DIMS", x, 1), []
    for stride, taps, padding, more in ((4, 8, "SAME", 0), (2, 3, "VALID", 1), (3, 3, "SAME", 0)):
        width = model.op("ADD", model.op("MUL", t, stride), more)
        channels = 1 if taps == stride else 6
        shape = model.op("PACK", n, 1, width, channels, values_count=4)
        params = {
            "stride": (1, stride),
            "padding": padding,
            "shape": (2, 1, 6 * stride + more, channels),
        }
        results.append(
            model.op("TRANSPOSE_CONV", shape, noise(channels, 1, taps, 4), image, **params)
        )
    shape = model.op("PACK", 1, 2, model.op("MUL", n, 2), model.op("MUL", t, 2), 3, values_count=5)
    volume = model.op("EXPAND_DIMS", model.op("EXPAND_DIMS", x, 0), 0)
    params = {"stride": 2, "padding": "SAME", "shape": (1, 2, 4, 12, 3)}
    return [*results, model.op("CONV_3D_TRANSPOSE", shape, noise(2, 3, 3, 3, 4), volume, **params)]


def spectra(model, x):
    spectrum = model.op("RFFT2D", x, [8, 4], dtype="complex64")
    return [model.op(name, spectrum, dtype="float32") for name in ("COMPLEX_ABS", "REAL", "IMAG")]


MODELS = segments, broadcasts, integers, floats, positions, dilation, transposed, spectra


def model_of(layers):
    model = ModelBuilder()
    model.output(*layers(model, model.input((*SIZES[0], 4), has_unknown_size=True)))
    return model


@pytest.mark.parametrize("layers", MODELS)
def test_it_follows_the_shapes(layers, backend):
    follow(model_of(layers), backend, [[noise(*each, 4)] for each in SIZES])
