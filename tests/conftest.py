import subprocess
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from delegate import BackendUnavailableError, DeviceKind, GpuBackend, get_backend
from delegate.backends.base import describe
from delegate.codegen.render.glsl import render_shader, render_sliced
from delegate.targets.cpu import LEVELS, processor_at, processor_schedule
from delegate.targets.gpu import family_of, target_of
from delegate.targets.target import IntegerProducts, Limits

SHARED = Path(__file__).parents[2] / "shared"

# Less than the least that any device offers, so that small tests reach each limit.
TIGHT_LIMITS = Limits(bindings=4, groups_per_axis=200, loop_iterations=65_000)
OLDER_PROCESSORS = ("avx2", "sse2")
BACKENDS = ["cpu", "opencl", "opengl", "vulkan"]  # each has a driver for any machine
VENDOR_BACKENDS = ["cuda", "rocm"]
# The targets on which a software driver poses as the GPU of a phone or a board, by that GPU's name.
FAMILY_TARGETS = {
    "opencl-mali": "Mali-G610 r0p0",
    "opencl-adreno": "QUALCOMM Adreno(TM) 750",
    "opengl-adreno": "Adreno (TM) 740",
    "opengl-v3d": "V3D 7.1.7.0",
    "vulkan-mali": "Mali-G52 r1",
}


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail where a driver is missing")
    parser.addoption("--glslang", action="store_true", help="validate every shader that runs")
    parser.addoption("--oclgrind", action="store_true", help="run OpenCL on that simulator")
    parser.addoption(
        "--half-arithmetic", action="store_true", help="fail where float16 arithmetic is missing"
    )
    parser.addoption("--backends", help="test only these, separated by commas")
    parser.addoption("--simulate-vendors", metavar="HIP_HEADERS", help="see vendors/simulation.py")
    parser.addoption("--sanitize", default="", help="build exported libraries with -fsanitize")
    parser.addoption("--libraries", type=Path, help="where exported libraries are built, or lie")
    parser.addoption("--graphs", type=int, default=20, help="random graphs for each target")


def pytest_configure(config):
    config.addinivalue_line("markers", "large: too slow for an OpenCL simulator")
    config.addinivalue_line("markers", "emulator: needs a device behind adb")
    config.addinivalue_line("markers", "targets: unpacks shimmed drivers and qemu into build/")
    config.addinivalue_line("markers", "slow: left to make test-all")
    config.addinivalue_line("markers", "families(only=False): runs on FAMILY_TARGETS too, or only")
    chosen = config.getoption("--backends")
    if headers := config.getoption("--simulate-vendors"):
        from tests.vendors import simulation

        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        simulation.install(Path(folder.name), headers)
        chosen = chosen or ",".join(VENDOR_BACKENDS)
    present = (name for name in VENDOR_BACKENDS if get_backend(name).available())
    config.backends = chosen.split(",") if chosen else [*BACKENDS, *present]


def pytest_generate_tests(metafunc):
    backends = metafunc.config.backends
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", backends, indirect=True)
    own = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "target" in metafunc.fixturenames and "target" not in own:
        variants = {"cpu": ["numpy", *OLDER_PROCESSORS]}
        for_gpus = ["other", "hardware"]
        others = [f"{name}-{each}" for name in backends for each in variants.get(name, for_gpus)]
        targets = backends + others
        if mark := metafunc.definition.get_closest_marker("families"):
            families = [each for each in FAMILY_TARGETS if each.partition("-")[0] in backends]
            targets = families if mark.kwargs.get("only") else targets + families
        metafunc.parametrize("target", targets, indirect=True)


@pytest.hookimpl(tryfirst=True)  # ahead of -m
def pytest_collection_modifyitems(items):
    """The quick tier is everything on the CPU, and the kernels' tests on each plain driver."""
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        name, _, variant = str(params.get("target", params.get("backend", "cpu"))).partition("-")
        tests_kernels = item.path.parent.name in ("codegen", "ops")
        if name.lower() != "cpu" and (variant or not tests_kernels):
            item.add_marker("slow")


def unavailable(request, reason):
    (pytest.fail if request.config.getoption("--no-skips") else pytest.skip)(reason)


def devices_of(request, backend):
    try:
        devices = get_backend(backend).all_devices()
    except BackendUnavailableError as error:
        unavailable(request, f"{backend}: {error}")
    for device in devices:
        device.open()
    return devices


@pytest.fixture
def unchecked(monkeypatch):
    """These tests judge a GPU's answers themselves, and some count the kernels that it compiles."""
    monkeypatch.setattr("delegate.runtime.audition.Audition.fault_of", lambda *_, **__: None)


@pytest.fixture
def backend(request, unchecked):
    chosen = get_backend(request.param).name
    devices_of(request, chosen)
    return chosen


def _older_processor(request, name):
    """Code for it runs here, if this processor has all its features."""
    from delegate.backends.cpu.device import CompiledDevice

    host = devices_of(request, GpuBackend.CPU)[0].processor
    architecture, features = LEVELS[name]
    if host.architecture != architecture or not host.has(*features.split()):
        pytest.skip(f"this processor cannot run {name} code")
    return CompiledDevice(processor_at(name))


