"""Choosing by measuring, and backends that other packages add."""

import json
import os

import pytest

from delegate import DeviceKind, GpuBackend, choose_backend, get_backend
from delegate.backends.base import describe
from delegate.measuring import choice
from delegate.measuring.timing import Timing
from delegate.ops.weighted import Operands
from delegate.runtime import race
from tests.conftest import devices_of
from tests.support import check, run_python, small_model

SUSTAINED = {"inference_preference": "sustained_speed"}


@pytest.fixture
def racing(request, monkeypatch):
    """AUTO has one GPU, on OpenGL, whose time the test sets. Gives the backends that are timed."""
    for name in ("cuda", "rocm", "vulkan", "opencl"):
        monkeypatch.setattr(get_backend(name), "_found", None)
        monkeypatch.setattr(get_backend(name), "find_devices", list)
    gpu = devices_of(request, GpuBackend.OPENGL)[0]
    monkeypatch.setattr(get_backend("opengl"), "_found", [gpu])
    monkeypatch.setattr(gpu, "info", describe(GpuBackend.OPENGL, "a GPU", "1", DeviceKind.OTHER))
    measure, timed = race._seconds_or_reason, []
    monkeypatch.setattr(race, "SECONDS_EACH", 0.01)

    def install(gpu_result):
        def result(graph, device, settings):
            assert measure(graph, device, settings) > 0
            timed.append(device.info.backend)
            return gpu_result if device is gpu else 2.0

        monkeypatch.setattr(race, "_seconds_or_reason", result)
        return timed

    return install


@pytest.mark.parametrize(("seconds", "winner"), [(1.0, GpuBackend.OPENGL), (4.0, GpuBackend.CPU)])
def test_auto_keeps_the_fastest_and_remembers_it(racing, seconds, winner):
    timed = racing(seconds)
    for _ in range(2):
        report = check(small_model(), "auto", **SUSTAINED)
        assert report.backend is report.partitions[0].backend is winner
        assert "2.00 times as long" in report.attempts[-1].reason
    assert timed == [GpuBackend.OPENGL, GpuBackend.CPU]


def test_a_failure_in_the_race_is_not_remembered(racing):
    timed = racing("it failed")
    assert all(check(small_model(), "auto", **SUSTAINED).backend.name == "CPU" for _ in range(2))
    assert len(timed) == 4


def test_only_auto_with_sustained_speed_races(racing):
    timed = racing(4.0)
    reports = check(small_model(), "auto"), check(small_model(), "unset", **SUSTAINED)
    assert not timed and all(report.backend is GpuBackend.OPENGL for report in reports)


@pytest.mark.parametrize("plain_ms", [0.5, 99.0])
def test_the_ranking_names_the_winner(monkeypatch, plain_ms):
    def timings(calls):
        assert all(call()[0].shape == (1, 5, 5, 4) for call in calls)
        return [Timing(ms, 0, 0) for ms in [plain_ms, *range(len(calls) - 1, 0, -1)]]

    monkeypatch.setattr(choice, "time_in_turns", timings)
    ranking = choose_backend(small_model().build())
    assert len(ranking.contenders) == 1 + len(list(choice.each_device(choice.Options())))
    assert not any(each.problem for each in ranking.contenders)
    if plain_ms < 1:
        assert ranking.best_options is None and "no delegate is the fastest" in str(ranking)
    else:
        assert ranking.best_options.backend is GpuBackend.CPU


def test_a_wrong_answer_never_wins(monkeypatch):
    right = Operands.write
    monkeypatch.setattr(Operands, "write", lambda *a: right(*a[:-1], a[-1] * 2))
    plain, *ours = choose_backend(small_model().build()).contenders
    assert plain.options is None and plain.milliseconds > 0
    assert ours and all("CONV_2D" in each.problem and not each.milliseconds for each in ours)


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


def test_a_backend_from_another_package(tmp_path):
    (tmp_path / "toy.py").write_text(PACKAGE)
    (metadata := tmp_path / "toy-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[delegate.backends]\ntoy=toy:Toy\nbad=gone:X\n")
    code = """
        import json, pytest
        from delegate import *
        from tests.support import check, create, small_model
        reports = [check(small_model(), name).to_dict() for name in (" Toy", "auto")]
        with pytest.raises(BackendUnavailableError, match="does not load"):
            create("bad")
        (row,) = get_backend("toy").probe_class(KernelClass.FFT, KernelPanel.quick())
        print(json.dumps([each["backend"] for each in reports] + [row.backend]))
    """
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    assert json.loads(run_python(code, PYTHONPATH=path).stdout) == ["toy"] * 3
