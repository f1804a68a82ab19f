"""Ctrl-C must come out of the interpreter's call as a KeyboardInterrupt, every time."""

import _thread
import signal

import pytest

from delegate import InferencePreference, get_backend
from tests.support import (
    Interpreter,
    assert_same,
    create,
    deep_model,
    infer,
    load,
    noise_for,
    run_python,
)


def test_during_an_invoke_loop(backend):
    """The signal mostly lands in the stock kernels, just before one of our callbacks."""
    done = run_python(f"""
        import signal
        from delegate.modelbuilder import ModelBuilder
        from tests.support import assert_same, create, infer, load, noise_for, unsupported
        model = ModelBuilder()
        x = model.input((1, 32, 32, 64))
        for _ in range(2):
            x = model.op("ABS", unsupported(model, x))
        model.output(x)
        subject = load(model, create({backend.name!r}))
        inputs = noise_for(subject)
        for number in (signal.SIGALRM, signal.SIGINT):  # a background job ignores the second
            signal.signal(number, signal.default_int_handler)
        for turn in range(100):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001 + turn * 3e-5)
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    subject.invoke()
                subject.invoke()
                print("lost")
            except KeyboardInterrupt:
                pass
        assert_same(infer(subject, inputs), infer(load(model), inputs))
    """)
    assert (done.stdout, done.stderr) == ("", "")


@pytest.fixture
def ctrl_c():
    """A job in the background starts with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("preference", list(InferencePreference)[:2])
def test_during_compiling_or_tuning(backend, preference, monkeypatch, ctrl_c):
    device, compiles = get_backend(backend).all_devices()[0], []
    compile_kernels = device.compile

    def interrupted(kernels):
        compiles.append(kernels)
        if len(compiles) == 1 + preference:  # tuning compiles its baseline first
            _thread.interrupt_main()
        return compile_kernels(kernels)

    monkeypatch.setattr(device, "compile", interrupted)
    monkeypatch.setattr("delegate.executors.tuning.BUDGET_SECONDS", 3600)
    model, gpu = deep_model(1), create(backend, inference_preference=preference)
    subject = Interpreter(model_content=model.build(), experimental_delegates=[gpu])
    with pytest.raises(KeyboardInterrupt):
        subject.allocate_tensors()
    assert len(compiles) == 1 + preference
    monkeypatch.setattr("delegate.executors.tuning.BUDGET_SECONDS", 0)
    inputs = noise_for(subject)
    assert_same(infer(subject, inputs), infer(load(model), inputs))
