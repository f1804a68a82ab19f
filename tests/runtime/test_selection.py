import json
import logging
from functools import partial

import pytest

from delegate import (
    Backend,
    BackendUnavailableError,
    CompatibilityList,
    DeviceKind,
    GpuBackend,
    get_backend,
)
from delegate.backends.base import describe
from delegate.compiler.emit import Emitter
from delegate.errors import DeviceError
from tests.conftest import devices_of
from tests.stand_ins import StandIn
from tests.support import check, create, infer, load, noise_for, run_python, small_model

UNSET, OPENCL, OPENGL, CPU, AUTO, VULKAN, CUDA, ROCM = GpuBackend
KINDS = {"pocl": DeviceKind.CPU, "GeForce": DeviceKind.DISCRETE_GPU}
NO_OPENCL = {"OCL_ICD_VENDORS": "/nonexistent"}
NO_OPENGL = {"__EGL_VENDOR_LIBRARY_FILENAMES": "/nonexistent"}


@pytest.fixture
def machine(monkeypatch):
    """Pretends to have devices of the given names. Returns the backends that get asked."""

    def install(opencl=(), opengl=(), vulkan=(), cuda=(), rocm=()):
        asked = []
        names = {OPENCL: opencl, OPENGL: opengl, VULKAN: vulkan, CUDA: cuda, ROCM: rocm}

        def find(backend):
            asked.append(backend)
            if not names[backend]:
                raise DeviceError("no driver")
            kinds = [KINDS.get(name, DeviceKind.INTEGRATED_GPU) for name in names[backend]]
            pairs = zip(names[backend], kinds, strict=True)
            return [StandIn(describe(backend, name, "1", kind)) for name, kind in pairs]

        monkeypatch.setattr(Backend, "is_loaded", True)  # so they are listed in this process
        for backend in names:
            monkeypatch.setattr(get_backend(backend), "_found", None)
            monkeypatch.setattr(get_backend(backend), "find_devices", partial(find, backend))
        return asked

    return install


@pytest.mark.parametrize(
    ("choice", "opencl", "opengl", "chosen", "name", "warns"),
    [
        (UNSET, ["Mali"], ["Mali"], OPENCL, "Mali", False),
        (UNSET, ["pocl", "Mali"], [], OPENCL, "Mali", False),
        (UNSET, ["pocl"], ["Mali"], OPENGL, "Mali", False),
        (UNSET, ["pocl"], ["llvmpipe", "V3D 7.1"], OPENGL, "V3D 7.1", True),
        (UNSET, ["pocl"], ["llvmpipe"], OPENCL, "pocl", True),
        (UNSET, [], ["llvmpipe"], OPENGL, "llvmpipe", True),
        (UNSET, [], [], CPU, "CPU", False),
        (AUTO, ["pocl"], ["Mali"], OPENGL, "Mali", False),
        (AUTO, ["pocl"], ["V3D 7.1"], CPU, "CPU", False),
        (OPENCL, ["pocl"], ["Mali"], OPENCL, "pocl", False),
        (OPENGL, ["Mali"], ["llvmpipe"], OPENGL, "llvmpipe", False),
        (CPU, ["Mali"], ["Mali"], CPU, "CPU", False),
    ],
)
def test_order(machine, caplog, choice, opencl, opengl, chosen, name, warns):
    machine(opencl, opengl)
    with caplog.at_level(logging.WARNING):
        report = create(choice).report
    assert report.backend is chosen and name in report.device.name
    assert ("AUTO" in caplog.text) == warns


def test_auto_follows_the_priorities(machine):
    gpus = "GeForce", "Radeon", "Intel Iris", "Mali-G52", "Adreno 640"
    names = "cuda", "rocm", "vulkan", "opencl", "opengl"
    present = {name: [gpu] for name, gpu in zip(names, gpus, strict=True)}
    for name in list(present):
        machine(**present)
        assert create(AUTO).report.backend is GpuBackend.parse(name)
        present[name] = ["llvmpipe"]


