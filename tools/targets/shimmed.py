"""Runs our backends on Mesa's real drivers, over a kernel driver that does nothing.

Such a GPU computes no answers, but its compiler prints each shader's machine code.
"""

import hashlib
import os
import pickle
import select
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

from delegate.executable.format import serialise
from tools.targets import roots
from tools.targets.plans import Launch
from tools.targets.shimmed_worker import Opened

PATIENCE_SECONDS = 300
LISTINGS = {
    "BIFROST_MESA_DEBUG": "shaders,shaderdb",
    "IR3_SHADER_DEBUG": "cs",
    "V3D_DEBUG": "shaderdb,qpu",
    "AMD_DEBUG": "cs,asm,stats",
    "RADV_DEBUG": "cs,asm,shaderstats,nocache",
    "MESA_SHADER_CACHE_DISABLE": "true",
}


@dataclass(frozen=True)
class Shim:
    library: str
    vulkan_driver: str
    settings: Mapping[str, str]  # which say what GPU it is
    is_arm: bool = False

    def python(self) -> tuple[list[str], dict[str, str]]:
        """The command and the environment of a Python that sees this GPU, and no other."""
        name = "mesa-arm" if self.is_arm else "mesa-x86"
        system, library = roots.root(name), f"lib{self.library}_noop_drm_shim.so"
        environment = {
            **os.environ,
            **self.settings,
            "VK_DRIVER_FILES": f"{system}/usr/share/vulkan/icd.d/{self.vulkan_driver}_icd.json",
            "__EGL_VENDOR_LIBRARY_DIRS": f"{system}/usr/share/glvnd/egl_vendor.d",
            "XDG_RUNTIME_DIR": str(roots.FOLDER),
        }
        if self.is_arm:
            command = roots.arm_python(system, "cortex-a76", "-E", f"LD_PRELOAD={library}")
            return command, environment
        return roots.within(name, sys.executable, [library]), environment


class ShimmedGpu:
    """One backend on a shim, in a process of its own."""

    def __init__(self, worker: "subprocess.Popen[bytes]", printed: BinaryIO, backend: str) -> None:
        self._worker, self._printed, self._backend = worker, printed, backend
        self.opened: Opened = self._ask(backend)[0]
        self.target = self.opened.target

    def listing(self, launch: Launch) -> str:
        whole = launch.alone(self.target)
        digest = hashlib.sha256(str(self.opened.info).encode() + whole.code[0]).hexdigest()
        if not (kept := roots.FOLDER / "listings" / digest).exists():
            blank = [(place, bytes(4)) for place, _ in whole.constants]
            text = self._ask(b"".join(serialise(replace(whole, constants=blank))))[1]
            kept.parent.mkdir(exist_ok=True)
            kept.write_text(text)
        return kept.read_text()

    def _ask(self, request: object) -> tuple[Any, str]:
        """Returns the worker's answer, and what the driver printed meanwhile."""
        assert self._worker.stdin and self._worker.stdout
        start = self._printed.tell()
        pickle.dump(request, self._worker.stdin)
        self._worker.stdin.flush()
        ready, _, _ = select.select([self._worker.stdout], [], [], PATIENCE_SECONDS)
        answered = ready and self._worker.stdout.peek(1)  # type: ignore[attr-defined]
        self._printed.seek(start)
        text = self._printed.read().decode(errors="replace")
        if not answered:
            raise RuntimeError(f"the shimmed {self._backend} driver stopped: {text[-2000:]}")
        return pickle.load(self._worker.stdout), text


@contextmanager
def started(shim: Shim, backend: str) -> Iterator[ShimmedGpu]:
    command, environment = shim.python()
    with (
        tempfile.TemporaryFile() as printed,
        subprocess.Popen(
            [*command, "-m", "tools.targets.shimmed_worker"],
            cwd=roots.PROJECT,
            env=environment | LISTINGS,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=printed,
        ) as worker,
    ):
        try:
            yield ShimmedGpu(worker, printed, backend)
        finally:
            worker.kill()
