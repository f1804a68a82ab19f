"""What real drivers need and software ones forgive, played out on software drivers."""

import shutil
import subprocess
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from delegate import BackendUnavailableError, DeviceKind, GpuBackend, get_backend
from delegate.backends.base import describe
from delegate.backends.streams import StreamDevice
from delegate.compiler.compile import CompileOptions, link
from delegate.compiler.lower import lower_kernels
from delegate.graph import Tensor
from delegate.modelbuilder import ModelBuilder
from delegate.runtime.executors import compiling
from delegate.targets.gpu import target_of
from delegate.targets.quirks import Quirks, quirks_of
from tests.conftest import devices_of, unavailable
from tests.support import check, convolve, create, deep_model, load, run_python, small_model


@pytest.fixture
def device_of(request):
    return lambda name: devices_of(request, name)[0]


@pytest.fixture
def spy(monkeypatch):
    """Lists the arguments of each call."""

    def watch(owner, name):
        real, calls = getattr(owner, name), []
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or real(*a, **k))
        return calls

    return watch


@pytest.mark.parametrize(
    ("description", "wanted"),
    [
        ("Mali-G610 r0p0 ARM Platform 3.0", Quirks(0, 24, readonly_buffers=False)),
        ("Mali-G52 (Panfrost) OpenGL ES 3.1 Mesa 25.0.7", Quirks()),
        ("PowerVR Rogue GE8320", Quirks(0, 4)),
        ("PowerVR B-Series BXM-8-256", Quirks(0, 16)),
        ("Adreno (TM) 540 OpenGL ES 3.2 V@415.0", Quirks(1, 16)),
        ("QUALCOMM Adreno(TM) QUALCOMM Snapdragon(TM) OpenCL 2.0 Adreno(TM) 618", Quirks(1, 16)),
        ("Adreno (TM) 630", Quirks(10, 16)),
        ("Adreno (TM) 740", Quirks(1, 0)),
        ("Adreno (TM) 740 clvk", Quirks()),
        ("FD660 4.6 (Core Profile) Mesa 26.2.6", Quirks(unpacks_float16=False)),
        ("Turnip Adreno (TM) 660 turnip Mesa driver", Quirks(unpacks_float16=False)),
        ("NVIDIA GeForce RTX 4060", Quirks()),
        ("Intel(R) Graphics (ARL) Intel open-source Mesa driver", Quirks(uncached_readback=True)),
        ("Intel(R) Iris(R) Xe Graphics (TGL GT2) Intel open-source Mesa driver", Quirks()),
    ],
)
def test_quirks_by_name(description, wanted):
    assert quirks_of(description) == wanted


def test_opencl_flushes_as_its_vendor_needs(device_of, monkeypatch, spy):
    device = device_of("opencl")
    from delegate.backends.opencl.driver import cl

    subject = load(deep_model(9), create("opencl"))
    flushes = spy(cl.CommandQueue, "flush")
    subject.invoke()
    assert not flushes
    monkeypatch.setattr(device, "quirks", quirks_of("PowerVR Rogue GE8320"))
    subject.invoke()
    assert len(flushes) == 2


def test_opengl_on_an_older_adreno_flushes_after_each_barrier(device_of, monkeypatch, spy):
    device = device_of("opengl")
    monkeypatch.setattr(device, "quirks", quirks_of("Adreno (TM) 540"))
    subject = load(deep_model(3), create("opengl"))
    flushes = spy(device, "flush")
    subject.invoke()
    assert len(flushes) == 3


@pytest.mark.parametrize("name", ["Mali-G71", "Adreno (TM) 540"])
def test_mali_gets_no_readonly_buffers(device_of, monkeypatch, spy, name):
    device = device_of("opengl")
    info, own = replace(device.info, name=name, driver="OpenGL ES 3.2"), device.target
    monkeypatch.setattr(device, "target", target_of(info, own.platform, own.limits))
    shaders = spy(type(device.gl), "compute_shader")
    check(small_model(), "opengl")
    assert ["readonly" in source for _, source in shaders] == ["Mali" not in name]


