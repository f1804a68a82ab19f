"""The models that the tests' libraries are exported for, each with its --shape flags."""

import numpy as np

from delegate.graph import Quantization
from delegate.modelbuilder import ModelBuilder
from tests import control
from tests.ops.recurrent_models import Layers
from tests.support import convolve, noise, unsupported


def convolutions(seed=0, activation="RELU"):
    """It has Winograd's filters, weights that are shared, and enough work for threads."""
    model = ModelBuilder()
    x = model.op("SIN", model.input((1, 24, 24, 3)))
    x = convolve(model, x, 48, seed=seed, activation=activation)
    x = convolve(model, convolve(model, x, 48), 8, size=1)
    model.output(x, model.op("MEAN", x, [1, 2]))
    return model


def quantized(scale=0.02):
    def kind(step, zero=0):
        return {"quantization": Quantization((step,), (zero,))}

    model, scales = ModelBuilder(), tuple(np.linspace(0.004, 0.008, 40).tolist())
    x = model.input((1, 9, 9, 24), "int8", **kind(0.05, -3))
    values = (noise(40, 3, 3, 24) * 127).astype(np.int8)
    weights = model.constant(values, Quantization(scales, (0,) * 40))
    products = Quantization(tuple(0.05 * each for each in scales), (0,) * 40)
    bias = model.constant((noise(40) * 999).astype(np.int32), products)
    model.output(model.op("CONV_2D", x, weights, bias, **kind(20 * scale, 5)))
    return model


def hybrid():
    model = ModelBuilder()
    values = (noise(64, 256) * 127).astype(np.int8)
    weights = model.constant(values, Quantization((0.01,), (0,)))
    x = model.op("FULLY_CONNECTED", model.input((16, 256)), weights, None, version=3)
    model.output(x)
    return model


def sparse():
    model, weights = ModelBuilder(), noise(32, 64) * (noise(32, 16) > 0.5).repeat(4, 1)
    dense = model.tensor(weights.shape)
    model.add("DENSIFY", [model.sparse_constant(weights, 4)], [dense])
    model.output(model.op("FULLY_CONNECTED", model.input((2, 64)), dense, None))
    return model


def embedding():
    """Its table is large enough to be read where it lies, and its indices can be wrong."""
    model = ModelBuilder()
    rows = model.op("GATHER", noise(5000, 64), model.input((3,), "int64"))
    model.output(rows, model.op("ARG_MAX", rows, 1, dtype="int64", output_type="int64"))
    return model


def any_size():
    model = ModelBuilder()
    x = model.input((1, 1, 1, 3), has_unknown_size=True)
    y = convolve(model, convolve(model, x, 8, stride=2), 4)
    model.output(y, model.op("SHAPE", y, dtype="int32", out_type="int32"))
    return model


def lstm():
    layers = Layers()
    layers.lstm()
    return layers.model


def counter():
    """Two signatures share a variable. The main one has a loop and a branch."""
    model = ModelBuilder()
    (total,) = control.variables(model, total=noise(4, 20))
    x, turns = model.input((4, 20)), model.input((), "int32")
    (summed,) = control.repeat(model, turns, lambda g, _, y: [g.op("ADD", y, 0.5)], x)
    is_long = model.op("GREATER", turns, 2, dtype="bool")
    either = [lambda g, y, name=name: [g.op(name, y)] for name in ("NEG", "ABS")]
    (chosen,) = control.branch(model, is_long, *either, summed)
    total.assign(model, new := model.op("ADD", total.read(model), chosen))
    model.output(new)
    other = model.subgraph()
    other.add("CALL_ONCE", [], [], subgraph=1)
    other.output(other.op("MUL", total.read(other), other.input(())))
    model.signature, other.signature = "add", "scaled"
    return model


def growing():
    model = ModelBuilder()
    rows, turns = model.input((2, 4), has_unknown_size=True), model.input((), "int32")
    model.output(*control.repeat(model, turns, control.with_mean, rows))
    return model


