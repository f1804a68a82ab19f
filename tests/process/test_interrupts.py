"""What a signal handler raises must come out of the caller's call as itself, every time."""

import pkgutil
import signal
import sys
from functools import partial

import numpy as np
import pytest

from delegate import InferencePreference, get_backend
from delegate.compiler.emit import Emitter
from delegate.modelbuilder import ModelBuilder
from tests.support import (
    Interpreter,
    assert_same,
    create,
    deep_model,
    infer,
    load,
    noise,
    noise_for,
    run_python,
    small_model,
    unsupported,
)

# Our own code recovers from each of the last three in some place.
KINDS = KeyboardInterrupt, SystemExit, TimeoutError, RuntimeError, ValueError


def test_during_an_invoke_loop(backend):
    """The signal mostly lands in the stock kernels, just before one of our callbacks."""
    done = run_python(f"""
        import signal
        from delegate.modelbuilder import ModelBuilder
        from tests.support import assert_same, create, infer, load, noise_for, unsupported
        from tests.process.test_interrupts import KINDS
        model = ModelBuilder()
        x = model.input((1, 32, 32, 64))
        for _ in range(2):
            x = model.op("ABS", unsupported(model, x))
        model.output(x)
        subject = load(model, create({backend.name!r}))
        inputs = noise_for(subject)
        def handler(*_):
            raise raised
        signal.signal(signal.SIGALRM, handler)
        for turn in range(100):
            raised = KINDS[turn % len(KINDS)]()
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001 + turn * 3e-5)
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    subject.invoke()
                subject.invoke()
                print("lost")
            except BaseException as error:
                assert error is raised, error
        assert_same(infer(subject, inputs), infer(load(model), inputs))
    """)
    assert (done.stdout, done.stderr) == ("", "")


@pytest.fixture
def interrupt(monkeypatch):
    """Sends a signal during one call of a function. Gives the list of its calls."""
    before = signal.getsignal(signal.SIGUSR1)

    def arrange(owner, name, handler, at_call=1):
        real, calls = getattr(owner, name), []

        def signalling(*arguments, **keywords):
            calls.append(arguments)
            if len(calls) == at_call:
                signal.raise_signal(signal.SIGUSR1)
            return real(*arguments, **keywords)

        signal.signal(signal.SIGUSR1, handler)
        monkeypatch.setattr(owner, name, signalling)
        return calls

    yield arrange
    signal.signal(signal.SIGUSR1, before)


def raising(error):
    def handler(*_):
        raise error

    return handler


@pytest.mark.parametrize("preference", list(InferencePreference)[:2])
def test_during_compiling_or_tuning(backend, preference, monkeypatch, interrupt):
    call = 1 + preference  # tuning compiles its baseline first
    compiles = interrupt(Emitter, "emit", signal.default_int_handler, call)
    monkeypatch.setattr("delegate.runtime.executors.autotuning.BUDGET_SECONDS", 3600)
    model, gpu = deep_model(1), create(backend, inference_preference=preference)
    subject = Interpreter(model_content=model.build(), experimental_delegates=[gpu])
    with pytest.raises(KeyboardInterrupt):
        subject.allocate_tensors()
    assert len(compiles) == call
    monkeypatch.setattr("delegate.runtime.executors.autotuning.BUDGET_SECONDS", 0)
    inputs = noise_for(subject)
    assert_same(infer(subject, inputs), infer(load(model), inputs))


STEPS = {
    "listing devices": "delegate.backends.cpu.host:host_processor",
    "starting one": "delegate.backends.cpu.device:CompiledDevice.open",
    "folding constants": "delegate.ops.movement.views:Reshape.views",
    "weighing copies": "delegate.ops.linear.convolution:Convolution.shapes",
    "reading the cache": "pathlib:Path.open",
    "compiling": "delegate.process.cores:Job.wait",
    "writing the cache": "tempfile:mkstemp",
    "opening the fast path": "delegate.tflite.fast_path:NativeFastPath.open",
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_it_is_never_taken_for_a_failure(step, kind, interrupt, monkeypatch, cache_folder, caplog):
    model = ModelBuilder()
    weights = model.op("RESHAPE", noise(64, 64), [64, 1, 1, 64])
    y = model.op("CONV_2D", model.input((1, 16, 16, 64)), weights, noise(64))
    model.output(unsupported(model, y))
    (cache_folder / "kernels").mkdir(0o700, parents=True)
    monkeypatch.setattr(get_backend("cpu"), "_found", None)
    monkeypatch.setattr("delegate.runtime.selection.TRIED_BY_UNSET", ())
    owner, _, name = step.replace(":", ".").rpartition(".")
    error, content = kind("mine"), model.build()
    interrupt(pkgutil.resolve_name(owner), name, raising(error))
    with pytest.raises(kind) as caught:
        load(content, create("unset")).invoke()
    assert caught.value is error and not caplog.records


class Watchdog:
    def __call__(self, number, frame):
        del number, frame
        raise TimeoutError

    def once(self, number, frame):
        signal.signal(number, signal.SIG_IGN)
        raise TimeoutError


@pytest.mark.parametrize(
    "handler",
    [Watchdog(), Watchdog().once, partial(Watchdog.__call__, None)],
    ids=["an object", "one that removes itself", "a partial"],
)
def test_any_kind_of_handler(interrupt, handler):
    interrupt(Emitter, "emit", handler)
    with pytest.raises(TimeoutError):
        load(small_model(), create("cpu"))


def test_a_drivers_own_timeout_is_a_failure_even_while_handling_a_signal(monkeypatch, interrupt):
    def time_out(self, kernels):
        raise TimeoutError("the driver's")

    monkeypatch.setattr(Emitter, "emit", time_out)
    interrupt(sys, "getrecursionlimit", raising(TimeoutError("mine")))
    try:
        sys.getrecursionlimit()
    except TimeoutError:
        with pytest.raises(RuntimeError, match="the driver's"):
            load(small_model(), create("cpu"))
    else:
        pytest.fail("no signal came")


def test_while_invoke_compiles(interrupt):
    """The shape crosses from one partition to the next, so the second waits for invoke()."""
    model = ModelBuilder()
    x = model.input((1, 2, 3, 4))
    shape = model.op("SHAPE", x, dtype="int32", out_type="int32")
    left = unsupported(model, model.op("ABS", x))
    later = model.op("RESHAPE", left, shape, shape=x.shape)
    model.output(model.op("NEG", later))
    subject, inputs = load(model, create("cpu")), [noise(*x.shape)]
    interrupt(Emitter, "emit", raising(TimeoutError()))
    with pytest.raises(TimeoutError):
        infer(subject, inputs)
    got = subject.get_tensor(model.outputs[0].index)
    np.testing.assert_allclose(got, infer(load(model), inputs)[0], atol=1e-5)


def test_while_a_backend_is_imported():
    """Python takes an OSError while it reads a module's bytecode to mean that there is none."""
    done = run_python("""
        import os, signal
        from importlib.machinery import SourceFileLoader
        from tests.support import create
        read = SourceFileLoader.get_data
        def interrupted(loader, path):
            del SourceFileLoader.get_data
            os.kill(os.getpid(), signal.SIGALRM)
            return read(loader, path)
        def handler(*_):
            raise TimeoutError("mine")
        signal.signal(signal.SIGALRM, handler)
        SourceFileLoader.get_data = interrupted
        try:
            create("cpu")
        except TimeoutError as error:
            print(error, create("cpu").report.attempts)
    """)
    assert done.stdout == "mine ()\n"