@pytest.mark.parametrize("kind", [DeviceKind.DISCRETE_GPU, DeviceKind.INTEGRATED_GPU])
def test_opengl_stages_the_outputs_only_on_a_discrete_gpu(device_of, monkeypatch, spy, kind):
    device = device_of("opengl")
    monkeypatch.setattr(device, "info", replace(device.info, kind=kind))
    from delegate.backends.opengl import moderngl

    model = ModelBuilder()
    y = convolve(model, model.input((1, 16, 16, 4)))
    model.output(model.op("MEAN", y, [1, 2]), model.op("SUM", y, 1))
    reads = spy(moderngl.Buffer, "read_into")
    check(model, "opengl")
    only_outputs = {buffer.size for buffer, _ in reads} == {4 * (4 + 16 * 4)}
    assert only_outputs == (kind is DeviceKind.DISCRETE_GPU)


def test_opengl_without_surfaceless_contexts(device_of):
    device_of("opengl")
    run_python("""
        from delegate.backends.opengl import egl
        from tests.support import check, small_model
        library = egl._library()
        make_current = library.eglMakeCurrent
        def needing_a_surface(display, draw, read, context):
            return (draw or not context) and make_current(display, draw, read, context)
        library.eglMakeCurrent = needing_a_surface
        check(small_model(), "opengl")
    """)


# The strategy of the context, on a driver that refuses the given ways of asking for one.
RESET_STRATEGY = """
    from delegate import get_backend
    from delegate.backends import opengl
    from delegate.backends.opengl import egl
    from tests.support import check, small_model
    library = egl._library()
    create = library.eglCreateContext
    library.eglCreateContext = lambda *given: None if {*given[3]} & {%s} else create(*given)
    check(small_model(), "opengl")
    device = get_backend("opengl").all_devices()[0]
    print(device.embedded, hex(device.worker.call(lambda: opengl._integer(0x8256))))
"""
LOSE_CONTEXT, NO_NOTIFICATION = "0x8252", "0x8261"


@pytest.mark.parametrize(
    ("version", "refused", "strategy"),
    [
        ("4.5", "None", LOSE_CONTEXT),
        ("3.1", "None", LOSE_CONTEXT),
        ("3.1", "egl.RESET_STRATEGY", LOSE_CONTEXT),
        ("4.5", "egl.LOSE_CONTEXT_ON_RESET", NO_NOTIFICATION),
    ],
    ids=["desktop", "ES", "ES before EGL 1.5", "not offered"],
)
def test_opengl_asks_to_hear_of_a_reset(device_of, version, refused, strategy):
    device_of("opengl")
    done = run_python(RESET_STRATEGY % refused, MESA_GL_VERSION_OVERRIDE=version)
    assert done.stdout.split() == [str(version == "3.1"), strategy]


# As Mesa's drivers do, it drops the work without an error, and reports the reset once.
RESETTING_GPU = """
    import pytest
    from delegate.backends import opengl
    from delegate.backends.opengl import egl
    from tests.support import check, create, infer, load, noise_for, small_model
    statuses, names, find = [], [], egl.function
    def function(name, *types):
        real = find(name, *types)
        if "ResetStatus" not in name:
            return real
        names.append(name)
        return lambda: statuses.pop() if statuses else real()
    egl.function = function
    subject = load(small_model(), create("opengl"))
    infer(subject, noise_for(subject))
    opengl.moderngl.%s = lambda *_, **__: statuses.append(0x8253)
    for seed in (1, 2):
        with pytest.raises(RuntimeError, match="the GPU was reset"):
            infer(subject, noise_for(subject, seed))
        assert not statuses
    with pytest.raises(RuntimeError, match="the GPU was reset"):
        check(small_model(), "opengl")
    print(names[0].removeprefix("glGetGraphicsResetStatus"), end="")
"""


@pytest.mark.parametrize(
    ("desktop", "embedded", "hidden", "dropped", "suffix"),
    [
        ("4.5", "3.2", "", "Buffer.read_into", ""),
        ("4.3", "3.2", "-GL_KHR_robustness", "ComputeShader.run", "ARB"),
        ("3.1", "3.1", "", "ComputeShader.run", "KHR"),
    ],
)
def test_a_reset_gpu_never_answers(device_of, desktop, embedded, hidden, dropped, suffix):
    device_of("opengl")
    versions = {"MESA_GL_VERSION_OVERRIDE": desktop, "MESA_GLES_VERSION_OVERRIDE": embedded}
    done = run_python(RESETTING_GPU % dropped, MESA_EXTENSION_OVERRIDE=hidden, **versions)
    assert done.stdout == suffix


