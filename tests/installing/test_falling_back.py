"""When the delegate fails or is slower, the program gets the stock interpreter."""

import gc
import logging
import os
import time

import numpy as np
import pytest

import delegate
from delegate.errors import DeviceError
from delegate.installing import verdicts
from delegate.modelbuilder import ModelBuilder
from delegate.runtime.runtime import Runtime
from delegate.runtime.session import Session
from tests import control
from tests.support import (
    Interpreter,
    assert_same,
    convolve,
    infer,
    load,
    noise,
    noise_for,
    small_model,
)

SHAPE = (2, 7, 6, 3)


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


def broken(*_arguments):
    raise DeviceError("the driver is broken")


@pytest.fixture
def through_python(monkeypatch):
    """Calls on the CPU otherwise go round `Session.run`."""
    monkeypatch.setattr(Session, "_open_fast_path", lambda _: None)


def resized(interpreter):
    interpreter.resize_tensor_input(0, SHAPE)
    interpreter.allocate_tensors()
    return infer(interpreter, [noise(*SHAPE)])


@pytest.mark.parametrize(
    ("owner", "step"),
    [(Runtime, x) for x in ("__init__", "claim", "open_session")]
    + [(Session, x) for x in ("prepare", "compile", "run")],
)
def test_a_failure_at_each_step(monkeypatch, through_python, caplog, tmp_path, owner, step):
    want, installed = resized(load(small_model())), delegate.install()
    monkeypatch.setattr(owner, step, broken)
    for _ in range(2):
        (path := tmp_path / "temporary.tflite").write_bytes(small_model().build())
        subject = Interpreter(str(path))
        path.unlink()
        assert_same(resized(subject), want)
        assert not installed.reports
    (warning,) = warnings_in(caplog)
    assert "using the stock interpreter" in warning and "the driver is broken" in warning
    assert warning.count("delegate: ") == 1 and "Node number" not in warning


def test_a_backend_that_is_not_there(caplog):
    want = resized(load(small_model()))
    delegate.install({"backend": "cpu", "device": "no such thing"})
    assert_same(resized(load(small_model())), want)
    assert ["no such thing" in each for each in warnings_in(caplog)] == [True]


@pytest.mark.parametrize("step", ["compile", "run"])
def test_a_later_failure_reaches_signature_runners(monkeypatch, through_python, caplog, step):
    model = small_model()
    model.signature = "serve"
    stock = Interpreter(model_content=model.build()).get_signature_runner()
    delegate.install()
    runner = Interpreter(model_content=model.build()).get_signature_runner()
    (name,) = stock.get_input_details()
    for shape in [(1, 5, 5, 3), SHAPE, (1, 9, 9, 3)]:
        given = {name: noise(*shape)}
        assert_same(runner(**given).values(), stock(**given).values())
        assert len(warnings_in(caplog)) == (shape != (1, 5, 5, 3))
        monkeypatch.setattr(Session, step, broken)


def test_inputs_that_were_written_through_a_view(monkeypatch, through_python):
    stock, _ = load(small_model()), delegate.install()
    subject, inputs = load(small_model()), noise_for(stock)
    subject.tensor(0)()[...] = inputs[0]
    monkeypatch.setattr(Session, "run", broken)
    subject.invoke()
    assert_same([subject.get_tensor(small_model().outputs[0].index)], infer(stock, inputs))


def test_a_failure_keeps_none_of_the_program_s_views_alive(monkeypatch, through_python):
    delegate.install()
    subject = load(small_model())
    monkeypatch.setattr(Session, "run", broken)

    def predict():
        subject.invoke()
        scores = subject.tensor(small_model().outputs[0].index)()
        return scores.argmax()

    gc.disable()
    try:
        assert predict() == predict()
    finally:
        gc.enable()


def with_weights(seed):
    model = ModelBuilder()
    model.output(convolve(model, model.input((1, 5, 5, 3)), seed=seed))
    return model.build()


@pytest.mark.parametrize("content", [with_weights(1), b""], ids=["another", "empty"])
def test_a_fallback_never_runs_what_overwrote_the_file(
    monkeypatch, through_python, tmp_path, content
):
    (path := tmp_path / "model.tflite").write_bytes(with_weights(0))
    delegate.install()
    subject = Interpreter(str(path))
    subject.allocate_tensors()
    path.write_bytes(content)
    monkeypatch.setattr(Session, "run", broken)
    with pytest.raises(RuntimeError, match=r"(?s)the driver is broken.*no stock interpreter"):
        subject.invoke()


