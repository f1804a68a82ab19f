"""OpenCL, through pyopencl or our stand-in for it."""

import logging
import threading
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from delegate.backends import mesa
from delegate.backends.base import (
    MAX_BINDINGS,
    MAX_BUFFER_BYTES,
    Device,
    KernelDevice,
    Program,
    describe,
)
from delegate.backends.opencl import abilities, old_pocl
from delegate.backends.opencl.driver import cl, driver_errors
from delegate.backends.opencl.program import OpenClProgram
from delegate.backends.quirks import quirks_of
from delegate.codegen.kernel import Kernel
from delegate.codegen.render.opencl import render_program
from delegate.errors import DeviceError
from delegate.gpu_backend import GpuBackend
from delegate.lowering.executable import Blob, Executable
from delegate.report import DeviceKind
from delegate.targets.target import IntegerProducts, Limits, Target, processor_schedule

log = logging.getLogger(__name__)

PRIVATE_BYTES = 1 << 16
# A driver may compile for an older processor than the one it describes, so its compiler is asked.
MACROS = ("__clang__", "__x86_64__", "__aarch64__", "__AVX2__", "__AVX512BW__")
PROBE = "__kernel void probe() {}\n" + "".join(
    f"#ifdef {macro}\n__kernel void has{macro}() {{}}\n#endif\n" for macro in MACROS
)

_build_lock = threading.RLock()  # the warnings filter is shared by all threads


def find_devices() -> list[Device]:
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise DeviceError(f"no OpenCL driver is installed ({error})") from error
    devices: list[Device] = []
    problems = []
    for platform in platforms:
        try:
            mesa.note_driver(platform.vendor)
            usable = [each for each in platform.get_devices() if each.compiler_available]
            devices += map(OpenClDevice, usable)
        except cl.Error as error:  # one broken driver must not hide the others
            problems.append(f"{platform.name}: {error}")
    if not devices:
        raise DeviceError(" ".join(["no OpenCL driver has a device", *problems]))
    return devices


class OpenClDevice(KernelDevice):
    def __init__(self, device: Any) -> None:
        self._device, self._on_cpu = device, bool(device.type & cl.device_type.CPU)
        driver = f"{device.platform.name} {device.driver_version}"
        self.shares_host_memory = bool(device.host_unified_memory)
        kind = DeviceKind.INTEGRATED_GPU if self.shares_host_memory else DeviceKind.DISCRETE_GPU
        if not device.type & cl.device_type.GPU:
            kind = DeviceKind.CPU if self._on_cpu else DeviceKind.OTHER
        super().__init__(describe(GpuBackend.OPENCL, device.name, driver, kind))
        self._versions = device.platform.version, device.version
        self.quirks = quirks_of(device.name, driver, *self._versions)
        # PoCL has a cache of its own, and takes seconds to produce a binary.
        self.keeps_binaries = device.platform.name != "Portable Computing Language"
        self.context: Any = None
        self._for_processor = False

    @property
    def identity(self) -> str:
        """Mali's driver version is just "3.0". Its release is in the other two versions."""
        return repr((self.info, self._versions))

    def start(self) -> None:
        with driver_errors():
            self.context = cl.Context([self._device])
            self.target = self._choose_target()

    def _choose_target(self) -> Target:
        device = self._device
        limits = Limits(
            bindings=MAX_BINDINGS,
            buffer_bytes=min(device.max_mem_alloc_size, MAX_BUFFER_BYTES),
            group_size=device.max_work_group_size,
            lanes=16,
            shared_bytes=device.local_mem_size,
        )
        if not self._on_cpu:
            target = abilities.gpu_target(self.info, limits, device.extensions)
            return replace(
                target, limits=abilities.confirmed(target.limits, self.context, self._build)
            )
        try:
            probe = self._build(PROBE)
        except cl.Error as error:
            if old_pocl.SYMPTOM not in str(error):
                raise
            old_pocl.name_processor(device.int_ptr)
            probe = self._build(PROBE)
        names = probe.kernel_names.split(";")
        clang, x86, arm, avx2, avx512 = (f"has{macro}" in names for macro in MACROS)
        self._for_processor = clang and (x86 or arm)
        lanes, registers = (16, 32) if avx512 else (8 if avx2 else 4, 32 if arm else 16)
        products = IntegerProducts.PMADDWD if clang and x86 else IntegerProducts.PLAIN
        limits = replace(
            limits,
            lanes=lanes,
            private_bytes=PRIVATE_BYTES,
            unaligned_loads=True,
            integer_products=products,
        )
        return Target(limits, processor_schedule(lanes, registers, device.max_compute_units))

    def generated_source(self, kernels: Sequence[Kernel]) -> tuple[list[str], list[int]]:
        source, functions = render_program(kernels, self._for_processor)
        return [source], functions

    def compile(self, kernels: Sequence[Kernel]) -> tuple[list[Blob], list[int]]:
        self.check_process()
        (source,), functions = self.generated_source(kernels)
        if not (self.keeps_binaries and kernels):
            return [source.encode(), b""], functions
        with driver_errors():
            return [source.encode(), bytes(self._build(source).binaries[0])], functions

    def load(self, executable: Executable, threads: int) -> Program:
        self.check_process()
        source, binary = map(bytes, executable.code)
        with driver_errors():
            if binary:
                try:
                    return OpenClProgram(self, executable, self._build(binary))
                except cl.Error as error:  # a driver may change and keep its versions
                    log.info("building from source, as the binary is refused: %s", str(error))
            built = self._build(source.decode()) if executable.steps else None
            program = OpenClProgram(self, executable, built)
            if binary and built:
                program.rebuilt_code = [source, bytes(built.binaries[0])]
            return program

    def _build(self, code: str | bytes) -> Any:
        content = (code,) if isinstance(code, str) else ([self._device], [code])
        options, device = ["-w"], self._device
        if isinstance(code, str):
            options += abilities.build_options(code, device.version, device.extensions)
        with _build_lock, warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            return cl.Program(self.context, *content).build(options, cache_dir=False)
