"""A backend that another package adds."""

import json
import os

import numpy as np
import pytest

from delegate import get_backend
from delegate.gpu_backend import entry_points
from delegate.modelbuilder import ModelBuilder
from tests.conftest import devices_of
from tests.control import branch, repeat, with_mean
from tests.ops.cases import case, check_cases, x
from tests.ops.resizing import ask
from tests.ops.test_weighted import int8
from tests.support import assert_same, check, create, infer, load, noise, run_python

PACKAGE = """
from delegate import Backend, DeviceKind, get_backend
from delegate.extension import KernelDevice, describe

class Chip(KernelDevice):
    def start(self):
        self._real = get_backend("cpu").all_devices()[0]
        self._real.open()
        self.target = self._real.target

    def compile(self, kernels):
        return self._real.compile(kernels)

    def load(self, executable, threads):
        return self._real.load(executable, threads)

class Toy(Backend):
    priority = 99

    def find_devices(self):
        return [Chip(describe(self.name, "a chip", "1", DeviceKind.NPU))]
"""


def declare(folder, *backends):
    """Makes the folder hold an installed package, whose entry points are these."""
    (metadata := folder / "toy-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("\n".join(["[delegate.backends]", *backends]))


def test_a_backend_from_another_package(tmp_path):
    (tmp_path / "toy.py").write_text(PACKAGE)
    declare(tmp_path, "toy=toy:Toy", "bad=gone:X")
    code = """
        import json, pytest
        from delegate import *
        from tests.runtime.test_placement import heavy_model
        from tests.support import check, create, small_model
        reports = [check(small_model(), " Toy").to_dict(), create("auto").report.to_dict()]
        assert check(small_model(), "auto").backend is GpuBackend.CPU
        timed = [x for x in check(heavy_model(), "auto").attempts if "times as long" in x.reason]
        assert any("a chip" in str(each) for each in timed), timed
        with pytest.raises(BackendUnavailableError, match="does not load"):
            create("bad")
        (row,) = get_backend("toy").probe_class(KernelClass.FFT, KernelPanel.quick())
        print(json.dumps([each["backend"] for each in reports] + [row.backend]))
    """
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    assert json.loads(run_python(code, PYTHONPATH=path).stdout) == ["toy"] * 3


@pytest.fixture
def foreign(request, monkeypatch, tmp_path, unchecked):
    """The name of foreign_backend.py's backend, which is installed for this test."""
    pytest.importorskip("pyopencl")
    devices_of(request, "opencl")
    declare(tmp_path, "foreign=tests.backends.foreign_backend:Foreign")
    monkeypatch.syspath_prepend(tmp_path)
    entry_points.cache_clear()
    yield "foreign"
    entry_points.cache_clear()


def test_a_foreign_program_gives_the_stock_answer(foreign):
    joined = case("CONCATENATION", x(3, 2), x(3, 2), x(3, 2))  # its launches take arguments
    layers = [int8("CONV_2D", (1, 7, 7, 3), (5, 3, 3, 3)), case("SOFTMAX", x(3, 171)), joined]
    check_cases(layers, foreign)


def test_a_foreign_program_gets_large_weights_fresh_or_cached(foreign, cache_folder, monkeypatch):
    (device,), compilations = get_backend(foreign).all_devices(), []
    compile_ = device.compile
    monkeypatch.setattr(device, "compile", lambda x: compilations.append(x) or compile_(x))
    model = ModelBuilder()
    model.output(model.op("FULLY_CONNECTED", model.input((3, 600)), noise(500, 600), noise(500)))
    assert [check(model, foreign).backend for _ in range(2)] == [foreign] * 2
    assert len(compilations) == 1
    assert list(cache_folder.rglob("weights-*"))  # large ones are kept apart from the executable


def test_a_foreign_program_runs_loops_and_branches(foreign):
    def turn(body, count, state):
        odd = body.op("EQUAL", body.op("FLOOR_MOD", count, 2), 1, dtype="bool")
        sides = (lambda g, y: [g.op("MUL", y, noise(5))]), lambda g, y: [g.op("ADD", y, 1.0)]
        return branch(body, odd, *sides, state)

    model = ModelBuilder()
    model.output(*repeat(model, model.input((), "int32"), turn, model.input((2, 5))))
    stock, subject = load(model), load(model, gpu := create(foreign))
    for turns in (5, 0, 2):
        inputs = [np.int32(turns), noise(2, 5, seed=turns)]
        assert_same(infer(subject, inputs), infer(stock, inputs))
    assert not gpu.report.left and len(gpu.report.partitions) == 1


@pytest.mark.parametrize(("resizes", "plans"), [(True, 4), (False, 6)])
def test_a_foreign_program_takes_new_shapes(foreign, monkeypatch, resizes, plans):
    (device,), compilations = get_backend(foreign).all_devices(), []
    compile_ = device.compile
    monkeypatch.setattr(device, "compile", lambda x: compilations.append(x) or compile_(x))
    monkeypatch.setattr(device, "resizes", resizes)
    model = ModelBuilder()
    rows = model.op("FULLY_CONNECTED", model.input((2, 6)), noise(5, 6), None)
    model.output(model.op("SOFTMAX", rows))
    stock, subject = load(model), load(model, create(foreign))
    for count in (2, 3, 9, 20, 300, 1):
        assert_same(ask(subject, [noise(count, 6)]), ask(stock, [noise(count, 6)]))
    assert len(compilations) == plans


@pytest.mark.parametrize("resizes", [True, False])
def test_a_foreign_program_runs_a_loop_that_grows(foreign, monkeypatch, resizes):
    monkeypatch.setattr(*get_backend(foreign).all_devices(), "resizes", resizes)
    model = ModelBuilder()
    limit, rows = model.input((), "int32"), model.input((2, 4), has_unknown_size=True)
    model.output(*repeat(model, limit, with_mean, rows))
    stock, subject = load(model), load(model, create(foreign))
    for inputs in ([np.int32(turns), noise(2, 4)] for turns in (3, 40)):
        assert_same(infer(subject, inputs), infer(stock, inputs))


def test_a_foreign_program_reports_a_bad_index_and_then_answers_again(foreign):
    model, rows = ModelBuilder(), noise(7, 4)
    model.output(model.op("GATHER", rows, model.input((3,), "int32")))
    subject = load(model, create(foreign))
    with pytest.raises(RuntimeError, match=r"GATHER.* has an index that is out of range"):
        infer(subject, [np.int32([0, 7, 1])])
    assert_same(infer(subject, [np.int32([6, 0, 3])]), [rows[[6, 0, 3]]])
