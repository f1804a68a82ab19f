"""A model that is opened again and again is compiled once, and never taken for another."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from delegate import GpuBackend
from delegate.graph import Quantization
from delegate.modelbuilder import ModelBuilder
from delegate.runtime import reuse
from delegate.tflite import reader
from tests.support import (
    Interpreter,
    assert_same,
    check,
    convolve,
    create,
    infer,
    load,
    noise,
    unsupported,
)

CPU = GpuBackend.CPU
SHAPE = (1, 6, 6, 8)
TO_BE_KEPT = reuse.RETURNS_BEFORE_KEEPING + 1  # openings


def network(last_weight=0.5, shows_inner=False, op="ADD", scale=0.1, swapped=False, **params):
    model, weights = ModelBuilder(), noise(8, 3, 3, 8)
    weights[-1, -1, -1, -1] = last_weight
    x = model.op("CONV_2D", model.input(SHAPE), weights, noise(8), **params)
    steps = np.arange(8, dtype=np.int8)
    y = model.op("DEQUANTIZE", model.constant(steps, Quantization((scale,), (0,))), dtype="float32")
    z = model.op(op, x, y)
    model.output(model.op("SUB", *((x, z) if swapped else (z, x))), *[z][:shows_inner])
    return model.build()


def request(content, backend=CPU, shape=SHAPE, **options):
    """Answers with an interpreter and a delegate of its own, as a server may."""
    answers = []
    for delegates in ([create(backend, **options)], []):
        interpreter = load(content, *delegates)
        interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], shape)
        interpreter.allocate_tensors()
        answers.append(infer(interpreter, [noise(*shape)]))
    assert_same(*answers)


def keep(content, **arguments):
    for _ in range(TO_BE_KEPT):
        request(content, **arguments)


def kept_bytes():
    return sum(each.nbytes for each in reuse._known.values())


@pytest.fixture
def readings(monkeypatch):
    calls, read = [], reader._read_node
    monkeypatch.setattr(reader, "_read_node", lambda *a: calls.append(1) or read(*a))
    return calls


def test_a_model_that_keeps_coming_back_is_neither_read_nor_loaded(builds, readings):
    keep(network())
    assert len(builds) == TO_BE_KEPT
    readings.clear()
    first, second = (check(network(), CPU) for _ in range(2))
    assert len(builds) == TO_BE_KEPT and not readings
    assert first == second and first.partitions[0].launches


@pytest.mark.parametrize(
    "change",
    [
        {"last_weight": 9.0},
        {"activation": "RELU"},
        {"dilation": (2, 1)},
        {"op": "MUL"},
        {"scale": 0.2},
        {"swapped": True},
        {"shows_inner": True},
    ],
    ids=str,
)
def test_a_model_that_differs_in_one_thing_gets_its_own_answer(change):
    for content in (network(), network(**change), network()):
        keep(content)
        assert kept_bytes()


def sparse(shift):
    model, weights = ModelBuilder(), np.zeros((8, 1, 1, 8), np.float32)
    weights[:, 0, 0, shift] = 1 + np.arange(8)
    dense = model.op("DENSIFY", model.sparse_constant(weights))
    model.output(model.op("CONV_2D", model.input(SHAPE), dense, noise(8)))
    return model.build()


def test_sparse_weights_that_differ_only_in_their_places_are_told_apart(builds):
    for shift in (2, 5):
        keep(sparse(shift))
    builds.clear()
    request(sparse(2))
    assert not builds


def test_constants_that_have_been_folded_count_towards_the_limit():
    model, halves = ModelBuilder(), noise(3000, 1, 1, 8).astype(np.float16)
    weights = model.op("DEQUANTIZE", halves, dtype="float32")
    model.output(model.op("CONV_2D", model.input((1, 1, 1, 8)), weights, noise(3000)))
    keep(model.build(), shape=(1, 1, 1, 8))
    assert kept_bytes() > 5 * halves.nbytes  # as stored, as floats, and packed


def test_what_is_kept_does_not_lie_in_an_earlier_interpreters_file(tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(content := network())
    for _ in range(TO_BE_KEPT):
        Interpreter(str(path), experimental_delegates=[create(CPU)]).allocate_tensors()
    path.write_bytes(bytes(len(content)))
    assert kept_bytes()
    request(content, shape=(2, 9, 9, 8))  # which packs the kept weights again


def test_a_resize_in_each_request_finds_its_program_too(builds):
    keep(network(), shape=(2, 5, 7, 8))
    builds.clear()
    request(network(), shape=(2, 5, 7, 8))
    assert not builds


def test_several_partitions_each_find_their_own(builds):
    model = ModelBuilder()
    model.output(convolve(model, unsupported(model, convolve(model, model.input(SHAPE))), seed=1))
    keep(model.build())
    builds.clear()
    check(model, CPU, left=["CONV_2D"])
    assert not builds


def test_other_options_are_obeyed():
    keep(network())
    everything = ["CONV_2D", "DEQUANTIZE", "ADD", "SUB"]
    assert not check(network(), CPU, left=everything, min_nodes_per_partition=9).partitions


def test_a_gpu_gives_the_right_answer_from_kept_nodes(backend, readings):
    keep(network(), backend=backend)
    readings.clear()
    request(network(), backend)
    assert not readings
    assert any(x.spares for x in reuse._known.values()) == (backend is CPU)


def test_requests_at_once_have_a_program_each():
    contents = [network(), network(last_weight=9.0)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(request, [contents[0]] * 30 + contents * 15 + [contents[1]] * 30))


def test_nothing_is_kept_of_a_model_that_is_opened_twice_or_many_times_at_once():
    for _ in range(2):
        request(network())
    interpreters = [load(network(op="MUL"), create(CPU)) for _ in range(6)]
    interpreters.clear()
    assert kept_bytes() == 0


def test_nothing_is_kept_without_the_cache():
    keep(network(), cache_allowed=False)
    assert kept_bytes() == 0


def test_what_is_kept_has_a_limit_and_the_oldest_goes(monkeypatch):
    keep(network())
    one, (known,) = kept_bytes(), reuse._known.values()
    executor = weakref.ref(known.spares[0].variant.executor)
    monkeypatch.setattr(reuse, "MOST_BYTES", one * 5 // 2)
    for scale in (0.2, 0.3, 0.4):
        keep(network(scale=scale))
    gc.collect()
    assert kept_bytes() == 2 * one and executor() is None
