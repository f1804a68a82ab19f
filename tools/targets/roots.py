"""Unpacks the drivers, compilers and emulator into a folder, on first need. It installs nothing."""

import fcntl
import logging
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from delegate.errors import BackendUnavailableError

log = logging.getLogger("delegate.tools")

PROJECT = Path(__file__).parents[2]
FOLDER = PROJECT / "build" / "targets"
MESA = "mesa-drm-shim,mesa-vulkan-drivers,libvulkan1,libegl1,libegl-mesa0,libgl1,libgles2"
DEBIAN = {  # the release, the architecture and the packages
    "mesa-x86": ("sid", "amd64", MESA),
    "mesa-arm": ("sid", "arm64", MESA),  # only this build has Mali's and V3D's shims
    "intel": ("sid", "amd64", "intel-ocloc,intel-opencl-icd"),
    "llvm": ("sid", "amd64", "llvm-21"),
    "python-arm": ("bookworm", "arm64", "python3,libstdc++6"),
    "qemu": ("bookworm", "amd64", "qemu-user"),  # later ones are static, and take no plugin
}
ARM_WHEELS = (
    "--python-version=3.11",
    *(f"--platform=manylinux_2_{x}_aarch64" for x in range(17, 37)),
)
WHEELS = {
    "site-arm": (*ARM_WHEELS, "ai-edge-litert", "llvmlite", "platformdirs", "wgpu"),
    "nvdisasm": ("nvidia-cuda-nvdisasm",),
}


def output_of(*command: object, given: str | None = None, **settings: object) -> str:
    done = subprocess.run(  # type: ignore[call-overload]
        list(map(str, command)), input=given, capture_output=True, text=True, **settings
    )
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {(done.stdout + done.stderr)[-2000:]}")
    return done.stdout


def made(name: str, make: Callable[[Path], object]) -> Path:
    """A file or a folder that is made only once, and is whole if it is there."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # another process may be making it
        if not (path := FOLDER / name).exists():
            log.info("setting up %s", name)
            with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
                make(Path(scratch, name))
                Path(scratch, name).rename(path)
    return path


def root(name: str) -> Path:
    return made(name, _unpack_debian if name in DEBIAN else _unpack_wheels)


def _unpack_debian(folder: Path) -> None:
    if not shutil.which("mmdebstrap"):
        raise BackendUnavailableError("this needs Debian, and: apt install mmdebstrap gcc")
    release, architecture, packages = DEBIAN[folder.name]
    archive = folder.with_suffix(".tar")
    output_of(
        *("mmdebstrap", "--variant=extract", "--skip=check/qemu", f"--include={packages}"),
        '--aptopt=Acquire::Check-Valid-Until "false"',  # a mirror may be a snapshot of sid
        *(f"--architectures={architecture}", release, archive),
    )
    (folder / "usr/lib").mkdir(parents=True)
    (folder / "lib").symlink_to("usr/lib")
    options = "--no-same-owner", "--keep-directory-symlink", "--exclude=./dev"
    output_of("tar", "-xf", archive, *options, "-C", folder)


def _unpack_wheels(folder: Path) -> None:
    pip = sys.executable, "-m", "pip", "install", "--only-binary=:all:"
    output_of(*pip, "--target", folder, *WHEELS[folder.name])


def within(name: str, program: str | Path, preload: Sequence[str] = ()) -> list[str]:
    """The command for an x86 program that takes its libraries, and its C library, from a root."""
    usr = root(name) / "usr"
    libraries = usr / "lib/x86_64-linux-gnu"
    path = f"{libraries}:{libraries}/intel-opencl:{usr}/lib:/usr/lib/x86_64-linux-gnu"
    command = [libraries / "ld-linux-x86-64.so.2", "--library-path", path]
    command += [part for each in preload for part in ("--preload", libraries / each)]
    return [*map(str, command), str(usr / program)]


def arm_python(system: Path, core: str, *options: str) -> list[str]:
    """The command for an arm64 Python under qemu, which looks for files in `system` first."""
    python, libraries = root("python-arm") / "usr", "lib/aarch64-linux-gnu"
    environment = {
        "LD_LIBRARY_PATH": f"{system}/usr/{libraries}:{python}/{libraries}",
        "PYTHONHOME": python,
        "PYTHONPATH": f"{PROJECT}:{root('site-arm')}",
        "OPENBLAS_NUM_THREADS": 1,
    }
    return [
        *within("qemu", "bin/qemu-aarch64"),
        *("-cpu", core, "-L", str(system), *options),
        *(part for name, value in environment.items() for part in ("-E", f"{name}={value}")),
        str(python / "bin/python3.11"),
    ]