def overflowing():
    model = ModelBuilder()
    scaled = model.op("MUL", model.input((64,)), 1000.1)
    model.output(model.op("MINIMUM", model.op("REVERSE_V2", scaled, [0]), 1e6))
    return model


def plain_outputs():
    """Its outputs are an input, a constant in the file, and one that is folded."""
    model = ModelBuilder()
    x, constant = model.input((3,)), model.constant(noise(50))
    model.output(x, constant, model.op("NEG", constant), model.op("ABS", x))
    return model


def divided():
    """It has partitions of two and of three nodes. The first folds the other's weights."""
    model = ModelBuilder()
    weights = model.op("DEQUANTIZE", noise(4, 3, 3, 4).astype(np.float16), dtype="float32")
    x = convolve(model, model.op("ABS", model.input((1, 6, 6, 4), has_unknown_size=True)))
    y = model.op("CONV_2D", unsupported(model, x), weights, noise(4))
    model.output(model.op("COS", model.op("NEG", y)))
    return model


def steered():
    """Its two nodes make one partition only if the first waits for the node that is left."""
    model = ModelBuilder()
    x = model.input((1, 4, 4, 2))
    model.output(model.op("ADD", model.op("NEG", x), unsupported(model, x)))
    return model


def shape_as_data():
    """The second partition gets a shape from the first, as the values of an input."""
    model = ModelBuilder()
    x = model.input((1, 4, 4, 2), has_unknown_size=True)
    sizes = model.op("REVERSE_V2", model.op("SHAPE", x, dtype="int32", out_type="int32"), [0])
    y = unsupported(model, model.op("NEG", x))
    model.output(model.op("RESHAPE", y, sizes, shape=(2, 4, 4, 1)))
    return model


def after_growth():
    model = ModelBuilder()
    x, turns = model.input((2, 1, 1, 4), has_unknown_size=True), model.input((), "int32")
    (rows,) = control.repeat(model, turns, control.with_mean, x)
    model.output(model.op("NEG", unsupported(model, rows)))
    return model


def pointwise():
    """It has several groups of threads, and an Adreno gets another tile than a Mali."""
    model = ModelBuilder()
    model.output(convolve(model, model.input((1, 96, 96, 16)), 64, size=1))
    return model


def heavy():
    """It takes any processor far longer than a launch does, and has next to nothing to copy."""
    model = ModelBuilder()
    x = model.op("ADD", model.input((640, 1)), model.input((1, 640)))
    model.output(model.op("SUM", model.op("BATCH_MATMUL", x, x), [1]))
    return model


def ranked():
    """None of its outputs is continuous."""
    model = ModelBuilder()
    model.output(model.op("ARG_MAX", model.input((4000, 9)), 1, dtype="int32", output_type="int32"))
    return model


def long_loop():
    model = ModelBuilder()
    x, turns = model.input((4000,)), model.input((), "int32")
    model.output(*control.repeat(model, turns, lambda g, _, y: [g.op("ADD", y, 0.5)], x))
    return model


WHOLE = {
    **dict.fromkeys([convolutions, quantized, hybrid, sparse, embedding, counter], ()),
    **dict.fromkeys([overflowing, plain_outputs], ()),
    any_size: ["1-2,3-40,3-40,3"],
    lstm: ["2,1-30,7"],
    growing: ["input0=1-9,4"],
}
PARTIAL = {divided: ["1,2-20,6,4"], steered: (), shape_as_data: ["1,2-90,4,2"], after_growth: ()}
ON_GPUS = {
    **dict.fromkeys([pointwise, ranked, long_loop], ()),
    **{make: flags for make, flags in WHOLE.items() if make not in (convolutions, overflowing)},
    **{make: PARTIAL[make] for make in (divided, shape_as_data)},
}


def content_of(make):
    model = make()
    model.names |= {tensor: f"input{number}" for number, tensor in enumerate(model.inputs)}
    return model.build()
