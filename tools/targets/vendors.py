"""NVIDIA's and Intel's own compilers, which need no driver. Their devices are described by hand."""

import re
import tempfile
from dataclasses import replace
from pathlib import Path

from delegate import DeviceKind, GpuBackend
from delegate.backends import streams
from delegate.backends.base import describe
from delegate.backends.opencl.abilities import build_options, listed_target
from delegate.targets.gpu import family_of, gpu_target
from delegate.targets.target import MAX_BINDINGS, MAX_BUFFER_BYTES, GpuApi, Limits
from tools.targets import roots
from tools.targets.plans import Launch


class Orin:
    CAPABILITY = 87

    def __init__(self) -> None:
        offered = replace(streams.LIMITS, half_arithmetic=True)
        self.target = gpu_target(GpuApi(GpuBackend.CUDA), family_of("NVIDIA Orin"), offered)

    def listing(self, launch: Launch) -> str:
        from delegate.backends import cuda

        disassembler = next(roots.root("nvdisasm").rglob("nvdisasm"))
        with tempfile.NamedTemporaryFile() as file:
            file.write(cuda.build(launch.source(self.target), self.CAPABILITY))
            file.flush()
            return roots.output_of(disassembler, "--print-code", file.name)


class IrisXe:
    DEVICE, EXTENSIONS = "tgllp", "cl_khr_fp16 cl_khr_integer_dot_product"

    def __init__(self) -> None:
        name, kind = "Intel(R) Iris(R) Xe Graphics", DeviceKind.INTEGRATED_GPU
        limits = Limits(MAX_BINDINGS, MAX_BUFFER_BYTES, 512, shared_bytes=1 << 16)
        info = describe(GpuBackend.OPENCL, name, "OpenCL", kind)
        self.target = listed_target(info, limits, self.EXTENSIONS)

    def listing(self, launch: Launch) -> str:
        ocloc = roots.within("intel", next(roots.root("intel").glob("usr/bin/ocloc-*")))
        source = launch.source(self.target)
        options = "-options", " ".join(["-w", *build_options(source, "OpenCL 3", self.EXTENSIONS)])
        with tempfile.TemporaryDirectory() as name:
            folder, device = Path(name), ("-device", self.DEVICE)
            (folder / "k.cl").write_text(source)
            roots.output_of(*ocloc, "compile", "-file", "k.cl", *device, *options, cwd=folder)
            binary = next(folder.glob("*.bin"))
            roots.output_of(*ocloc, "disasm", "-file", binary, *device, "-dump", "d", cwd=folder)
            described = (folder / "d/.ze_info").read_text().partition("kernels_misc_info")[0]
            code = (folder / "d/.text.kernel0.asm").read_text()
        return described + re.sub(r"//.*", "", code)