def _other_target(device):
    """Full tiles under tight limits: an unknown GPU's on OpenCL, and elsewhere a processor's."""
    own, schedule = device.target, processor_schedule(4, 16)
    if device.info.backend is GpuBackend.OPENCL:
        schedule = replace(family_of("").schedule, rolls_loops=True)
    limits = replace(TIGHT_LIMITS, float16=own.limits.float16)
    return own.refitted(replace(schedule, workers=1), limits)


def _offered(device):
    """The limits of a software driver, with every optional operation that its API has."""
    limits, backend = device.target.limits, device.info.backend
    if backend is GpuBackend.OPENGL:
        return replace(limits, half_arithmetic=device.embedded)
    if backend is GpuBackend.OPENCL:  # with no extension, plain arithmetic stands in
        return replace(limits, integer_products=IntegerProducts.SDOT)
    if backend is GpuBackend.VULKAN:
        dots = IntegerProducts.SDOT
        return replace(limits, integer_products=dots, half_arithmetic=True, subgroup=4)
    return limits


def _hardware_target(device):
    """A desktop GPU's schedule. So few threads fill it that small layers get large tiles."""
    schedule = replace(family_of("AMD").schedule, workers=128, truncates_halves=True)
    limits = replace(_offered(device), shared_bytes=Limits.shared_bytes)
    return device.target.refitted(schedule, limits)


def _pose_as(request, monkeypatch, backend, name):
    """Gives the backend's devices the target that the product chooses for a GPU of that name."""
    if backend is GpuBackend.OPENCL:
        from delegate.backends.opencl.driver import cl

        # Only the name and the type are false, so the product finds and tries the extensions.
        monkeypatch.setattr(cl.Device, "name", name)
        monkeypatch.setattr(cl.Device, "type", cl.device_type.GPU)
        monkeypatch.setattr(get_backend(backend), "_found", None)
        devices_of(request, backend)
        return
    # llvmpipe keeps its name, from which the product knows its limit on loops.
    for device in devices_of(request, backend):
        info = describe(backend, name, device.info.driver, DeviceKind.INTEGRATED_GPU)
        posed = target_of(info, device.target.platform, _offered(device))
        monkeypatch.setattr(device, "target", posed)


@pytest.fixture
def target(request, monkeypatch, unchecked):
    """Each backend as it comes, and with other schedules, limits and instruction sets."""
    name, _, variant = request.param.partition("-")
    chosen = get_backend(name).name
    devices = devices_of(request, chosen)
    imitates_a_gpu = variant == "hardware" or request.param in FAMILY_TARGETS
    if imitates_a_gpu and not all(device.info.is_software for device in devices):
        pytest.skip("a real GPU runs its own schedule in the plain test")
    if request.param in FAMILY_TARGETS:
        _pose_as(request, monkeypatch, chosen, FAMILY_TARGETS[request.param])
    elif variant == "numpy":
        monkeypatch.setattr(get_backend(chosen), "_found", devices[-1:])
    elif variant in OLDER_PROCESSORS:
        monkeypatch.setattr(get_backend(chosen), "_found", [_older_processor(request, variant)])
    elif variant == "hardware":
        for device in devices:
            monkeypatch.setattr(device, "target", _hardware_target(device))
    elif variant:
        for device in devices:
            monkeypatch.setattr(device, "target", _other_target(device))
    return chosen


@pytest.fixture
def limit(backend, monkeypatch):
    """Narrows the limits of the backend's first device."""

    def apply(**limits):
        for device in get_backend(backend).all_devices()[:1]:
            narrowed = replace(device.target.limits, **limits)
            monkeypatch.setattr(device, "target", device.target.refitted(limits=narrowed))

    return apply


@pytest.fixture(autouse=True)
def cache_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("DELEGATE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))  # without one, Mesa prints errors
    monkeypatch.setattr("delegate.runtime.reuse._known", {})
    return tmp_path / "cache"


@pytest.fixture
def no_reuse(monkeypatch):
    """Sends every load to the disk cache, however often a test opens one model."""
    monkeypatch.setattr("delegate.runtime.reuse.MOST_SUBGRAPHS", 0)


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
    # It misreads some of what its optimiser makes, such as a sign-extended bit.
    monkeypatch.setenv("OCLGRIND_BUILD_OPTIONS", "-cl-opt-disable")
    # Warming up runs on arbitrary data, where a race does no harm.
    monkeypatch.setattr("delegate.backends.opencl.program.OpenClProgram.warm_up", lambda _: None)
    devices = devices_of(request, GpuBackend.OPENCL)
    devices[:] = [device for device in devices if "oclgrind" in device.info.name.lower()]
    assert devices, "OCL_ICD_VENDORS must name a folder with oclgrind's driver"
    yield
    assert not [x for x in capfd.readouterr().err.splitlines() if not x.startswith("INFO:")]


@pytest.fixture(autouse=True)
def validate_shaders(request, monkeypatch, tmp_path):
    """glslangValidator is stricter than Mesa, as the compilers on phones are."""
    sources = set()

    def recording(render, kernel, embedded):
        sources.update(render(kernel, dialect) for dialect in (False, True))
        return render(kernel, embedded)

    for render in (render_shader, render_sliced) if request.config.getoption("--glslang") else ():
        name = f"delegate.codegen.render.glsl.{render.__name__}"
        monkeypatch.setattr(name, partial(recording, render))
    yield
    paths = [tmp_path / f"{number}.comp" for number in range(len(sources))]
    for path, source in zip(paths, sources, strict=True):
        path.write_text(source)
    if paths:
        done = subprocess.run(["glslangValidator", *paths], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
