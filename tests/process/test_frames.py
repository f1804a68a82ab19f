"""No exception that we catch keeps its caller's frames, and so the caller's views of tensors."""

import contextlib
import gc
import signal
import weakref

import numpy as np
import pytest

from delegate import BackendUnavailableError, get_backend
from delegate.compiler.emit import Emitter
from delegate.errors import DeviceError
from delegate.modelbuilder import ModelBuilder
from tests.stand_ins import plug_in
from tests.support import convolve, create, infer, load, noise, small_model, unsupported


def many_shapes(monkeypatch):
    model = ModelBuilder()
    x = convolve(model, model.input((1, 8, 8, 3), has_unknown_size=True))
    model.output(model.op("AVERAGE_POOL_2D", x, filter=3, stride=1))
    subject = load(model, create("cpu"))
    for side in range(9, 15):
        subject.resize_tensor_input(0, (1, side, side, 3))
        subject.allocate_tensors()
        subject.invoke()


def a_refusal(monkeypatch):
    model = ModelBuilder()
    model.output(unsupported(model, model.input((1, 2, 2, 3))))
    load(model, create("cpu"))


def a_failed_call(monkeypatch):
    model = ModelBuilder()
    model.output(model.op("GATHER", noise(3), model.input((1,), "int32")))
    with contextlib.suppress(RuntimeError):
        infer(load(model, create("cpu")), [np.int32([9])])


def a_missing_driver(monkeypatch):
    monkeypatch.setattr(get_backend("rocm"), "_module", "absent")
    monkeypatch.setattr(get_backend("rocm"), "_found", None)
    with contextlib.suppress(BackendUnavailableError):
        create("rocm")


def a_failing_driver(monkeypatch):
    def fail(outputs):
        raise DeviceError("device lost")

    plug_in(monkeypatch, opencl={"spoil": fail})
    load(small_model(), create("unset")).invoke()


def an_interruption(monkeypatch):
    monkeypatch.setattr(Emitter, "emit", lambda *_: signal.raise_signal(signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        load(small_model(), create("cpu"))
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    "event",
    [many_shapes, a_refusal, a_failed_call, a_missing_driver, a_failing_driver, an_interruption],
)
def test_a_callers_local_goes_when_it_returns(monkeypatch, caplog, event):
    """The log is on, as a handler that keeps its records must not keep frames either."""

    def caller():
        view = np.zeros(1)
        event(monkeypatch)
        return weakref.ref(view)

    caplog.set_level("DEBUG", "delegate")
    gc.disable()
    try:
        assert caller()() is None
    finally:
        gc.enable()
