"""An exported library's OpenCL and OpenGL ES, on software drivers behind stand_in.c."""

import ctypes
import gc
import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from delegate import GpuBackend
from delegate.backends import hardware
from delegate.measuring.interpreters import stock_module
from tests.conftest import devices_of
from tests.export import models
from tests.export.c_api import CApi, Interpreter
from tests.export.calls import CALLS, answers_of, ask, name_of
from tests.export.models import content_of
from tests.support import assert_same, infer, load, mismatch, noise, run_python

pytestmark = pytest.mark.slow
each_api = pytest.mark.parametrize("api", ["opencl", "opengl"])
VARIABLES = {"opencl": "DELEGATE_OPENCL_LIBRARY", "opengl": "DELEGATE_EGL_LIBRARY"}
MODEL = models.pointwise


class Drivers:
    def __init__(self, monkeypatch, stand_in, log):
        self._set, self._log = monkeypatch.setenv, log
        self._set("STAND_IN_LOG", str(log))
        self._set("MESA_SHADER_CACHE_DIR", str(log.parent))  # without one it gives no binaries
        for variable in VARIABLES.values():
            self._set(variable, str(stand_in))

    def change(self, api, faults="", name=None):
        self._set(f"STAND_IN_{api.upper()}", faults)
        if faults == "missing":
            self._set(VARIABLES[api], "/nonexistent")
        if name:
            self._set(f"STAND_IN_{api.upper()}_NAME", name)

    def take_log(self):
        text = self._log.read_text() if self._log.exists() else ""
        self._log.write_text("")
        return text


@pytest.fixture(autouse=True)
def drivers(request, monkeypatch, stand_in, tmp_path):
    for api in VARIABLES:
        devices_of(request, api)
    return Drivers(monkeypatch, stand_in, tmp_path / "log")


@pytest.fixture
def plugin(library):
    def made(kind="gpus", **options):
        return stock_module().load_delegate(str(library(kind)), options)

    return made


@pytest.fixture
def lines(capfd):
    return lambda: re.findall(r"^delegate: (.*)", capfd.readouterr().err, re.MULTILINE)


def check(gpu, make=MODEL):
    assert_same(ask(load(content_of(make), gpu), CALLS[make][0]), answers_of(make)[0])


def backend_in(said):
    (line,) = (each for each in said if " nodes on " in each)
    return "cpu" if "x86_64 CPU" in line else re.search(r"\((open..)[:,]", line)[1]


@each_api
@pytest.mark.parametrize("make", models.ON_GPUS, ids=name_of)
def test_it_gives_the_cpu_backends_answers(plugin, lines, api, make):
    subject = load(content_of(make), plugin(backend=api))
    # A GPU does not round a dynamic-range layer's inputs, and nor do its weights as floats.
    wanted = answers_of(make, dynamic_quantization_allowed=False)
    for inputs, want in zip(CALLS[make], wanted, strict=True):
        got = ask(subject, inputs)
        assert [mismatch(x, y, x.dtype == np.int8) for x, y in zip(got, want, strict=True)] == [
            None
        ] * len(want)
    assert backend_in(lines()) == api


CAUSES = {
    "missing": "/nonexistent was not found",
    "compile": "while compiling",
    "launch": "Open.L error",
    "wrong": "times as far from the CPU's as rounding explains",
}


@pytest.mark.parametrize("fault", CAUSES)
def test_unset_goes_from_opencl_to_opengl_to_the_cpu(plugin, drivers, lines, fault):
    for api, name in (("opencl", "GPU one"), ("opengl", "GPU two")):
        drivers.change(api, name=name)
    for count, backend in enumerate(["opencl", "opengl", "cpu"]):
        check(plugin())
        *attempts, _ = said = lines()
        assert backend_in(said) == backend and len(attempts) == count
        for api, attempt in zip(VARIABLES, attempts, strict=False):
            assert re.match(f"not using {api}.*{CAUSES[fault]}", attempt)
        if backend != "cpu":
            drivers.change(backend, fault)


@each_api
@pytest.mark.parametrize("fault", CAUSES)
def test_a_forced_backend_never_falls_back(plugin, drivers, lines, api, fault):
    drivers.change(api, fault)
    with pytest.raises((RuntimeError, ValueError), match=f"{api}.*{CAUSES[fault]}"):
        check(plugin(backend=api))
    assert not lines()


@each_api
@pytest.mark.parametrize("make", [models.quantized, models.ranked, models.long_loop], ids=name_of)
def test_a_wrong_driver_is_caught_in_any_kind_of_model(plugin, drivers, api, make):
    """The last has a loop that no made-up input suits, so its first call is what is compared."""
    drivers.change(api, "wrong")
    with pytest.raises(RuntimeError, match=CAUSES["wrong"]):
        check(plugin(backend=api), make)


