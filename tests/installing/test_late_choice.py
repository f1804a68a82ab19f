"""What is said and measured follows the device that runs the model, not the first candidate."""

import gc

import pytest

from delegate import Options
from delegate.installing import hook, verdicts
from delegate.installing.installer import Installer
from delegate.measuring.timing import Timing
from tests.runtime.test_placement import FAST, heavy_model
from tests.stand_ins import plug_in
from tests.support import Interpreter, infer, load, noise, small_model


@pytest.fixture(autouse=True)
def auto(monkeypatch):
    monkeypatch.delenv("DELEGATE_BACKEND")


def install_as_exec_does(measure=False):
    hook.add(Installer(Options(), measure, "text").itself)


def lines(capfd):
    return [x for x in capfd.readouterr().err.splitlines() if x.startswith("delegate")]


def test_the_line_names_the_device_that_answers(monkeypatch, capfd):
    """The stored shape is too small for a GPU."""
    plug_in(monkeypatch, opencl=FAST)
    install_as_exec_does()
    subject = load(heavy_model(side=1))
    subject.resize_tensor_input(0, (1, 24, 24, 2))
    subject.allocate_tensors()
    for _ in range(2):
        infer(subject, [noise(1, 24, 24, 2)])
    del subject
    gc.collect()
    assert lines(capfd) == ["delegate: 4 of 4 nodes on a GPU through OPENCL"]


def test_an_interpreter_that_never_runs_has_its_line_too(monkeypatch, capfd):
    plug_in(monkeypatch, opencl=FAST)
    install_as_exec_does()
    Interpreter(model_content=small_model().build())
    load(small_model())
    never, allocated = lines(capfd)
    assert never == "delegate: 1 of 1 nodes, never run" and "CPU" in allocated


def test_each_chosen_device_has_its_own_verdict(monkeypatch):
    timed, times = [], [Timing(1, 1, 1), Timing(2, 2, 2)]
    monkeypatch.setattr(verdicts, "_known", {})
    monkeypatch.setattr(verdicts, "time_in_turns", lambda *_: timed.append(name) or times)
    install_as_exec_does(measure=True)
    for name in ("opencl", "opengl", "opencl"):
        plug_in(monkeypatch, **{name: FAST})
        infer(load(heavy_model()), [noise(1, 24, 24, 2)])
    assert timed == ["opencl", "opengl"]
