"""Weights that are mostly zero are skipped on a processor, and give the dense answer everywhere."""

from dataclasses import replace

import numpy as np
import pytest

from delegate.modelbuilder import ModelBuilder
from tests.ops.cases import case, check_cases, given, table, w, x
from tests.ops.resizing import check_resizing
from tests.support import check, create, infer, load, noise


def pruned(*shape, share=0.1):
    return noise(*shape) * (abs(noise(*shape, seed=1)) < share)


def layer(op, source, columns, share=0.1, **params):
    shape = columns, *[1, 1] * (op == "CONV_2D"), source[-1]
    weights = replace(given(pruned(*shape, share=share)), constant=True)
    return case(op, x(*source), weights, w(columns), **params)


LAYERS = [
    layer("CONV_2D", (1, 7, 7, 200), 72, activation="RELU6"),
    layer("CONV_2D", (2, 9, 15, 67), 131),
    layer("FULLY_CONNECTED", (17, 300), 130, share=0.02),
    layer("FULLY_CONNECTED", (32, 64), 64, share=0),
    layer("FULLY_CONNECTED", (130, 97), 81, share=0.05),
]


def schedules(model):
    layers = check(model, "cpu", profiling=True).partitions[0].layers
    return ["sparse" in each.schedule for each in layers]


@table(pruned=LAYERS)
def test_pruned_layers(cases, target):
    check_cases(cases, target)


@pytest.mark.parametrize("each", LAYERS)
def test_those_layers_skip_their_zeros(each):
    each.add_to(model := ModelBuilder(), np.random.default_rng(0))
    assert schedules(model) == [True]


def test_a_block_of_pruned_layers_keeps_its_epilogue_and_a_dense_layer_stays_dense():
    model = ModelBuilder()
    first = model.input((1, 8, 8, 64))
    wide = model.op("CONV_2D", first, pruned(192, 1, 1, 64), noise(192), activation="RELU")
    wide = model.op("DEPTHWISE_CONV_2D", wide, noise(1, 3, 3, 192), noise(192))
    total = model.op("ADD", model.op("CONV_2D", wide, pruned(64, 1, 1, 192), noise(64)), first)
    model.output(model.op("CONV_2D", total, pruned(64, 1, 1, 64, share=0.6), noise(64)))
    assert schedules(model) == [True, False, True, False]


def test_a_pruned_layer_takes_any_number_of_rows(backend):
    check_resizing([layer("CONV_2D", ("n", "t", "u", 80), 72)], backend)


def test_a_nan_stays_in_its_own_row():
    model, rows = ModelBuilder(), noise(40, 128)
    model.output(model.op("FULLY_CONNECTED", model.input(rows.shape), pruned(96, 128), None))
    rows[17] = np.nan
    (got,) = infer(load(model, create("cpu")), [rows])
    assert np.isnan(got).any(1).nonzero()[0].tolist() == [17] and np.isnan(got[17]).all()
