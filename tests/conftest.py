import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from delegate import BackendUnavailableError, GpuBackend, backends
from delegate.codegen.glsl import render_shader
from delegate.codegen.target import CPU_DRIVER, GPU, Limits, Target

SHARED = Path(__file__).parents[2] / "shared"

# Less than the least that any device offers, so that small tests reach each limit.
TIGHT_LIMITS = Limits(bindings=4, groups_per_axis=200, loop_iterations=65_000)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail where a driver is missing")
    parser.addoption("--glslang", action="store_true", help="validate every shader that runs")
    parser.addoption("--oclgrind", action="store_true", help="run OpenCL on that simulator")
    parser.addoption("--graphs", type=int, default=20, help="random graphs for each target")


def pytest_configure(config):
    config.addinivalue_line("markers", "large: too slow for an OpenCL simulator")


def unavailable(request, reason):
    (pytest.fail if request.config.getoption("--no-skips") else pytest.skip)(reason)


def devices_of(request, backend):
    try:
        return backends.list_devices(backend)
    except BackendUnavailableError as error:
        unavailable(request, f"{backend}: {error}")


@pytest.fixture(params=["cpu", "opencl", "opengl"])
def backend(request):
    chosen = GpuBackend.parse(request.param)
    devices_of(request, chosen)
    return chosen


@pytest.fixture(params=["opencl", "opengl"])
def kernel_backend(request):
    chosen = GpuBackend.parse(request.param)
    devices_of(request, chosen)
    return chosen


@pytest.fixture(params=["cpu", "opencl", "opencl-other", "opengl", "opengl-other"])
def target(request, monkeypatch):
    """Each backend as it comes, and with the other schedule at full tile size and tight limits."""
    name, _, other = request.param.partition("-")
    chosen = GpuBackend.parse(name)
    for device in devices_of(request, chosen):
        if other:
            schedule = CPU_DRIVER if device.target.schedule.name == GPU.name else GPU
            forced = Target.fitting(replace(schedule, min_threads=1), TIGHT_LIMITS)
            monkeypatch.setattr(device, "target", forced)
    return chosen


@pytest.fixture
def shared_model(request):
    """Published models are not in the repository; CI has them beside it."""

    def find(name):
        path = SHARED / "models" / f"{name}.tflite"
        if not path.exists():
            pytest.skip(f"{path.name} is not beside the repository")
        return path.read_bytes()

    return find


@pytest.fixture(autouse=True)
def simulate_opencl(request, monkeypatch, capfd):
    """oclgrind prints the bad accesses and races that PoCL forgives and GPUs do not."""
    if not request.config.getoption("--oclgrind"):
        yield
        return
    monkeypatch.setenv("OCLGRIND_DATA_RACES", "1")
    devices = devices_of(request, GpuBackend.OPENCL)
    devices[:] = [device for device in devices if "oclgrind" in device.info.name.lower()]
    assert devices, "OCL_ICD_VENDORS must name a folder with oclgrind's driver"
    yield
    assert capfd.readouterr().err == ""


@pytest.fixture(autouse=True)
def validate_shaders(request, monkeypatch, tmp_path):
    """glslangValidator is stricter than Mesa, as the compilers on phones are."""
    sources = set()

    def recording(kernel, embedded):
        sources.update(render_shader(kernel, dialect) for dialect in (False, True))
        return render_shader(kernel, embedded)

    if request.config.getoption("--glslang"):
        monkeypatch.setattr("delegate.backends.opengl.render_shader", recording)
    yield
    paths = [tmp_path / f"{number}.comp" for number in range(len(sources))]
    for path, source in zip(paths, sources, strict=True):
        path.write_text(source)
    if paths:
        done = subprocess.run(["glslangValidator", *paths], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
