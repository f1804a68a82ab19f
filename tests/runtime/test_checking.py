"""The comparison with the CPU catches a wrong driver, and never a right one."""

from dataclasses import replace

import numpy as np
import pytest

from delegate import GpuBackend
from delegate.graph import Quantization
from delegate.modelbuilder import ModelBuilder
from delegate.runtime import checking
from tests.conftest import devices_of
from tests.control import repeat
from tests.ops.resizing import ask
from tests.stand_ins import plug_in
from tests.support import assert_same, convolve, create, deep_model, load, noise, small_model

SCALE = Quantization((1 / 64,), (0,))


@pytest.fixture
def by_layer(monkeypatch):
    """Gives the graphs whose outputs differed, and so were judged layer by layer."""
    graphs, real = [], checking.Checker._wrong_layer
    monkeypatch.setattr(
        checking.Checker, "_wrong_layer", lambda *a: graphs.append(a[1]) or real(*a)
    )
    return graphs


def touchy_8_bit_model():
    """Each layer enlarges a difference in its input."""
    model = ModelBuilder()
    x = model.input((8, 32), "int8", quantization=SCALE)
    for seed in range(12):
        weights = model.constant((noise(32, 32, seed=seed) * 127).astype("int8"), SCALE)
        x = model.op("FULLY_CONNECTED", x, weights, None, quantization=Quantization((0.1,), (0,)))
        x = model.op("TANH", x, quantization=Quantization((1 / 128,), (0,)))
    model.output(x)
    return model


def ranked_model():
    """The scores differ only in their last digits."""
    model = ModelBuilder()
    scores = model.op("ADD", model.op("MUL", model.input((1, 64)), 1e-3), 1.0)
    model.output(model.op("ARG_MAX", model.op("SOFTMAX", scores), 1, dtype="int32"))
    return model


def off_by(steps):
    def spoil(outputs):
        for each in outputs:
            each[...] = np.clip(each.astype(int) + steps, -128, 127)

    return spoil


def test_rounding_that_piles_up_is_no_fault(monkeypatch, by_layer):
    """This GPU's products are a little off, so that some fall on the other side of a step."""
    (device,) = plug_in(monkeypatch, opencl={})
    compile_ = checking.Runner

    def nudged(graph, on, settings):
        def nudge(node):
            if node.op != "FULLY_CONNECTED":
                return node
            weights = replace(node.input(1), quantization=Quantization((1.001 / 64,), (0,)))
            return node.reading({node.input(1): weights})

        nodes = tuple(map(nudge, graph.nodes)) if on is device else graph.nodes
        return compile_(replace(graph, nodes=nodes), on, settings)

    monkeypatch.setattr(checking, "Runner", nudged)
    load(touchy_8_bit_model(), create("opencl"))
    assert by_layer


def test_two_steps_in_an_8_bit_layer_are_a_fault(monkeypatch):
    plug_in(monkeypatch, opencl={"spoil": off_by(2)})
    with pytest.raises(RuntimeError, match=r"node 0 \(FULLY_CONNECTED\)"):
        load(touchy_8_bit_model(), create("opencl"))


def test_a_near_tie_that_falls_the_other_way_is_no_fault(monkeypatch, by_layer):
    def other_winner(outputs):
        if [each.dtype for each in outputs] == [np.int32]:
            outputs[0] ^= 1

    plug_in(monkeypatch, opencl={"spoil": other_winner})
    load(ranked_model(), create("opencl"))
    assert by_layer


@pytest.mark.parametrize("fp16", [False, True])
@pytest.mark.parametrize("ranked", [False, True])
def test_a_fault_that_only_fused_kernels_have(monkeypatch, fp16, ranked):
    def when_fused(outputs):
        if len(outputs) == 1:
            outputs[0][...] = -outputs[0] - 1

    plug_in(monkeypatch, opencl={"spoil": when_fused})
    model = deep_model(3)
    if ranked:
        model.outputs = [model.op("ARG_MAX", model.outputs[0], 3, dtype="int32")]
    with pytest.raises(RuntimeError, match="with its layers fused"):
        load(model, create("opencl", precision_loss_allowed=fp16))