def test_hardware_comes_before_a_software_driver(plugin, drivers, lines):
    check(plugin())
    line, warning = lines()
    assert "slower than no delegate" in warning and backend_in([line]) == "opencl"
    drivers.change("opengl", name="V3D 7.1.7.0")
    check(plugin())
    assert backend_in(said := lines()) == "opengl" and "a faster device comes first" in said[0]
    load(content_of(models.heavy), plugin(backend="auto"))
    assert backend_in(said := lines()) == "cpu" and sum("AUTO never" in x for x in said) == 2


def test_auto_takes_the_fastest_device_that_is_right(plugin, drivers, lines):
    drivers.change("opengl", "slow", "GPU two")
    for faults, backend in [("slow", "cpu"), ("instant wrong", "cpu"), ("instant", "opencl")]:
        drivers.change("opencl", faults, "GPU one")
        load(content_of(models.heavy), plugin(backend="auto"))
        assert backend_in(said := lines()) == backend
        assert any(
            re.match("not using opengl on GPU two: it took .* times as long", x) for x in said
        )
    drivers.take_log()
    check(plugin(backend="auto"), models.sparse)
    assert "too small to pay for a launch" in lines()[0] and not drivers.take_log()


def test_the_environment_and_the_device_option_choose_too(plugin, drivers, lines, monkeypatch):
    drivers.change("opengl", name="Mali-G610")
    drivers.change("opencl", name="GPU one")
    check(plugin(device=" mali "))
    assert backend_in(lines()) == "opengl"
    with pytest.raises(ValueError, match="no device matches 'Adreno'"):
        plugin(device="Adreno")
    monkeypatch.setenv("DELEGATE_BACKEND", "cpu")
    lines()
    for options, backend in (({}, "cpu"), ({"backend": "gl"}, "opengl")):
        check(plugin(**options))
        assert backend_in(lines()) == backend


@each_api
def test_a_devices_name_chooses_its_kernels(plugin, drivers, api):
    sources = []
    for name in ("Mali-G610", "Immortalis-G715", "Adreno (TM) 740", "PowerVR Rogue"):
        drivers.change(api, name=name)
        check(plugin(backend=api))
        sources.append(drivers.take_log())
    mali, its_kin, adreno, other = (
        " ".join(re.sub("flush|readonly", "", x).split()) for x in sources
    )
    assert mali == its_kin != adreno != other
    if api == "opengl":
        assert "readonly" not in sources[0] and "readonly" in sources[2]
        assert "flush" not in sources[0] and "flush" in sources[2]


def test_dot_products_are_used_if_the_family_and_the_driver_have_them(plugin, drivers):
    for faults, name, has_dots in [
        ("dot", "Mali-G76", 1),
        ("", "Mali-G76", 0),
        ("dot", "Mali-G72", 0),
    ]:
        drivers.change("opencl", faults, name)
        load(content_of(models.quantized), plugin(backend="opencl"))
        log = drivers.take_log()
        assert ("DOT4_S8(v" in log, "-DARM_DOT" in log) == (has_dots, has_dots)


@each_api
def test_programs_and_verdicts_are_kept_and_damage_costs_only_time(plugin, drivers, tmp_path, api):
    folder, marks = tmp_path / "new é/folder", {"opencl": "__kernel", "opengl": "#version"}

    def compiles():
        check(plugin(backend=api, serialization_dir=folder))
        return marks[api] in drivers.take_log()

    drivers.change(api, "binaries")
    assert compiles() and not compiles()
    files = sorted(folder.iterdir())
    for damage in (lambda x: x[:-9], lambda x: x[:3] + bytes([x[3] ^ 1]) + x[4:], lambda x: b""):
        for file in files:
            file.write_bytes(damage(file.read_bytes()))
        assert compiles() and not compiles()
    drivers.change(api, "binaries wrong")
    load(
        content_of(MODEL), plugin(backend=api, serialization_dir=folder)
    )  # it is not checked again
    drivers.change(api, "binaries wrong", "Another GPU")
    with pytest.raises(RuntimeError, match=CAUSES["wrong"]):
        compiles()
    assert len(files) == 2 and sorted(folder.iterdir()) == files
    drivers.change(api, "binaries")
    check(plugin(backend=api, serialization_dir=files[0]))  # which cannot be a folder


def test_a_gpu_that_fails_on_its_first_call_is_given_up_and_later_is_an_error(
    plugin, drivers, lines
):
    first, second = (load(content_of(MODEL), plugin()) for _ in range(2))
    infer(second, CALLS[MODEL][0])
    lines()
    drivers.change("opencl", "launch")
    assert_same(infer(first, CALLS[MODEL][0]), answers_of(MODEL)[0])
    assert backend_in(lines()) == "opengl"
    with pytest.raises(RuntimeError, match="OpenCL error -5"):
        infer(second, CALLS[MODEL][0])