def test_opencls_cache_key_has_the_platforms_and_the_devices_versions(device_of):
    device = device_of("opencl")
    names = "name type driver_version host_unified_memory version".split()
    same = {name: getattr(device._device, name) for name in names}

    def identity(platform_version, device_version):
        platform = SimpleNamespace(name="ARM Platform", version=platform_version)
        fields = same | {"platform": platform, "version": device_version}
        return type(device)(SimpleNamespace(**fields)).identity

    assert len({identity("r32", "r32"), identity("r38", "r32"), identity("r32", "r38")}) == 3


@pytest.mark.parametrize("knows_processor", [False, True])
def test_an_old_pocl_is_left_out_if_it_builds_nothing(device_of, monkeypatch, knows_processor):
    working = device_of("opencl")
    from delegate.backends.opencl.driver import cl

    real, program = working._device.platform, cl.Program
    old = SimpleNamespace(
        name="Portable Computing Language",
        vendor="The pocl project",
        version="OpenCL 3.0 PoCL 3.0-rc2  Linux, Release, RELOC, LLVM 14.0.6",
        get_devices=real.get_devices,
    )

    def devices_with(*platforms):
        with monkeypatch.context() as patch:
            patch.setattr(cl, "get_platforms", lambda: platforms)
            if not knows_processor:
                fault = "#error unknown target CPU 'generic'\n"
                patch.setattr(cl, "Program", lambda context, text: program(context, fault + text))
            patch.setattr(get_backend("opencl"), "_found", None)
            return get_backend("opencl").devices()

    own = devices_with(real)
    assert devices_with(old, real) == own * (1 + knows_processor)
    if not knows_processor:
        cure = "too old.+pip uninstall pocl-binary-distribution.+apt install pocl-opencl-icd"
        with pytest.raises(BackendUnavailableError, match=cure):
            devices_with(old)


def test_a_refused_opencl_binary_is_rebuilt_once(device_of, monkeypatch, spy):
    device = device_of("opencl")
    monkeypatch.setattr(device, "keeps_binaries", True)
    compile_ = compiling.compile

    def stale(*arguments):
        executable = compile_(*arguments)
        return replace(executable, driver_binary=b"from another driver")

    monkeypatch.setattr(compiling, "compile", stale)
    check(small_model(), "opencl")
    builds = spy(device, "_build")
    check(small_model(), "opencl")
    assert [type(code) for (code,) in builds] == [bytes]


@pytest.mark.parametrize("api", ["opengl", "vulkan"])
def test_long_work_is_split_into_submissions(device_of, monkeypatch, spy, api):
    device = device_of(api)
    most = 20_000
    platform = replace(device.target.platform, most_effort=most)
    monkeypatch.setattr(device, "target", replace(device.target, platform=platform))
    model = ModelBuilder()
    y = convolve(model, model.input((1, 37, 41, 8)), 12)
    model.output(model.op("CONCATENATION", *[model.op("SOFTMAX", y)] * 2, axis=3))
    loads = spy(device, "load")
    check(model, api)
    efforts = [step.effort for step in loads[0][0].steps]
    subject = load(model, create(api))
    submissions = spy(type(device.gpu.queue), "submit") if api == "vulkan" else spy(device, "flush")
    subject.invoke()
    assert max(efforts) > 10 * most
    count = len(submissions) + (api == "opengl")  # the wait submits its last batch
    assert 1 <= count / (sum(efforts) / most) < 2


def test_vulkan_reads_uncached_memory_with_streaming_loads(device_of, monkeypatch):
    device, host = device_of("vulkan"), device_of("cpu").processor
    if not host.has("sse4.1"):
        pytest.skip("only x86 has them")
    import llvmlite.binding as llvm

    from delegate.backends.vulkan import readback
    from delegate.codegen.native.toolchain import machine_for

    assert "movntdqa" in machine_for(host).emit_assembly(llvm.parse_assembly(readback.COPY_LINES))
    monkeypatch.setattr(device, "quirks", quirks_of("Intel(R) Arc(tm) Graphics (MTL)"))
    model = ModelBuilder()  # outputs within a line, across lines, and in a buffer of their own
    model.output(*(model.op("NEG", model.input((size,))) for size in (3, 5, 16, 1001, 100_003)))
    monkeypatch.setattr(readback, "np", None)  # the plain copy is NumPy's
    check(model, "vulkan")