@pytest.mark.parametrize("value", [np.nan, np.inf, 0])
def test_one_wrong_element_is_a_fault(monkeypatch, value):
    def spoil(outputs):
        outputs[-1].flat[np.abs(outputs[-1]).argmax()] = value

    plug_in(monkeypatch, opencl={"spoil": spoil})
    with pytest.raises(RuntimeError, match=r"node 2 \(CONV_2D\)"):
        load(deep_model(3), create("opencl"))


def test_a_large_graph_is_judged_in_parts(monkeypatch):
    def in_the_last_layer(outputs):
        outputs[-1] += outputs[-1].shape[-1] == 5

    monkeypatch.setattr(checking, "SEGMENT_BYTES", 1)
    plug_in(monkeypatch, opencl={"spoil": in_the_last_layer})
    model = deep_model(3)
    model.outputs = [convolve(model, model.outputs[0], channels=5)]
    with pytest.raises(RuntimeError, match=r"node 3 \(CONV_2D\)"):
        load(model, create("opencl"))


def test_a_loop_is_judged_by_its_body(monkeypatch):
    def in_floats(outputs):
        for each in outputs:
            each += each.dtype == np.float32

    model = ModelBuilder()
    model.output(*repeat(model, 3, lambda body, _, y: [body.op("TANH", y)], model.input((4,))))
    plug_in(monkeypatch, opencl={"spoil": in_floats})
    with pytest.raises(RuntimeError, match=r"inside node 0 \(WHILE\), node \d \(TANH\)"):
        load(model, create("opencl"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fp16"), [("mlperf_tiny_kws_dynrange", True), ("mlperf_tiny_kws_int8", False)]
)
def test_a_real_driver_passes_every_stage(request, monkeypatch, shared_model, name, fp16):
    for device in devices_of(request, GpuBackend.OPENGL):
        monkeypatch.setattr(device, "info", replace(device.info, is_software=False))
    stages = []

    def whatever_the_outputs(checker, graph, inputs):
        given = dict(zip(graph.inputs, inputs, strict=True))
        got, walk = checker._on_device(graph, given, checker._settings), checking._Walk({**given})
        stages.append(checker._wrong_layer(graph, walk))
        stages.append(checker._wrong_when_fused(graph, given, got, walk))

    monkeypatch.setattr(checking.Checker, "fault", whatever_the_outputs)
    load(shared_model(name), create("opengl", precision_loss_allowed=fp16))
    assert stages == [None, None]


def _plus_one(outputs):
    for each in outputs:
        each += 1


@pytest.mark.parametrize("spoil", [None, _plus_one])
def test_a_plan_with_free_axes_is_checked_too(monkeypatch, builds, spoil):
    """Where it is wrong, each shape is compiled as before."""
    plug_in(monkeypatch, opencl={"spoil": spoil, "only_resizable": True})
    stock, subject = load(small_model()), load(small_model(), create("opencl"))
    for side in range(5, 11):
        assert_same(ask(subject, image := [noise(1, side, side, 3)]), ask(stock, image))
    assert [bool(each.origin) for each in builds[3:]] == ([False] * 3 if spoil else [True])


def test_a_loop_that_grows_is_checked(monkeypatch):
    model = ModelBuilder()
    turn = lambda body, _, x: [body.op("CONCATENATION", x, body.op("SIN", x))]  # noqa: E731
    model.output(*repeat(model, 3, turn, model.input((2, 4))))
    plug_in(monkeypatch, opengl={"spoil": _plus_one}, opencl={})
    assert ask(load(model, create("opencl")), [noise(2, 4)])[0].shape == (16, 4)
    with pytest.raises(RuntimeError, match="far from the CPU's"):
        load(model, create("opengl"))