@pytest.mark.parametrize(
    ("others", "chosen"),
    [
        ({"opengl": ["AMD Radeon RX 6800 (radeonsi, navi21, LLVM 15.0.6)"]}, OPENGL),
        ({"opencl": ["gfx1030"]}, OPENCL),
        ({"opengl": ["a GPU of no known make"]}, OPENGL),
        ({"opengl": ["Mesa Intel(R) UHD Graphics 630"]}, VULKAN),
        ({"opengl": ["llvmpipe"], "opencl": ["pocl"]}, VULKAN),
    ],
)
def test_auto_keeps_off_vulkan_where_another_api_reaches_the_gpu(machine, others, chosen):
    machine(vulkan=["AMD Radeon RX 6800 (RADV NAVI21)"], **others)
    report = create(AUTO).report
    assert report.backend is chosen
    assert any("aborts" in each.reason for each in report.attempts) == (chosen is not VULKAN)
    assert create(VULKAN).report.backend is VULKAN


@pytest.mark.parametrize("choice", [AUTO, UNSET])
def test_a_failing_cpu_does_not_leave_a_model_on_the_references(machine, monkeypatch, choice):
    def fail(self, kernels):
        raise ZeroDivisionError

    machine()
    gpu = create(choice)
    with monkeypatch.context() as patches:
        patches.setattr(Emitter, "emit", fail)
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            load(small_model(), gpu)
    load(small_model(), gpu)
    assert "NumPy" not in gpu.report.device.name and gpu.report.partitions[-1].launches


def test_an_fpga_emulator_is_no_gpu(machine):
    machine(["Intel(R) FPGA Emulation Device"])
    assert create(AUTO).report.backend is CPU


def test_unset_keeps_to_the_stock_delegates_backends(machine):
    machine(cuda=["GeForce"], vulkan=["GeForce"])
    assert create(UNSET).report.backend is CPU


def test_a_discrete_gpu_comes_first_unless_another_is_named(machine):
    machine(vulkan=["Iris", "GeForce"])
    assert create(AUTO).report.device.name == "GeForce"
    assert create(AUTO, device="iris").report.device.name == "Iris"


def test_the_environment_replaces_only_an_open_choice(machine, monkeypatch):
    machine(["Mali"], ["Mali"])
    monkeypatch.setenv("DELEGATE_BACKEND", " gl ")
    backends = [create(choice).report.backend for choice in (UNSET, AUTO, OPENCL, CPU)]
    assert backends == [OPENGL, OPENGL, OPENCL, CPU]
    monkeypatch.setenv("DELEGATE_BACKEND", "metal")
    with pytest.raises(ValueError, match="DELEGATE_BACKEND: unknown backend 'metal'"):
        create(UNSET)


@pytest.mark.parametrize(("name", "cure"), [(CUDA, "NVIDIA's driver"), (ROCM, "AMD's ROCm")])
def test_an_absent_vendor_backend_says_why(name, cure):
    if get_backend(name).available():
        assert create(name).report.backend is name
        return
    with pytest.raises(BackendUnavailableError, match=f"{name}: .+ Install {cure}"):
        create(name)


def test_a_backend_is_not_touched_until_its_turn(machine):
    asked = machine(["Mali"], ["Mali"])
    create(UNSET)
    assert asked == [OPENCL]


def test_a_software_driver_that_was_passed_over_is_reported(machine):
    machine(["pocl"], ["Mali"])
    (attempt,) = create(UNSET).report.attempts
    assert (attempt.backend, attempt.device) == (OPENCL, "pocl") and "software" in attempt.reason


def test_device_by_index_or_name(machine):
    machine(["Radeon", "pocl"], ["Mali"])
    assert create(OPENCL, device=1).report.device.name == "pocl"
    assert create(UNSET, device="mali").report.backend is OPENGL
    for choice in (OPENCL, UNSET):
        with pytest.raises(BackendUnavailableError, match="0: Radeon, 1: pocl"):
            create(choice, device="Adreno")


@pytest.mark.parametrize(
    ("name", "supported"), [("Mali", True), ("V3D", False), ("llvmpipe", False)]
)
def test_compatibility_list(machine, name, supported):
    machine(opengl=[name])
    with CompatibilityList() as compatibility:
        assert compatibility.is_delegate_supported_on_this_device() is supported
        assert compatibility.get_best_options_for_this_device().backend is AUTO
    with pytest.raises(RuntimeError, match="closed"):
        compatibility.is_delegate_supported_on_this_device()


@pytest.fixture
def both_drivers(request):
    devices_of(request, OPENCL), devices_of(request, OPENGL)


REPORT_OF_UNSET = """
    import json
    from tests.support import check, small_model
    print(json.dumps(check(small_model(), "unset").to_dict()))
"""