@each_api
def test_an_overflow_of_float16_is_answered_in_float32(plugin, lines, api):
    content, x = content_of(models.overflowing), noise(64)
    (exact,) = infer(stock := load(content), [x])
    (rounded,) = infer(subject := load(content, plugin("float16", backend=api)), [x])
    assert np.allclose(rounded, exact, 2**-10) and not np.array_equal(rounded, exact)
    assert_same(infer(subject, [x * 100]), infer(stock, [x * 100]))
    assert backend_in(said := lines()) == api and "float16 fell short" in said[-1]


@each_api
def test_a_run_time_error_has_its_text_and_the_next_call_works(plugin, api):
    subject = load(content_of(make := models.embedding), plugin(backend=api))
    with pytest.raises(RuntimeError, match=r"node \d+ \(GATHER\)"):
        infer(subject, [np.int64([1, 2**40, 2])])
    assert_same(infer(subject, CALLS[make][0]), answers_of(make)[0])


@each_api
def test_any_thread_may_call_and_ours_ends_with_the_delegate(plugin, api):
    answers_of(MODEL), check(plugin(backend=api))  # the driver starts its own threads
    gc.collect()
    before, gpu = len(os.listdir("/proc/self/task")), plugin(backend=api)
    subjects = [load(content_of(MODEL), gpu) for _ in range(3)]
    with ThreadPoolExecutor(len(subjects)) as pool:
        for _ in range(5):
            for got in pool.map(lambda each: infer(each, CALLS[MODEL][0]), subjects):
                assert_same(got, answers_of(MODEL)[0])
    del gpu, subjects
    gc.collect()
    assert any(len(os.listdir("/proc/self/task")) <= before for _ in range(10_000))


def test_the_apps_own_context_is_left_as_it_was_and_a_child_gets_an_error(library, tmp_path):
    (tmp_path / "model").write_bytes(content_of(MODEL))
    run_python(f"""
        import ctypes, gc, os
        from delegate.backends.opengl import egl
        from delegate.measuring import interpreters

        own = egl.Context(next(egl.displays())[0])
        current = ctypes.CDLL("libEGL.so.1").eglGetCurrentContext
        current.restype = ctypes.c_void_p
        path = {str(library("gpus"))!r}
        gpu = interpreters.stock_module().load_delegate(path, dict(backend="gl"))
        subject = interpreters.load(open({str(tmp_path / "model")!r}, "rb").read(), delegates=[gpu])
        subject.invoke()
        assert current() == own._handle
        if not (child := os.fork()):
            try:
                subject.invoke()
            except RuntimeError as error:
                del subject, gpu
                os._exit("after fork()" not in str(error))
            os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        del subject, gpu
        gc.collect()
        assert current() == own._handle
        assert egl.function("glGetString", ctypes.c_char_p, ctypes.c_uint)(0x1F01)
    """)


@pytest.mark.parametrize(("asked", "unused"), [("unset", "libEGL"), ("auto", "libOpenCL")])
def test_with_no_gpu_it_loads_no_driver_that_it_will_not_use(library, monkeypatch, asked, unused):
    if hardware.may_have_gpu(GpuBackend.OPENCL, hardware.device_names()):
        pytest.skip("this machine has a GPU")
    for variable in VARIABLES.values():
        monkeypatch.delenv(variable)
    run_python(f"""
        from delegate.measuring import interpreters
        from tests.export import models

        path = {str(library("gpus"))!r}
        gpu = interpreters.stock_module().load_delegate(path, dict(backend={asked!r}))
        interpreters.load(models.content_of(models.pointwise), delegates=[gpu]).invoke()
        assert {unused!r} not in open("/proc/self/maps").read()
    """)


def test_a_standalone_library_takes_a_gpu_only_if_a_delegate_is_added(library, lines):
    api, make = CApi(library("float16")), models.overflowing
    gpu = api.GpuDelegateV2Create(None)
    for delegate, backend in ((None, "cpu"), (gpu, "opencl")):
        with Interpreter(api, content_of(make), delegate=delegate) as subject:
            subject.ask(CALLS[make][0])
        assert backend_in(lines()) == backend
    api.GpuDelegateV2Delete(gpu)


@each_api
def test_any_allocation_may_fail_and_none_is_lost(library, plugin, api):
    probes, make = ctypes.CDLL(str(library("gpus"))), models.plain_outputs
    answers_of(make), gc.collect()
    before, failures = probes.live_allocations(), 0
    for count in range(10_000):
        probes.fail_after(ctypes.c_long(count))
        try:
            check(plugin(backend=api), make)
        except (RuntimeError, ValueError):
            failures += 1
        if not probes.fail_after(ctypes.c_long(-1)):
            break
    gc.collect()
    assert failures > 10 and probes.live_allocations() == before