@pytest.mark.parametrize("is_early", [False, True])
def test_a_fallback_never_runs_what_replaced_the_file(
    monkeypatch, through_python, tmp_path, is_early
):
    class Replacing:
        """It gets its turn while the interpreter is being made."""

        gpu = delegate.load_delegate({"min_nodes_per_partition": 9})

        def _get_native_delegate_pointer(self):
            if is_early and other.exists():
                os.replace(other, path)
            return self.gpu._get_native_delegate_pointer()

    (path := tmp_path / "model.tflite").write_bytes(with_weights(0))
    (other := tmp_path / "other.tflite").write_bytes(with_weights(1))
    want = resized(load(with_weights(0)))
    delegate.install()
    subject = Interpreter(str(path), experimental_delegates=[Replacing()])
    if not is_early:
        os.replace(other, path)
    monkeypatch.setattr(Session, "run", broken)
    assert_same(resized(subject), want)


def counter():
    model = ModelBuilder()
    (total,) = control.variables(model, total=np.zeros(4, np.float32))
    updated = model.op("ADD", total.read(model), model.input((4,)))
    total.assign(model, updated)
    model.output(updated)
    return model


def test_state_is_never_lost_in_silence(monkeypatch, through_python):
    delegate.install()
    used, fresh = load(counter()), load(counter())
    infer(used, [noise(4)])
    monkeypatch.setattr(Session, "run", broken)
    assert_same(infer(fresh, [noise(4)]), [noise(4)])
    with pytest.raises(RuntimeError, match="the driver is broken"):
        infer(used, [noise(4)])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda interpreter: infer(interpreter, [np.int32([2])]),
        lambda interpreter: interpreter.resize_tensor_input(99, [2]),
        lambda interpreter: (interpreter.resize_tensor_input(0, [2]), interpreter.invoke()),
        lambda interpreter: interpreter.get_tensor(99),
        lambda _: Interpreter("no such file"),
    ],
)
def test_the_program_s_own_mistake_gives_the_stock_error_and_costs_nothing(caplog, mistake):
    model = ModelBuilder()
    model.output(model.op("GATHER", np.float32([5, 6]), model.input((1,), "int32")))
    stock, installed, errors = load(model), delegate.install(), []
    for interpreter in (stock, load(model)):
        with pytest.raises((RuntimeError, ValueError)) as caught:
            mistake(interpreter)
        errors.append(repr(caught.value))
        interpreter.resize_tensor_input(0, [2])
        interpreter.allocate_tensors()
        assert infer(interpreter, [np.int32([1, 0])])[0].tolist() == [6, 5]
    assert errors[0] == errors[1]
    assert len(installed.reports) == 1 and not warnings_in(caplog)


def slow_for_the_stock_kernels():
    """We fold its constants once, and they compute them in each call."""
    model = ModelBuilder()
    x = model.constant(noise(200_000))
    for _ in range(10):
        x = model.op("SIN", x)
    model.output(model.op("ADD", model.op("SLICE", x, [0], [4]), model.input((4,))))
    return model


@pytest.fixture
def timings(monkeypatch):
    """The number of contenders in each timing."""
    seen, real = [], verdicts.time_in_turns
    monkeypatch.setattr(verdicts, "_known", {})
    monkeypatch.setattr(verdicts, "time_in_turns", lambda x, _: seen.append(len(x)) or real(x, 0))
    return seen


@pytest.mark.parametrize("wins", [True, False])
def test_measuring_happens_once_and_decides(monkeypatch, timings, caplog, wins):
    model, run = slow_for_the_stock_kernels(), Session.run
    if not wins:
        model = counter()
        monkeypatch.setattr(Session, "_open_fast_path", lambda _: None)
        monkeypatch.setattr(Session, "run", lambda *given: (time.sleep(0.02), run(*given)))
    stock = load(model)
    want = [infer(stock, [noise(4)]) for _ in range(2)]
    for _ in range(2):
        verdicts._known.clear()  # as in a new process
        installed = delegate.install(measure=True)
        subject = load(model)
        for outputs in want:
            assert_same(infer(subject, [noise(4)]), outputs)
        assert len(installed.reports) == wins and timings == [2]
    assert not warnings_in(caplog)


def test_each_model_and_thread_count_has_its_own_verdict(timings):
    delegate.install({"cache_allowed": False}, measure=True)
    for model, threads in [(small_model(), 1), (small_model(), 2), (counter(), 1)] * 2:
        subject = Interpreter(model_content=model.build(), num_threads=threads)
        subject.allocate_tensors()
        infer(subject, noise_for(subject))
    assert timings == [2, 2, 2]


def test_no_verdict_is_stored_for_a_model_that_was_overwritten(timings, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(with_weights(0))
    delegate.install(measure=True)
    subject = Interpreter(str(path))
    subject.allocate_tensors()
    path.write_bytes(with_weights(1))
    subject.invoke()
    assert not timings
    load(with_weights(0)).invoke()
    assert timings == [2]
