"""A remembered kernel is the one that building it again would give.

Each model has a layer and near copies that differ in one thing each, and then all of them again.
"""

import numpy as np
import pytest

from delegate import GpuBackend, Options
from delegate.compiler.compile import CompileOptions, lower
from delegate.compiler.emit import emitter_for
from delegate.graph import Quantization
from delegate.lowering import context
from delegate.lowering.templates import Template
from delegate.measuring.partitions import read_partitions
from delegate.modelbuilder import ModelBuilder
from delegate.targets.cpu import cpu_target, processor_at
from delegate.targets.gpu import family_of, gpu_target
from delegate.targets.target import GpuApi, Limits
from tests.support import noise
from tests.transformers import attend, layer_norm, rotate

TARGETS = {
    "avx2": cpu_target(processor_at("avx2"), threads=2),
    "neon": cpu_target(processor_at("neon"), threads=2),
    "i8mm": cpu_target(processor_at("i8mm"), threads=2),
    "mali": gpu_target(GpuApi(GpuBackend.OPENCL), family_of("Mali-G610"), Limits(bindings=8)),
}
LAYERS = []


def differing(*changes):
    """Registers a layer, with the keyword arguments that make each of its near copies."""

    def register(layer):
        LAYERS.append(pytest.param(layer, changes, id=layer.__name__))

    return register


def scaled(scale, zero_point=0):
    return Quantization((scale,), (zero_point,))


def widened(model, like):
    narrow = model.input((*like.shape[:3], like.shape[3] - 3))
    return model.op("PAD", narrow, [(0, 0), (0, 0), (0, 0), (0, 3)])


@differing(
    {"activation": "RELU"},
    {"activation": "RELU6"},
    {"dilation": 2},
    {"bias": False},
    {"after": lambda model, y: model.op("TANH", y)},
    {"after": lambda model, y: model.op("LOGISTIC", y)},
    {"after": lambda model, y: model.op("MUL", y, 2.0)},
    {"after": lambda model, y: model.op("MUL", y, 3.0)},
    {"after": lambda model, y: model.op("MUL", y, noise(8, seed=1))},
    {"after": lambda model, y: model.op("MUL", y, noise(8, seed=2))},
    {"after": lambda model, y: model.op("SUB", y, model.input(y.shape))},
    {"after": lambda model, y: model.op("SUB", model.input(y.shape), y)},
    {"after": lambda model, y: model.op("CONCATENATION", y, model.input(y.shape), axis=3)},
    {"after": lambda model, y: model.op("CONCATENATION", model.input(y.shape), y, axis=3)},
    {"after": lambda model, y: model.op("SOFTMAX", y)},  # its result may then be in float16
    {"after": lambda model, y: model.op("ADD", y, widened(model, y))},  # it reads past an end
    {"margins": (2, 0)},
    {"margins": (0, 2)},
)
def convolution(model, seed, bias=True, after=lambda model, y: y, margins=None, **params):
    x = model.input((1, 6, 6, 4))
    if margins:
        x, params = model.op("PAD", x, [(0, 0), margins, margins, (0, 0)]), {"padding": "VALID"}
    weights = noise(8, 3, 3, 4, seed=seed)
    return after(model, model.op("CONV_2D", x, weights, noise(8, seed=seed) * bias, **params))


@differing(
    {"source": scaled(0.07, -3)},
    {"source": scaled(0.05, 4)},
    {"result": scaled(0.3, 5)},
    {"result": scaled(0.4, 6)},
    {"scales": (0.02,)},
    {"scales": tuple(np.linspace(0.01, 0.02, 16))},
    {"scales": tuple(np.linspace(0.02, 0.03, 16))},
    {"lowest": -128},  # Arm then cannot sum two products in 16 bits
    {"activation": "RELU"},
    {"inner": True},  # x86 stores an inner tensor unsigned
)
def quantized_dense(
    model, seed, source=None, result=None, scales=(0.01,), lowest=-127, inner=False, **params
):
    x = model.input((5, 32), "int8", quantization=source or scaled(0.05, -3))
    data = (noise(16, 32, seed=seed) * 127).astype(np.int8)
    data[0, 0] = lowest
    weights = model.constant(data, Quantization(scales, (0,) * len(scales)))
    y = model.op(
        "FULLY_CONNECTED", x, weights, None, quantization=result or scaled(0.4, 5), **params
    )
    return model.op("TRANSPOSE", y, [1, 0]) if inner else y


@differing({"scale": 0.02}, {"activation": "RELU"}, {"rows": 6})
def dynamic_range_dense(model, seed, scale=0.01, rows=5, **params):
    weights = model.constant((noise(16, 64, seed=seed) * 127).astype(np.int8), scaled(scale))
    return model.op("FULLY_CONNECTED", model.input((rows, 64)), weights, None, **params)


