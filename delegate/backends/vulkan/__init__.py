"""The Vulkan backend, which goes through wgpu.

wgpu aborts the process when its device is lost, so no submission may run into a watchdog.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from delegate.backends import mesa
from delegate.backends.base import Device, KernelDevice, Program, describe
from delegate.backends.vulkan.program import VulkanProgram
from delegate.backends.worker import Worker
from delegate.codegen.render.wgsl import MOST_HALF_VIEWS
from delegate.errors import DeviceError
from delegate.executable import Executable
from delegate.gpu_backend import GpuBackend
from delegate.process import interrupts
from delegate.progress import counted
from delegate.report import DeviceKind
from delegate.targets.gpu import target_of
from delegate.targets.quirks import quirks_of
from delegate.targets.target import MAX_BINDINGS, MAX_BUFFER_BYTES, GpuApi, IntegerProducts, Limits

MAPPABLE = "mappable-primary-buffers"
LARGEST_SUBGROUP = 128  # wgpu does not tell the size, so the family does
KINDS = {
    "DiscreteGPU": DeviceKind.DISCRETE_GPU,
    "IntegratedGPU": DeviceKind.INTEGRATED_GPU,
    "CPU": DeviceKind.CPU,
}


def find_devices() -> list[Device]:
    # Otherwise wgpu starts OpenGL too. It refuses if the user's program has started it already.
    with interrupts.suppress(RuntimeError):
        set_instance_extras(backends=["Primary"])
    adapters = wgpu.gpu.enumerate_adapters_sync()
    for adapter in adapters:
        mesa.note_driver(adapter.info["description"])
    if devices := [VulkanDevice(x) for x in adapters if x.info["backend_type"] == "Vulkan"]:
        return [*devices]
    raise DeviceError("no Vulkan driver has a device")


class VulkanDevice(KernelDevice):
    resizes = True

    def __init__(self, adapter: Any) -> None:
        info, offered = adapter.info, adapter.limits
        kind = KINDS.get(info["adapter_type"], DeviceKind.OTHER)
        driver = f"{info['vendor']} {info['description']}, wgpu {wgpu.__version__}"
        super().__init__(describe(GpuBackend.VULKAN, info["device"], driver, kind))
        self.quirks = quirks_of(info["device"], driver)
        sizes = offered["max-storage-buffer-binding-size"], offered["max-buffer-size"]
        bindings = offered["max-storage-buffers-per-shader-stage"]
        halves = (
            "shader-f16" in adapter.features and bindings >= Limits.bindings + 2 * MOST_HALF_VIEWS
        )
        limits = Limits(
            bindings=min(bindings - MOST_HALF_VIEWS * halves, MAX_BINDINGS),
            buffer_bytes=min(*sizes, MAX_BUFFER_BYTES),
            integer_products=IntegerProducts.SDOT,
            float16=halves or self.quirks.unpacks_float16,
            half_arithmetic=halves,
            subgroup=LARGEST_SUBGROUP * ("subgroup" in adapter.features),
        )
        self.target = target_of(self.info, GpuApi(GpuBackend.VULKAN), limits)
        self._adapter = adapter
        self.shares_host_memory = (
            kind is not DeviceKind.DISCRETE_GPU and MAPPABLE in adapter.features
        )
        self.gpu: Any = None

    def start(self) -> None:
        features = {"shader-f16", "subgroup"} & self._adapter.features
        features |= {MAPPABLE} if self.shares_host_memory else set()
        self.gpu = self._adapter.request_device_sync(required_features=features)  # and all limits
        self.worker = Worker("delegate-vulkan")  # Ctrl-C must not leave a buffer half mapped

    def call(self, job: Callable[[], None]) -> None:
        self.check_process()
        try:
            self.worker.call(job)
        except (wgpu.GPUError, RuntimeError) as error:
            raise DeviceError(str(error)) from error

    def load(self, executable: Executable, threads: int) -> Program:
        self.check_platform(executable)
        program = VulkanProgram(self, executable)
        with program.released_on_failure():
            self.call(lambda: program.allocate(executable))
            one_of_each = {step.function: step for step in executable.steps}
            for step in counted(one_of_each.values(), "compiling shader"):  # singly, to heed Ctrl-C
                self.call(partial(program.add_pipeline, executable, step))
            self.call(lambda: program.take_steps(executable))
        return program
