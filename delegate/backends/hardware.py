"""What the system shows of its GPUs and their drivers, with no driver loaded."""

import glob
import os
import re
import sys
from pathlib import Path

from delegate.gpu_backend import GpuBackend
from delegate.process import interrupts
from delegate.report import DeviceInfo

DEVICES = Path("/dev")
# On Linux, a driver reaches its GPU through one of these device nodes. WSL's is dxg.
NODES = {GpuBackend.CUDA: r"nvidia|nvgpu|nvhost|dxg", GpuBackend.ROCM: r"kfd|dxg"}
ANY_NODE = "|".join([*NODES.values(), r"dri/|accel/|mali|kgsl|pvr|galcore|.*gpu"])
FOLDERS = ("*", "dri/*", "accel/*")

# Installing or removing a driver changes one of these, or a folder of Python packages.
REGISTRIES = (
    *("/etc/ld.so.cache", "/etc/OpenCL/vendors", "/opt/rocm"),
    *(f"{x}/{y}" for x in ("/etc", "/usr/share") for y in ("vulkan/icd.d", "glvnd/egl_vendor.d")),
)
# The environment variables that choose a driver, or hide its devices.
VARIABLES = re.compile(
    r"(_*(EGL|NV|GLX)|OCL|OPENCL|PYOPENCL|POCL|RUSTICL|VK|WGPU|MESA|GALLIUM|LIBGL|DRI|CUDA|NVIDIA"
    r"|HIP|HSA|ROC[MR]|GPU|ZE|LD|DYLD)_|DELEGATE_\w+_LIBRARY"
)
VENDORS = (
    r"NVIDIA|GeForce|Quadro|Tesla|Tegra",
    r"AMD|Radeon|\bgfx\d",
    r"Intel",
    r"Mali|Immortalis",
    r"Adreno|\bFD\d{3}",
)


def device_names() -> list[str]:
    """The names of the system's device nodes."""
    return [name for each in FOLDERS for name in glob.glob(each, root_dir=DEVICES)]


def may_have_gpu(backend: GpuBackend, names: list[str]) -> bool:
    """Whether this backend might reach a GPU. It is false only if the system surely has none."""
    return _nodes(backend, names) != []


def driver_stamp(backend: GpuBackend) -> str:
    """Text that changes when the backend's devices may have, as after an upgrade or a reboot."""
    nodes = _nodes(backend, device_names()) or []
    packages = [each for each in sys.path if str(each).endswith("-packages")]
    files = [(x, _status(x)) for x in map(str, (*nodes, *REGISTRIES, *packages))]
    variables = sorted(pair for pair in os.environ.items() if VARIABLES.match(pair[0]))
    return repr((sys.executable, files, variables))


def may_be_same_gpu(one: DeviceInfo, other: DeviceInfo) -> bool:
    """Whether two APIs' devices may be one GPU. Their names agree on no more than the vendor."""
    first, second = ({x for x in VENDORS if re.search(x, each.name)} for each in (one, other))
    return not (first and second and first.isdisjoint(second))


def _nodes(backend: GpuBackend, names: list[str]) -> list[str] | None:
    """The backend's device nodes.

    It is None where they cannot be listed, as on Android, or are not how GPUs are reached.
    """
    if sys.platform != "linux" or not names:
        return None
    found = filter(re.compile(NODES.get(backend, ANY_NODE)).match, names)
    return sorted(str(DEVICES / name) for name in found)


def _status(path: str) -> tuple[int, bool] | None:
    with interrupts.suppress(OSError):
        return os.stat(path).st_ctime_ns, os.access(path, os.W_OK)
    return None
