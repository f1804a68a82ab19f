"""Schedules, the search between them, and the profile."""

from dataclasses import replace

import pytest

from delegate import GpuBackend, get_backend
from delegate.compiler.emit import Emitter
from delegate.kernels.operands import Operands
from delegate.modelbuilder import ModelBuilder
from delegate.runtime.executors import autotuning
from delegate.targets.gpu import GPU
from delegate.targets.target import Limits, Target
from tests.ops.cases import case, check_cases, w, x
from tests.ops.test_weighted import int8
from tests.support import check, convolve, noise

CPU, TUNED = GpuBackend.CPU, {"inference_preference": "sustained_speed"}
LAYERS = [
    case("CONV_2D", x(1, 13, 17, 16), w(44, 3, 3, 16), w(44), activation="RELU"),
    case("DEPTHWISE_CONV_2D", x(1, 9, 23, 20), w(1, 3, 3, 20), w(20)),
    case("BATCH_MATMUL", x(2, 37, 32), x(2, 32, 19)),
    int8("CONV_2D", (1, 11, 15, 24), (40, 1, 1, 24)),
]


@pytest.mark.parametrize("position", range(len(Target(Limits(), GPU).alternatives())))
@pytest.mark.parametrize("usual", ["own", "gpu"])
def test_every_candidate_gives_the_stock_answer(backend, monkeypatch, usual, position):
    device = get_backend(backend).all_devices()[0]
    target = device.target
    if usual == "gpu":
        target = target.refitted(replace(GPU, workers=1))
    candidates = target.alternatives()
    monkeypatch.setattr(
        device, "target", replace(target, schedule=candidates[position % len(candidates)])
    )
    check_cases(LAYERS, backend)


def network(layers=2):
    model = ModelBuilder()
    y = model.input((1, 12, 12, 8))
    for seed in range(layers):
        y = convolve(model, y, 8, seed=seed)
    y = model.op("DEPTHWISE_CONV_2D", y, noise(1, 3, 3, 8), noise(8))
    model.output(model.op("MEAN", y, [1, 2]))
    return model


@pytest.fixture
def tall_is_fastest(monkeypatch):
    """The clock is replaced, so that the winner is known."""
    real = autotuning.run_timed

    def timed(program, jumps, layers, inputs, outputs):
        real(program, jumps, layers, inputs, outputs)
        return [1 if "tall" in layer.schedule else 2 for layer in layers]

    monkeypatch.setattr(autotuning, "run_timed", timed)


def schedules(model):
    layers = check(model, CPU, profiling=True, **TUNED).partitions[0].layers
    return [layer.schedule.split(",")[0] for layer in layers]


def test_tuning_gives_the_stock_answer(backend, caplog):
    check(network(1), backend, **TUNED)
    assert "another answer" not in caplog.text


def test_winners_are_used_and_remembered_for_other_models(tall_is_fastest, monkeypatch):
    assert schedules(network()) == ["processor-tall"] * 3 + ["processor"]
    monkeypatch.setattr(autotuning, "_search", None)
    assert schedules(network(3)) == ["processor-tall"] * 4 + ["processor"]


def test_no_candidate_starts_after_the_budget(tall_is_fastest, monkeypatch):
    monkeypatch.setattr(autotuning, "BUDGET_SECONDS", 0)
    assert set(schedules(network())) == {"processor"}


def test_a_candidate_that_gives_another_answer_is_never_used(tall_is_fastest, monkeypatch, caplog):
    right = Operands.write

    def write(operands, k, position, total):
        right(operands, k, position, total + 1 if "tall" in k.schedule.name else total)

    monkeypatch.setattr(Operands, "write", write)
    assert set(schedules(network())) == {"processor"} and "another answer" in caplog.text


def test_the_default_does_not_search(monkeypatch):
    calls, real = [], Emitter.emit
    monkeypatch.setattr(Emitter, "emit", lambda *a: calls.append(1) or real(*a))
    assert check(network(), CPU).partitions[0].layers == () and len(calls) == 1


def test_the_profile_has_each_layer(backend):
    report = check(network(), backend, profiling=True)
    first, *_ = layers = report.partitions[0].layers
    assert [layer.nodes for layer in layers] == [(0,), (1,), (2,), (3,)]
    assert first.operations == 2 * 12 * 12 * 8 * 9 * 8 and first.bytes > 2 * 12 * 12 * 8 * 4
    assert first.seconds > 0 and first.gflops == first.operations / first.seconds / 1e9
    assert "GFLOPS" in str(report) and "tile" in first.schedule
