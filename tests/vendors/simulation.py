"""Runs the CUDA and ROCm backends with no GPU.

Each program goes through the vendor's real compiler. What runs is the same C++ built for the
processor, behind a stand-in for the driver.
"""

import ctypes
import hashlib
import re
import subprocess
from importlib import metadata
from pathlib import Path

from delegate.backends import cuda, rocm

HERE = Path(__file__).parent
LIBRARY = ["g++", "-std=c++17", "-shared", "-fPIC", "-pthread", "-w"]
# A GPU faults on a misaligned vector, and so must this.
KERNEL = ["-fwrapv", "-fsanitize=alignment", "-fno-sanitize-recover"]


def _compile(*arguments):
    done = subprocess.run([*LIBRARY, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def install(folder, hip_headers):
    """Lasts for the process, and must come before either backend is first used."""
    header = next(x for x in metadata.files("nvidia-cuda-runtime") if x.name == "cuda.h").locate()
    libcuda, libhip = folder / "libcuda.so.1", folder / "libsimulatedhip.so"
    _compile(HERE / "driver.cpp", f"-I{header.parent}", "-Wl,-soname,libcuda.so.1", "-o", libcuda)
    _compile(HERE / "driver.cpp", f"-I{hip_headers}", "-D__HIP_PLATFORM_AMD__", "-o", libhip)
    _compile(*KERNEL, "-x", "c++-header", HERE / "host.h", "-c", "-o", folder / "host.h.gch")
    ctypes.CDLL(str(libcuda))
    hip, find_library = ctypes.CDLL(str(libhip)), rocm._library
    rocm._library = lambda name: hip if name == "amdhip64" else find_library(name)
    for module in (cuda, rocm):
        module.build = _also_for_the_host(module.build, folder)


def _also_for_the_host(build, folder):
    def build_both(source, architecture):
        assert build(source, architecture).startswith(b"\x7fELF")
        library = folder / (hashlib.sha256(source.encode()).hexdigest() + ".so")
        if not library.exists():
            kernels = re.findall(r"^(kernel\d+)\((.*?)^}", source, re.M | re.S)
            waits = re.compile("__syncthreads|EXCHANGE")
            binds = [f"BIND({name}, {int(bool(waits.search(body)))})" for name, body in kernels]
            library.with_suffix(".cpp").write_text("\n".join(['#include "host.h"', source, *binds]))
            _compile(*KERNEL, library.with_suffix(".cpp"), "-o", library)
        return bytes(library)

    return build_both
