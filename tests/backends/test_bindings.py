"""The ctypes stand-ins for pyopencl and moderngl. The emulator tests also run without those."""

import ctypes.util

import pytest

from delegate.backends import libraries
from tests.conftest import devices_of, unavailable
from tests.support import run_python

CHECKS = """
    import sys
    sys.modules.update(pyopencl=None, moderngl=None)
    from delegate import get_backend
    from delegate.modelbuilder.mobilenet import build_mobilenet
    from tests.ops.cases import case, check_cases, x
    from tests.support import check, small_model
    from tools import faults
    check(build_mobilenet(), "{0}")
    check_cases([case("CONCATENATION", x(3, 2), x(3, 2), x(3, 2))], "{0}")  # it takes arguments
    get_backend("{0}").all_devices()[0].keeps_binaries = True
    check(small_model(), "{0}")
    for step in faults.STEPS:
        faults.check_step("{0}", step)
"""


@pytest.mark.slow
def test_opencl_without_pyopencl(request):
    devices_of(request, "opencl")
    if not ctypes.util.find_library("OpenCL"):
        unavailable(request, "it needs the system's OpenCL loader")
    run_python(CHECKS.format("opencl"))


@pytest.mark.slow
@pytest.mark.parametrize("version", ["4.5", "3.1"], ids=["desktop", "ES"])
def test_opengl_without_moderngl(request, version):
    devices_of(request, "opengl")
    run_python(CHECKS.format("opengl"), MESA_GL_VERSION_OVERRIDE=version)


@pytest.mark.parametrize(
    "name", ["OpenCL.dll", "/System/Library/Frameworks/OpenCL.framework/OpenCL", "libOpenCL.so.1"]
)
def test_opencl_is_found_under_each_systems_name(monkeypatch, name):
    loader = object()

    def load(path):
        if path != name:
            raise OSError(f"{path} was not found")
        return loader

    monkeypatch.setattr(libraries.ctypes, "CDLL", load)
    assert libraries.open_library("NO_SUCH_VARIABLE", libraries.OPENCL, {}) is loader


@pytest.mark.parametrize(("api", "library"), [("opencl", "OPENCL"), ("opengl", "EGL")])
def test_a_named_library_is_the_only_one_tried(api, library):
    code = f"""
        import delegate
        try:
            delegate.get_backend("{api}").devices()
        except delegate.BackendUnavailableError as error:
            print(error)
    """
    message = run_python(code, **{f"DELEGATE_{library}_LIBRARY": "/no/driver.so"}).stdout
    assert "/no/driver.so" in message and f"DELEGATE_{library}_LIBRARY" in message
