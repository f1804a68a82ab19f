"""The OpenCL backend, which goes through pyopencl or our stand-in for it."""

import logging
import re
import threading
import warnings
from dataclasses import replace
from typing import Any

from delegate.backends import mesa
from delegate.backends.base import Device, KernelDevice, Program, describe
from delegate.backends.opencl import abilities
from delegate.backends.opencl.driver import cl, driver_errors
from delegate.backends.opencl.program import OpenClProgram
from delegate.errors import DeviceError
from delegate.executable import Executable
from delegate.gpu_backend import GpuBackend
from delegate.report import DeviceKind
from delegate.targets.quirks import quirks_of
from delegate.targets.target import (
    MAX_BINDINGS,
    MAX_BUFFER_BYTES,
    Limits,
    Target,
)

log = logging.getLogger(__name__)

POCL = "Portable Computing Language"
UNKNOWN_PROCESSOR = "unknown target CPU"  # in the build log of a PoCL that is too old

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
            _check_pocl(platform, usable)
            devices += map(OpenClDevice, usable)
        except (cl.Error, DeviceError) as error:  # one broken driver must not hide the others
            problems.append(f"{platform.name}: {error}")
    if not devices:
        raise DeviceError("; ".join(["no OpenCL driver has a device", *problems]))
    return devices


def _check_pocl(platform: Any, devices: list[Any]) -> None:
    """Raises for a PoCL that rejects every program, as those before 3.1 do on a newer processor."""
    if not (devices and re.search(r"(?i)\bPoCL ([012]\.|3\.0\b)", platform.version)):
        return
    try:
        cl.Program(cl.Context(devices[:1]), "__kernel void trial() {}").build([], cache_dir=False)
    except cl.Error as error:
        if UNKNOWN_PROCESSOR not in str(error):
            raise
        raise DeviceError(
            f"version {devices[0].driver_version} is too old for this processor, which needs 3.1 "
            "or later. If it came from pip, pip uninstall pocl-binary-distribution"
        ) from error


class OpenClDevice(KernelDevice):
    resizes = True

    def __init__(self, device: Any) -> None:
        self._device = device
        driver = f"{device.platform.name} {device.driver_version}"
        self.shares_host_memory = bool(device.host_unified_memory)
        kind = DeviceKind.INTEGRATED_GPU if self.shares_host_memory else DeviceKind.DISCRETE_GPU
        if not device.type & cl.device_type.GPU:
            kind = DeviceKind.CPU if device.type & cl.device_type.CPU else DeviceKind.OTHER
        super().__init__(describe(GpuBackend.OPENCL, device.name, driver, kind))
        self._versions = device.platform.version, device.version
        self.quirks = quirks_of(device.name, driver, *self._versions)
        # PoCL has a cache of its own, and takes seconds to produce a binary.
        self.keeps_binaries = device.platform.name != POCL
        self.context: Any = None

    @property
    def identity(self) -> str:
        """Covers all three versions, as Mali's driver version is just "3.0" in every release."""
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
            shared_bytes=device.local_mem_size,
        )
        target = abilities.listed_target(self.info, limits, device.extensions)
        return replace(target, limits=abilities.confirmed(target.limits, self.context, self._build))

    def load(self, executable: Executable, threads: int) -> Program:
        self.check_process()
        self.check_platform(executable)
        with driver_errors():
            if executable.driver_binary:
                try:
                    built = self._build(bytes(executable.driver_binary))
                    return OpenClProgram(self, executable, built)
                except cl.Error as error:  # a driver may change and keep its versions
                    log.info("building from source, as the binary is refused: %s", str(error))
            built = self._build(bytes(executable.code[0]).decode()) if executable.steps else None
            program = OpenClProgram(self, executable, built)
            if built and self.keeps_binaries:
                program.driver_binary = bytes(built.binaries[0])
            return program

    def _build(self, code: str | bytes) -> Any:
        content = (code,) if isinstance(code, str) else ([self._device], [code])
        options, device = ["-w"], self._device
        if isinstance(code, str):
            options += abilities.build_options(code, device.version, device.extensions)
        with _build_lock, warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            return cl.Program(self.context, *content).build(options, cache_dir=False)
