"""Programs that load TFLite's C API through ctypes get the delegate."""

import ctypes
import gc
import shutil
import subprocess
from ctypes import POINTER, c_char_p, c_size_t, c_void_p
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from pymicro_wakeword import MicroWakeWordFeatures

import delegate
from tests.export.c_api import CApi, Raw, dims_of
from tests.hosts.support import STEPS, break_step, time_as, under_exec
from tests.hosts.test_compiled_model import SHAPE, resizable
from tests.installing.test_falling_back import warnings_in
from tests.ops.resizing import ask
from tests.support import assert_same, create, infer, load, noise

PACKAGE = Path(find_spec("pymicro_wakeword").origin).parent
(LIBRARY,) = PACKAGE.glob("lib/**/libtensorflowlite_c.*")
CONTENT = resizable().build()
VALUE = noise(*SHAPE)
WANT = ask(load(CONTENT), [VALUE])


class Program:
    """It deletes its model at once, and looks up its tensors only once."""

    def __init__(self, by_signature=False, own_delegate=None):
        self.api = api = CApi(LIBRARY)
        model, options = (
            api.ModelCreate(CONTENT, c_size_t(len(CONTENT))),
            api.InterpreterOptionsCreate(),
        )
        if own_delegate:
            api.InterpreterOptionsAddDelegate(options, own_delegate.pointer)
        self.interpreter = self.runner = api.InterpreterCreate(model, options)
        api.InterpreterOptionsDelete(options)
        api.ModelDelete(model)
        self.kind, self.keys = "Interpreter", (0, 0)
        if by_signature:
            self.kind, self.keys = "SignatureRunner", (b"input0", b"output0")
            self.runner = api.InterpreterGetSignatureRunner(self.interpreter, b"main")
        self.source = self.call("GetInputTensor", self.keys[0])
        self.sink = self.call("GetOutputTensor", self.keys[1])

    def call(self, name, *arguments):
        return getattr(self.api, self.kind + name)(self.runner, *arguments)

    def ask(self):
        api = self.api
        assert not self.call("ResizeInputTensor", self.keys[0], *dims_of(VALUE))
        assert not self.call("AllocateTensors")
        assert not api.TensorCopyFromBuffer(self.source, VALUE.tobytes(), c_size_t(VALUE.nbytes))
        assert not self.call("Invoke")
        shape = [api.TensorDim(self.sink, axis) for axis in range(api.TensorNumDims(self.sink))]
        content = ctypes.create_string_buffer(api.TensorByteSize(self.sink))
        assert not api.TensorCopyToBuffer(self.sink, content, c_size_t(len(content)))
        return [Raw(shape, content.raw, api.TensorType(self.sink)).array()]

    def close(self):
        if self.runner is not self.interpreter:
            self.call("Delete")
        self.api.InterpreterDelete(self.interpreter)


BY_SIGNATURE = pytest.mark.parametrize("by_signature", [False, True], ids=["plain", "signature"])


@BY_SIGNATURE
def test_install_serves_it_until_it_is_deleted(by_signature):
    installed = delegate.install()
    assert_same((program := Program(by_signature)).ask(), WANT)
    assert installed.reports[0].partitions[0].launches
    program.close()
    gc.collect()
    assert not installed.reports


@BY_SIGNATURE
@pytest.mark.parametrize(("owner", "step"), STEPS)
def test_a_failure_at_each_step(monkeypatch, caplog, owner, step, by_signature):
    installed = delegate.install()
    break_step(monkeypatch, owner, step)
    program = Program(by_signature)
    assert_same(program.ask() + program.ask(), WANT * 2)
    (warning,) = warnings_in(caplog)
    assert "the driver is broken" in warning and not installed.reports
    program.close()


@pytest.mark.parametrize(("times", "stays"), [((1, 2), True), ((2, 1), False)])
def test_measuring_keeps_the_faster(monkeypatch, times, stays):
    time_as(monkeypatch, *times)
    installed = delegate.install(measure=True)
    assert_same((program := Program()).ask(), WANT)
    assert bool(installed.reports) == stays
    program.close()


def test_a_delegate_of_its_own_keeps_ours_out():
    installed, own = delegate.install(), create("cpu")
    assert_same((program := Program(own_delegate=own)).ask(), WANT)
    assert own.report.partitions and not installed.reports
    program.close()
    own.close()


def test_its_own_types_and_checks_still_apply(monkeypatch):
    class Opaque(ctypes.Structure):
        pass

    delegate.install()
    break_step(monkeypatch, *STEPS[-2])
    library, statuses = ctypes.CDLL(str(LIBRARY)), []
    library.TfLiteModelCreate.argtypes, library.TfLiteModelCreate.restype = (
        (c_char_p, c_size_t),
        c_void_p,
    )
    make, allocate = library.TfLiteInterpreterCreate, library.TfLiteInterpreterAllocateTensors
    make.argtypes, make.restype = (c_void_p, c_void_p), POINTER(Opaque)
    allocate.errcheck = lambda status, function, _: statuses.append((function.__name__, status))
    library.TfLiteInterpreterGetInputTensorCount.argtypes = (POINTER(Opaque),)
    interpreter = make(library.TfLiteModelCreate(CONTENT, len(CONTENT)), None)
    allocate(interpreter)
    assert statuses == [("TfLiteInterpreterAllocateTensors", 0)]
    assert library.TfLiteInterpreterGetInputTensorCount(interpreter) == 1
    library.TfLiteInterpreterDelete(interpreter)


def spoken(text):
    """16-bit samples at 16 kHz, with a second of silence on each side."""
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    wav = subprocess.check_output(["espeak-ng", "-v", "en-us", "-s", "140", "--stdout", text])
    samples = np.frombuffer(wav, np.int16, offset=44)
    places = np.arange(0, len(samples), 22050 / 16000)
    return np.pad(np.interp(places, np.arange(len(samples)), samples), 16000).astype(np.int16)


def scores_through_an_interpreter(samples):
    """The package's mean of five scores, at each call. Stock kernel sets differ by five steps."""
    subject = load((PACKAGE / "models/okay_nabu.tflite").read_bytes(), create("cpu"))
    scale, zero = subject.get_input_details()[0]["quantization"]
    frames = np.concatenate([*MicroWakeWordFeatures().process_streaming(samples.tobytes())], 1)
    steps = np.round(frames / scale + zero).astype(np.int8)
    calls = (infer(subject, [steps[:, at - 3 : at]]) for at in range(3, steps.shape[1] + 1, 3))
    return np.convolve([each.item() / 256 for (each,) in calls], [0.2] * 5, "valid")


@pytest.mark.slow
def test_an_unchanged_wake_word_program_under_exec(tmp_path):
    (samples := spoken("okay nabu")).tofile(path := tmp_path / "speech.raw")
    want, (ours, line), (fallen_back, warning) = under_exec(tmp_path, "wake_word", path)
    assert_same(fallen_back, want)
    assert want[0].max() > 0.9 and ours[0].max() > 0.9
    np.testing.assert_allclose(ours[0][14::3], scores_through_an_interpreter(samples), atol=1e-6)
    taken, _, total = line.split()[1:4]
    assert taken == total and "ZeroDivisionError" in warning
