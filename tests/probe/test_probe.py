import math

import numpy as np
import pytest

from delegate import DeviceKind, GpuBackend, KernelClass, KernelPanel, get_backend, list_backends
from delegate.probe.problems import PROBLEMS, Divergent, Stencil
from delegate.probe.runner import probe_backends

ODD = KernelPanel(dense_n=37, vector_len=4999, grid_n=1001, nbody_n=70, fft_n=64, mc_steps=1003)


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr("delegate.probe.runner.SECONDS_EACH", 0)


def test_every_class_has_rows(target):
    backend = get_backend(target)
    count = 1 if target is GpuBackend.CPU else len(backend.devices())
    for kernel_class in KernelClass:
        rows = backend.probe_class(kernel_class, ODD)
        assert len(rows) == count, kernel_class
        assert rows[0].rel_score == 1 and rows[0].backend is target
        assert rows[0].milliseconds > 0 and 0 < rows[0].gflops < math.inf
        assert math.isinf(rows[0].upload_gbps) == (target is GpuBackend.CPU)


def test_the_smallest_panel():
    panel = KernelPanel(*[2] * 6)
    assert all(get_backend("cpu").probe_class(each, panel) for each in KernelClass)


def test_rows_are_scored_together_and_absent_backends_have_none():
    rows = probe_backends(list_backends(), KernelClass.REDUCTION, KernelPanel.quick())
    present = [each for each in list_backends() if each.available()]
    assert {row.backend for row in rows} == {each.name for each in present}
    assert [row.rel_score for row in rows] == [rows[0].milliseconds / x.milliseconds for x in rows]
    software = {info.name for each in present for info in each.devices() if info.is_software}
    assert all((row.kind is DeviceKind.CPU) == (row.label in software) for row in rows)


def test_a_wrong_answer_gives_no_row(backend, monkeypatch, caplog):
    right = Stencil.answer
    monkeypatch.setattr(Stencil, "answer", lambda self, data: right(self, data) * 1.01)
    rows = get_backend(backend).probe_class(KernelClass.STENCIL, ODD)
    assert all("NumPy" in row.label for row in rows) and "off by" in caplog.text


def test_the_generator_estimates_pi():
    problem = Divergent(KernelPanel.default())
    assert 4 * problem.answer(problem.data)[0] / 2**20 == pytest.approx(np.pi, abs=0.005)
    assert set(PROBLEMS) == set(KernelClass)


@pytest.mark.parametrize("sizes", [{"fft_n": 100}, {"dense_n": 0}, {"grid_n": 1.5}])
def test_bad_panels(sizes):
    with pytest.raises(ValueError, match=next(iter(sizes))):
        KernelPanel(**sizes)
