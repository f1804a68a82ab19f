"""`delegate verify`, on models where right answers can lie far apart."""

import numpy as np
import pytest

from delegate.graph import Quantization
from delegate.kernels.dynamic_range import _Rescaled
from delegate.lowering import tensor_kernel
from delegate.measuring.float_weights import with_float_weights
from delegate.measuring.layers import is_dynamic_range
from delegate.modelbuilder import ModelBuilder
from tests import control
from tests.ops.test_dynamic_range import LAYERS, models
from tests.support import assert_same, infer, load, noise, noise_for

pytest.importorskip("ai_edge_litert.schema_py_generated")

CHANNELS = 32
SEEDS = (0, 1, 2)


def weights(model, *shape, seed=0, scales=CHANNELS):
    stored = np.round(noise(*shape, seed=seed) * 127).astype(np.int8)
    scale = 4 / 127 / np.sqrt(stored.size / CHANNELS)
    return model.constant(stored, Quantization((scale,) * scales, (0,) * scales))


def pointwise(model, x, seed):
    kernel = weights(model, CHANNELS, 1, 1, CHANNELS, seed=seed)
    return model.op("CONV_2D", x, kernel, noise(CHANNELS, seed=seed))


def detector(layers=3):
    """Dynamic-range layers, and then the best of their scores with its rows."""
    model = ModelBuilder()
    x = model.input((1, 12, 12, CHANNELS))
    for seed in range(layers):
        # The second is unlike the others, which share one kernel.
        x = model.op("COS" if seed == 1 else "SIN", pointwise(model, x, seed))
    rows = model.op("RESHAPE", x, [144, CHANNELS])
    scores = model.op("REDUCE_MAX", rows, [1])
    _, best = model.multi_op("TOPK_V2", scores, 40, dtypes=["float32", "int32"])
    model.output(model.op("GATHER", rows, best))
    return model


def single_scale_depthwise():
    """The stock kernel reads a scale for each channel, and so past the end of this one."""
    model = ModelBuilder()
    x = pointwise(model, model.input((1, 8, 8, CHANNELS)), 0)
    kernel = weights(model, 1, 3, 3, CHANNELS, scales=1)
    model.output(model.op("DEPTHWISE_CONV_2D", x, kernel, noise(CHANNELS)))
    return model


@pytest.fixture
def scale_when_fused(monkeypatch):
    """Scales what a layer passes to the ops that are fused after it."""

    def apply(factor, index=None):
        real = tensor_kernel.run_epilogue

        def scaled(node, compute, tensor, position, stored):
            if node.epilogue and is_dynamic_range(node) and index in (None, node.index):
                stored = stored * factor
            return real(node, compute, tensor, position, stored)

        monkeypatch.setattr(tensor_kernel, "run_epilogue", scaled)

    return apply


@pytest.mark.parametrize("layers", [3, 7])
def test_a_detector_passes_though_fusing_rounds_otherwise(command, save, scale_when_fused, layers):
    scale_when_fused(1 + 2**-18)
    result = command("verify", save(detector(layers)), "--json")
    assert result["passed"] and result["layers_checked"] == 2 * layers + 4


@pytest.mark.parametrize("seed", SEEDS)
def test_a_wrong_fusion_is_blamed_whatever_the_input(command, save, scale_when_fused, seed):
    scale_when_fused(1.05, index=2)
    output = command("verify", save(detector()), "--seed", seed, code=1)
    assert "FAILED, node 3 (COS) is right alone" in output


def test_a_fusion_that_is_wrong_only_in_one_piece(command, save, monkeypatch):
    real = tensor_kernel.run_epilogue

    def wrong(node, compute, tensor, position, stored):
        reads_the_model = node.index == 2 and node.epilogue and node.input(0).index >= 0
        return real(node, compute, tensor, position, stored * 2.0 if reads_the_model else stored)

    monkeypatch.setattr(tensor_kernel, "run_epilogue", wrong)
    assert "FAILED, node 3 (COS) is right alone" in command("verify", save(detector()), code=1)


def quantized(layers=6):
    """Two 8-bit ops that fuse, and layers that magnify a step of theirs."""
    model, steps = ModelBuilder(), Quantization((1 / 64,), (0,))
    x = model.input((1, 8, 8, CHANNELS), "int8", quantization=steps)
    x = model.op("MUL", model.op("MAXIMUM", x, x), model.constant(np.int8([32]), steps))
    for seed in range(layers):
        kernel = weights(model, CHANNELS, 1, 1, CHANNELS, seed=seed)
        scales = tuple(each / 64 for each in kernel.quantization.scales)
        bias = model.constant(np.zeros(CHANNELS, np.int32), Quantization(scales, (0,) * CHANNELS))
        x = model.op("CONV_2D", x, kernel, bias)
    model.output(x)
    return model


@pytest.mark.parametrize(("steps", "problem"), [(1, None), (9, "node 1 (MUL) is right alone")])
def test_a_quantized_fusion_may_be_one_step_off(command, save, monkeypatch, steps, problem):
    real = tensor_kernel.run_epilogue

    def shifted(node, *arguments):
        tensor, position, stored = real(node, *arguments)
        return tensor, position, stored - steps if node.epilogue else stored

    monkeypatch.setattr(tensor_kernel, "run_epilogue", shifted)
    result = command("verify", save(quantized()), "--json", code=int(bool(problem)))
    assert (result["problem"] or "").startswith(problem or "") and result["layers_checked"]


def recurrent():
    def turn(body, _count, x):
        return [body.op("TANH", pointwise(body, x, 0))]

    model = ModelBuilder()
    model.output(*control.repeat(model, 3, turn, model.input((1, 4, 4, CHANNELS))))
    return model


def test_dynamic_range_layers_in_a_loop(command, save, monkeypatch):
    result = command("verify", save(recurrent()), "--json")
    assert result["passed"] and result["layers_checked"]
    right = _Rescaled.write
    monkeypatch.setattr(_Rescaled, "write", lambda *given: right(*given[:-1], given[-1] * 2))
    output = command("verify", "model.tflite", "-o", "cache_allowed=no", code=1)
    assert "FAILED, node 0 (WHILE)" in output


def test_it_says_when_the_stock_kernels_are_off(command, save):
    result = command("verify", save(single_scale_depthwise()), "--json")
    assert result["passed"] and result["difference"] < 0.02
    assert result["stock_difference"] is None or result["stock_difference"] > 0.25  # None is inf
    assert "stock kernels that are off, at node 1 (DEPTHWISE" in command("verify", "model.tflite")


def test_a_wrong_stock_kernel_does_not_excuse_ours(command, save, wrong_depthwise):
    output = command("verify", save(single_scale_depthwise()), code=1)
    assert "FAILED, node 1 (DEPTHWISE_CONV_2D)" in output


@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_of_weights_as_floats(name):
    quantized, exact = models(name)
    subject, stock = load(with_float_weights(quantized)), load(exact)
    assert_same(infer(subject, noise_for(stock)), infer(stock, noise_for(stock)))