@pytest.mark.parametrize(
    ("hidden", "chosen", "tried"),
    [(NO_OPENCL, "OPENGL", ["OPENCL"]), (NO_OPENCL | NO_OPENGL, "CPU", ["OPENCL", "OPENGL"])],
)
def test_unset_without_drivers(both_drivers, hidden, chosen, tried):
    report = json.loads(run_python(REPORT_OF_UNSET, **hidden).stdout)
    assert report["backend"] == chosen
    assert [attempt["backend"] for attempt in report["attempts"]] == tried
    assert "no OpenCL driver" in report["attempts"][0]["reason"]


def test_a_program_with_no_logging_hears_of_a_slow_device(both_drivers):
    if not get_backend(OPENGL).devices()[0].is_slow:
        pytest.skip("this machine has a GPU")
    code = "import delegate; delegate.load_delegate()"
    (line,) = run_python(code, **NO_OPENCL).stderr.splitlines()
    assert "OPENGL" in line and "slower" in line and "AUTO" in line
    assert "slower" not in run_python(code, DELEGATE_BACKEND="auto", **NO_OPENCL).stderr


def test_forced_opencl_without_a_driver_names_the_cure():
    code = """
        import delegate
        try:
            delegate.load_delegate({"backend": "opencl"})
        except delegate.BackendUnavailableError as error:
            print(error)
    """
    assert "apt install pocl-opencl-icd" in run_python(code, **NO_OPENCL).stdout


def test_only_numpy_is_needed_and_nothing_is_printed():
    code = """
        import sys
        from tests.support import small_model, Interpreter
        content = small_model().build()
        for name in [name for name in sys.modules if name.startswith("delegate")]:
            del sys.modules[name]
        absent = "pyopencl moderngl click flatbuffers llvmlite platformdirs"
        sys.modules.update(dict.fromkeys(absent.split()))
        import delegate
        chosen, forced = (delegate.load_delegate({"backend": name}) for name in ("unset", "cpu"))
        for gpu in (chosen, forced):
            interpreter = Interpreter(model_content=content, experimental_delegates=[gpu])
            interpreter.allocate_tensors()
            interpreter.invoke()
        assert "NumPy" in forced.report.device.driver and not forced.report.left
        assert "pip install llvmlite" in chosen.report.left[0].reason
        assert "OPENCL" in str(chosen.report.attempts[0])
    """
    done = run_python(code, **NO_OPENCL, **NO_OPENGL)
    assert not done.stdout and all("XNNPACK" in line for line in done.stderr.splitlines())


@pytest.fixture
def broken_compiler(both_drivers, monkeypatch):
    monkeypatch.setattr("delegate.codegen.render.opencl.PRELUDE", "this is not OpenCL C\n")
    # With a hardware GPU on OpenGL alone, OpenCL would not come first.
    for device in get_backend(OPENCL).all_devices():
        monkeypatch.setattr(device, "info", describe(OPENCL, "a GPU", "1", DeviceKind.OTHER))


def test_unset_answers_when_a_kernel_does_not_build(broken_compiler):
    report = check(small_model(), UNSET)
    assert report.backend is report.partitions[0].backend is OPENGL
    assert "BUILD_PROGRAM_FAILURE" in report.attempts[0].reason


def test_a_forced_backend_raises_the_drivers_message(broken_compiler):
    with pytest.raises(RuntimeError, match="BUILD_PROGRAM_FAILURE"):
        load(small_model(), create(OPENCL))


def test_unset_moves_on_only_until_the_first_answer(both_drivers, monkeypatch):
    def lose_device(*arguments):
        raise DeviceError("device lost")

    gpu = create(UNSET)
    first = gpu.report.backend
    answered, fresh = load(small_model(), gpu), load(small_model(), gpu)
    inputs = noise_for(fresh)
    (want,) = infer(answered, inputs)
    program = {OPENCL: "opencl.OpenClProgram", OPENGL: "opengl.OpenGlProgram"}[first]
    monkeypatch.setattr(f"delegate.backends.{program}.run", lose_device)
    assert infer(fresh, inputs)[0] == pytest.approx(want, abs=1e-5)
    assert gpu.report.backend is not first
    with pytest.raises(RuntimeError, match="device lost"):
        infer(answered, inputs)