def test_a_jetsons_launches_read_only_memory_that_its_gpu_caches():
    calls = []

    class Jetson(StreamDevice):
        current = nullcontext

        def call(self, name, *arguments):
            calls.append((name, *arguments))
            return 0

        def build(self, source):
            return b""

    def add(lowering, source, result):
        with lowering.kernel() as k, k.grid(*result.shape) as (at,):
            k.write(result, at, k.load(source, at) + k.load(source, at + 512))

    device = Jetson(describe(GpuBackend.CUDA, "Orin", "CUDA 12.6", DeviceKind.INTEGRATED_GPU))
    plan = lower_kernels(device.target, Tensor("float32", (1536,)), Tensor("float32", (1024,)), add)
    device.load(link(plan, device.target, CompileOptions(zero_copy=True)), 1).release()
    allocated = {call[1]: call[0] for call in calls if call[0].endswith("Alloc")}
    assert allocated == {4 * 1536: "MemAlloc", 4 * 1024: "MemHostAlloc"}


@pytest.mark.parametrize(
    ("driver", "compiler", "capability", "message"),
    [
        (12080, 13, 86, r"CUDA 12\.8.+NVRTC 13.+update the driver, or install the \[cuda12\]"),
        (13000, 13, 61, r"too new for compute capability 6\.1: install the \[cuda12\]"),
        (13000, 12, 61, None),
        (12020, 12, 86, None),
    ],
)
def test_cudas_versions_must_match(request, monkeypatch, driver, compiler, capability, message):
    try:
        from delegate.backends import cuda
    except ImportError:
        unavailable(request, "it needs the [cuda] extra")
    answers = {"DriverGetVersion": driver, "DeviceGetCount": 1, "DeviceGetName": b"A GPU"}
    answers |= {"Version": (compiler, 9), "GetSupportedArchs": [75] if compiler > 12 else [50, 75]}

    def answer(name, *arguments):
        if name == "DeviceGetAttribute":
            return divmod(capability, 10)["MAJOR" not in arguments[0].name]
        return answers.get(name)

    for function in ("_call", "_compiler"):
        monkeypatch.setattr(cuda, function, answer)
    monkeypatch.setattr(get_backend("cuda"), "_found", None)
    if message is None:
        assert get_backend("cuda").available()
    else:
        with pytest.raises(BackendUnavailableError, match=message):
            get_backend("cuda").devices()


@pytest.fixture
def build_library(tmp_path):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")

    def build(name, source):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-o", path, "-", "-ldl"]
        subprocess.run(command, input=source, text=True, check=True)
        return path

    return build


VENDOR_LIBRARIES = {
    "libOpenCL.so": "int clFinish(int x) { return x + 1; }",
    "libOpenCL-pixel.so": """
        static int enabled;
        static int finish(int x) { return x + 1; }
        void enableOpenCL(void) { enabled = 1; }
        void* loadOpenCLPointer(const char* name) { return enabled ? finish : 0; }
    """,
}


@pytest.mark.parametrize("name", VENDOR_LIBRARIES)
def test_opencl_in_the_vendors_namespace(build_library, tmp_path, name):
    build_library(f"vendor/{name}", VENDOR_LIBRARIES[name])
    helper = f"""
        #include <dlfcn.h>
        #include <stdio.h>
        void* android_load_sphal_library(const char* name, int flags) {{
          char path[4096];
          snprintf(path, sizeof path, "%s/vendor/%s", "{tmp_path}", name);
          return dlopen(path, flags);
        }}
    """
    build_library("libvndksupport.so", helper)
    code = """
        from ctypes import c_int
        from delegate.backends.libraries import OPENCL, open_library
        print(open_library("UNSET", OPENCL, {"clFinish": (c_int, c_int)}).clFinish(41))
    """
    assert run_python(code, LD_LIBRARY_PATH=str(tmp_path)).stdout == "42\n"


def test_only_mesa_costs_a_forked_child_its_exit_handlers(backend, build_library):
    library = build_library(
        "libfarewell.so",
        """#include <stdlib.h>
        #include <unistd.h>
        static void say(void) { write(1, "bye\\n", 4); }
        void arrange(void) { atexit(say); }""",
    )
    done = run_python(f"""
        import ctypes, os, signal
        from tests.support import check, small_model
        from delegate.backends.worker import Worker
        ctypes.CDLL({str(library)!r}).arrange()
        Worker("another vendor's")
        driver = check(small_model(), {str(backend)!r}).device.driver
        if os.fork():
            assert os.wait()[1] == 0
            print("Mesa" in driver, flush=True)
        else:
            signal.alarm(60)
    """)
    assert done.stdout.split() in (["True", "bye"], ["bye", "False", "bye"])
