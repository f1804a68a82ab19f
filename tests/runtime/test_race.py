"""AUTO with SUSTAINED_SPEED times its candidates."""

import pytest

from delegate import DeviceKind, GpuBackend, get_backend
from delegate.backends.base import describe
from delegate.runtime import race
from tests.conftest import devices_of
from tests.support import check, small_model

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
