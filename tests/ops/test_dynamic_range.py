"""Float inputs with integer weights. The true answer is that of the same weights as floats."""

from functools import cache

import numpy as np
import pytest

from delegate.graph import Quantization
from delegate.modelbuilder import ModelBuilder
from tests import control
from tests.ops.cases import per_channel, q
from tests.ops.test_sub_byte import in_blocks
from tests.support import assert_same, create, infer, load, noise

LAYERS = {  # the op, the shapes of its source and weights, and their kind
    "int8": ("FULLY_CONNECTED", (7, 75), (83, 75), per_channel(83, 0)),
    "one row": ("FULLY_CONNECTED", (1, 256), (96, 256), q(0.01)),
    "pointwise": ("CONV_2D", (1, 5, 3, 64), (40, 1, 1, 64), per_channel(40, 0)),
    "window": ("CONV_2D", (2, 21, 20, 20), (35, 3, 2, 20), per_channel(35, 0)),
    "int4": ("FULLY_CONNECTED", (5, 44), (33, 44), per_channel(33, 0, dtype="int4")),
    "blocks of 32": ("FULLY_CONNECTED", (9, 96), (70, 96), in_blocks(70, 96, 32, positive=True)),
    "long blocks": (
        "FULLY_CONNECTED",
        (1, 256),
        (64, 256),
        in_blocks(64, 256, 128, positive=True),
    ),
}


@cache
def models(name):
    """With integer weights, and with the floats that they stand for."""
    op, source, shape, fields = LAYERS[name]
    scales, four_bit = fields["quantization"], fields["dtype"] == "int4"
    stored = np.floor(noise(*shape) * (8 if four_bit else 127)).astype(np.int8)
    stored[0] = stored.min()  # whose sums are the longest
    real = (stored.T * np.float32(scales.scales)).T
    if scales.blocks:
        real *= np.repeat(scales.blocks.scales, scales.blocks.size, axis=1)
    narrow, plain = ModelBuilder(), ModelBuilder()
    constant = narrow.sub_byte_constant if four_bit else narrow.constant
    for model, weights in (narrow, constant(stored, scales)), (plain, real):
        model.output(model.op(op, model.input(source), weights, noise(shape[0])))
    return narrow.build(), plain.build()


def answers(name, source, backend, **options):
    narrow, plain = models(name)
    subject = load(narrow, gpu := create(backend, **options))
    (got,), (want,) = infer(subject, [source]), infer(load(plain), [source])
    assert not gpu.report.left
    return got, want


@pytest.mark.parametrize("name", LAYERS)
def test_inputs_that_eight_bits_hold_give_the_true_answer(name, target):
    shape = LAYERS[name][1]
    steps = np.rint(np.clip(noise(*shape) * 200, -55, 200))
    steps[..., :2] = -55, 200
    steps[..., -32:] = 200
    scales = abs(noise(shape[0], *[1] * (len(shape) - 1)))
    assert_same(*zip(answers(name, steps * scales, target), strict=True))


@pytest.mark.parametrize("name", LAYERS)
def test_other_inputs_lose_no_more_than_twice_what_xnnpack_does(name):
    source = noise(*LAYERS[name][1]) ** 3
    got, want = answers(name, source, "cpu")
    (theirs,) = infer(load(models(name)[0], xnnpack=True), [source])
    assert np.linalg.norm(got - want) <= 2 * np.linalg.norm(theirs - want)


@pytest.mark.parametrize("name", LAYERS)
def test_the_option_keeps_every_input_whole(name):
    source = noise(*LAYERS[name][1])
    assert_same(*zip(answers(name, source, "cpu", dynamic_quantization_allowed=False), strict=True))


@pytest.mark.parametrize("name", ["int8", "blocks of 32"])
def test_an_odd_row_affects_only_itself(name):
    source = np.ones(LAYERS[name][1], np.float32)
    source[1], source[2], source[3], source[4, 5], source[5, -1] = 0, 1e-42, -1e30, np.nan, np.inf
    got, want = answers(name, source, "cpu")
    assert_same([got[row] for row in (0, 1, 2, 3, 6)], [want[row] for row in (0, 1, 2, 3, 6)])
    assert not np.isfinite(got[4:6][~np.isfinite(want[4:6])]).any()


def signs(model, x, seed):
    stored = np.where(noise(64, 64, seed=seed) > 0, 1, -1).astype(np.int8)
    return model.op("FULLY_CONNECTED", x, model.constant(stored, Quantization((0.1,), (0,))), None)


def test_a_pointwise_layer_after_a_depthwise_one_still_computes_in_integers():
    model, gpu = ModelBuilder(), create("cpu", profiling=True)
    x = model.op("DEPTHWISE_CONV_2D", model.input((1, 12, 12, 64)), noise(1, 3, 3, 64), noise(64))
    weights = model.constant((noise(48, 1, 1, 64) * 127).astype(np.int8), q(0.01)["quantization"])
    model.output(model.op("CONV_2D", x, weights, noise(48)))
    infer(interpreter := load(model, gpu), [noise(1, 12, 12, 64)])
    assert "in integers" in gpu.report.partitions[0].layers[-1].schedule, interpreter


def test_layers_that_share_an_input_quantize_it_once():
    model, gpu = ModelBuilder(), create("cpu", profiling=True)
    x = model.input((3, 64))
    model.output(*(signs(model, x, seed) for seed in range(3)))
    infer(interpreter := load(model, gpu), [noise(3, 64)])
    (partition,) = gpu.report.partitions
    in_integers = "in integers" in partition.layers[0].schedule
    assert partition.launches == 3 + in_integers, interpreter


def test_each_turn_of_a_loop_quantizes_its_own_input(backend):
    model, inputs = ModelBuilder(), [noise(2, 64)]
    turn = lambda body, _, x: [signs(body, x, 0)]  # noqa: E731
    model.output(*control.repeat(model, 3, turn, model.input((2, 64))))
    (got,), (want,) = infer(load(model, create(backend)), inputs), infer(load(model), inputs)
    assert np.linalg.norm(got - want) < 0.03 * np.linalg.norm(want)
