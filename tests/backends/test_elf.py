"""Compiled code is linked with no LLVM, so that a warm start loads none."""

import ctypes
import subprocess
import sys

import pytest

from delegate.backends.cpu import elf, host
from delegate.codegen.native.toolchain import compile_module
from delegate.modelbuilder import ModelBuilder
from tests.support import ROOT, convolve

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere LLVM links")

PLAIN = """
@table = constant [2 x i64] [i64 -7, i64 35]
declare i64 @labs(i64)
define i64 @second(i64 %at) noinline {
  %place = getelementptr i64, ptr @table, i64 %at
  %value = load i64, ptr %place
  ret i64 %value
}
define i64 @first(i64 %at) nobuiltin {
  %value = call i64 @second(i64 %at)
  %size = call i64 @labs(i64 %value) nobuiltin
  ret i64 %size
}
"""
START = """
import sys, numpy, delegate
from tests.support import Interpreter
gpu = delegate.load_delegate({"backend": "cpu"})
subject = Interpreter(sys.argv[1], experimental_delegates=[gpu])
subject.allocate_tensors()
subject.set_tensor(0, numpy.ones((1, 32, 32, 4), "f"))
subject.invoke()
print("llvmlite" in sys.modules, subject.get_tensor(subject.get_output_details()[0]["index"]).sum())
"""


@pytest.mark.parametrize("kind", ["constant", "global"])
def test_calls_imports_and_data(kind):
    """Data that can be written is left to LLVM's linker."""
    object_file = compile_module(host.host_processor(), PLAIN.replace("constant", kind))
    code = host.load_objects(object_file, object_file.replace(b"first", b"other"))
    assert isinstance(code, elf.LinkedObjects) == (kind == "constant")
    for name in ("first", "other"):
        function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(code.address_of(name))
        assert [function(0), function(1)] == [7, 35]
    code.close()


def test_a_warm_start_imports_no_llvm(tmp_path, monkeypatch):
    monkeypatch.setenv("DELEGATE_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("DELEGATE_NO_CACHE", raising=False)
    model = ModelBuilder()
    x = convolve(model, model.input((1, 32, 32, 4)))
    model.output(model.op("ATAN2", model.op("SIN", x), model.op("POW", model.op("ABS", x), 1.5)))
    (path := tmp_path / "model.tflite").write_bytes(model.build())
    command = [sys.executable, "-c", START, path]
    cold, warm = (subprocess.check_output(command, cwd=ROOT, text=True).split() for _ in range(2))
    assert cold[0] == "True" and warm == ["False", cold[1]]


def test_another_processor_has_another_stamp(monkeypatch):
    monkeypatch.setattr(host, "_auxiliary_value", lambda _: 1)
    before = host.stamp.__wrapped__()
    monkeypatch.setattr(host, "_auxiliary_value", lambda _: 3)
    assert before and before != host.stamp.__wrapped__()
