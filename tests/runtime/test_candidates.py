"""A driver is loaded into the user's process only to be used."""

import json
import sys

import pytest

from delegate import BackendUnavailableError, GpuBackend, Options, get_backend
from delegate.backends import hardware
from delegate.errors import DeviceError
from delegate.runtime import cache, candidates
from tests.conftest import devices_of
from tests.support import run_python

OPENCL, OPENGL = GpuBackend.OPENCL, GpuBackend.OPENGL
DRIVERS_AFTER = """
    import json, re, sys
    from pathlib import Path
    from delegate.backends import hardware
    from tests.runtime.test_placement import check, heavy_model
    hardware.DEVICES = Path({devices!r})
    children = []
    sys.addaudithook(lambda event, _: event == "subprocess.Popen" and children.append(1))
    report = check(heavy_model(8), {choice!r})
    maps = Path("/proc/self/maps").read_text()
    drivers = sorted(set(re.findall("libpocl|libEGL|libvulkan|libOpenCL|wgpu", maps)))
    print(json.dumps([report.backend.name, drivers, len(children), str(report)]))
"""


@pytest.fixture
def devices(request, tmp_path):
    """A folder that stands for /dev, on a machine whose drivers are all software."""
    if not all(x.info.is_software for name in (OPENCL, OPENGL) for x in devices_of(request, name)):
        pytest.skip("this machine has a GPU")
    (tmp_path / "dev" / "dri").mkdir(parents=True)
    return tmp_path / "dev"


def drivers_after(choice, devices):
    return json.loads(run_python(DRIVERS_AFTER.format(choice=choice, devices=str(devices))).stdout)


def may_have_gpu(backend):
    return hardware.may_have_gpu(backend, hardware.device_names())


def test_with_no_gpu_auto_loads_and_starts_nothing(devices):
    assert drivers_after("auto", devices)[:3] == ["CPU", [], 0]


def test_with_a_gpu_another_process_lists_the_drivers_once(devices):
    (devices / "dri" / "renderD128").touch()
    for children in (3, 0):
        backend, drivers, started, report = drivers_after("auto", devices)
        assert (backend, drivers, started) == ("CPU", [], children)
        assert "llvmpipe" in report and "software driver" in report


@pytest.mark.parametrize("has_gpu", [False, True])
def test_unset_loads_only_the_driver_that_it_takes(devices, has_gpu):
    if has_gpu:
        (devices / "dri" / "renderD128").touch()
    backend, drivers, *_ = drivers_after("unset", devices)
    assert backend == "OPENCL" and "libEGL" not in drivers


def test_a_listed_device_is_the_one_that_opens(request, monkeypatch):
    own = devices_of(request, OPENGL)
    found = candidates.listed(OPENGL, store := cache.Cache(Options()))
    assert [each.open() for each in found] == own and found[0].info == own[0].info
    monkeypatch.setattr(own[0], "info", get_backend("cpu").devices()[0])
    with pytest.raises(DeviceError, match="has changed"):
        found[0].open()
    monkeypatch.setattr(candidates, "CHILD", f"print('{candidates.MARK}')")
    with pytest.raises(BackendUnavailableError):  # so the listing was not kept
        candidates.listed(OPENGL, store)


@pytest.mark.parametrize(
    ("ending", "word"), [("os.abort()", "crashed"), ("signal.pause()", "hung")]
)
def test_a_driver_that_crashes_or_hangs_is_not_loaded_here(monkeypatch, ending, word):
    code = f"import os, signal; print('{candidates.MARK}', flush=True); {ending}"
    monkeypatch.setattr(candidates, "CHILD", code)
    monkeypatch.setattr(candidates, "TIMEOUT_SECONDS", 2 if word == "hung" else 60)
    with pytest.raises(BackendUnavailableError, match=word):
        candidates.listed(OPENGL, cache.Cache(Options()))


def test_a_frozen_program_is_not_started_again(request, monkeypatch):
    own = devices_of(request, OPENGL)
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr("subprocess.run", None)
    assert [each.open() for each in candidates.listed(OPENGL, cache.Cache(Options()))] == own


def test_the_stamp_follows_the_devices_and_their_settings(monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "DEVICES", tmp_path)
    assert may_have_gpu(OPENCL)  # nothing can be listed, as on Android
    (tmp_path / "null").touch()
    stamps = [hardware.driver_stamp(OPENCL)]
    monkeypatch.setenv("UNRELATED", "1")
    assert hardware.driver_stamp(OPENCL) == stamps[0] and not may_have_gpu(OPENCL)
    (tmp_path / "mali0").touch()
    assert may_have_gpu(OPENCL) and not may_have_gpu(GpuBackend.CUDA)
    stamps.append(hardware.driver_stamp(OPENCL))
    for name in ("OCL_ICD_VENDORS", "CUDA_VISIBLE_DEVICES", "__EGL_VENDOR_LIBRARY_DIRS"):
        monkeypatch.setenv(name, "other")
        stamps.append(hardware.driver_stamp(OPENCL))
    assert len(set(stamps)) == len(stamps)


def test_a_fact_expires(monkeypatch):
    store = cache.Cache(Options())
    store.remember("lasting", [1])
    store.remember("passing", "failure", -1)
    for _ in range(2):
        assert store.recall("lasting") == [1] and store.recall("passing") is None
        monkeypatch.setattr(cache, "_facts", {})