@differing(
    {"op": "SUB"},
    {"other": lambda model, x: x},
    {"other": lambda model, x: model.op("RESHAPE", model.op("RESHAPE", x, [-1]), x.shape)},
    {"other": lambda model, x: model.input((1, 20))},
    {"other": lambda model, x: model.input((3, 1))},
    {"other": lambda model, x: 0.0},
    {"other": lambda model, x: -0.0},
    {"other": lambda model, x: noise(20, seed=1)},
    {"other": lambda model, x: noise(20, seed=2)},
    {"op": "POW", "other": lambda model, x: np.full(20, 2, np.float32)},
    {"op": "POW", "other": lambda model, x: np.full(20, 2.5, np.float32)},
    {"dtype": "int32"},
)
def arithmetic(model, seed, op="ADD", other=None, dtype="float32"):
    x = model.input((3, 20), dtype)
    return model.op(op, x, other(model, x) if other else model.input(x.shape, dtype))


@differing({"alpha": 0.2}, {"source": scaled(0.06)}, {"source": scaled(0.05, 1)})
def quantized_function(model, seed, alpha=0.1, source=None):
    x = model.input((3, 40), "int8", quantization=source or scaled(0.05))
    return model.op("LEAKY_RELU", x, alpha=alpha, quantization=scaled(0.05))


@differing({"start": 1}, {"start": 16}, {"step": 2})
def strided_slice(model, seed, start=0, step=1):
    stop = [4, start + 8 * step]
    return model.op("STRIDED_SLICE", model.input((4, 32)), [0, start], stop, [1, step])


@differing(
    {"change": lambda model, scores: model.op("MUL", scores, 2.0)},
    {"change": lambda model, scores: model.op("TANH", scores)},
    {"change": lambda model, scores: model.op("ADD", scores, noise(12, 12, seed=1))},
    {"change": lambda model, scores: model.op("ADD", scores, noise(12, 12, seed=2))},
    {"shared": True},
)
def attention(model, seed, change=lambda model, scores: scores, shared=False):
    queries, keys = (model.input((1, 2, 12, 16)) for _ in range(2))
    values = keys if shared else model.input(keys.shape)
    return attend(model, queries, keys, values, lambda scores: change(model, scores))


@differing({"after": "NEG"}, {"after": "SQUARE"})
def norm(model, seed, after=None):
    y = layer_norm(model, model.input((3, 32)))
    return model.op(after, y) if after else y


@differing({"one_table": True})
def rotary_embedding(model, seed, one_table=False):
    cosines = model.constant(noise(4, 8, seed=seed))
    sines = cosines if one_table else model.constant(noise(4, 8, seed=seed + 100))
    return rotate(model, model.input((4, 16)), cosines, sines)


def described(plan, target):
    """Each launch as plain data, in which allocations are numbered as they first appear."""
    numbers = {each: at for at, each in enumerate([*plan.inputs, *plan.outputs])}
    emitter = emitter_for(target.platform, target.limits)
    return [
        {
            "source": emitter.sources([launch.kernel])[0],
            "threads": (launch.kernel.threads, launch.kernel.group_size),
            "arguments": launch.arguments,
            "bindings": [
                (numbers.setdefault(x, len(numbers)), x.nbytes, x.storage, x.slack)
                for x in launch.allocations
            ],
            "constants": [x.constant and bytes(x.constant) for x in launch.allocations],
        }
        for launch in plan.launches
    ]


def assert_same_as_rebuilt(monkeypatch, graph, target, precision):
    reused, launch, options = [], Template.launch, CompileOptions(precision)
    monkeypatch.setattr(Template, "launch", lambda *given: reused.append(1) or launch(*given))
    remembered = described(lower(graph, target, options), target)
    assert reused

    reused.clear()
    monkeypatch.setattr(Template, "of", lambda *_: None)
    monkeypatch.setattr(context, "digest_of", lambda _: None)  # nor are equal kernels merged
    rebuilt = described(lower(graph, target, options), target)
    assert not reused
    for number, (got, want) in enumerate(zip(remembered, rebuilt, strict=True)):
        assert not [part for part in want if got[part] != want[part]], f"in launch {number}"


def partition_of(model, float16=False):
    options = Options(backend="cpu", precision_loss_allowed=float16)
    (partition,) = read_partitions(model.build(), options)
    assert len(partition.graph.outputs) == len(model.outputs)
    return partition


@pytest.mark.parametrize("float16", [False, True], ids=["float32", "float16"])
@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize(("layer", "changes"), LAYERS)
def test_layers_that_differ_in_one_thing(monkeypatch, layer, changes, name, float16):
    model = ModelBuilder()
    for seed, change in enumerate([{}, *changes] * 2):
        model.output(layer(model, seed, **change))
    partition = partition_of(model, float16)
    assert_same_as_rebuilt(monkeypatch, partition.graph, TARGETS[name], partition.precision)
