import fcntl
import os
import platform
import shutil
import subprocess
import sys

import pytest

from tests.cli.conftest import command, save, wrong_depthwise  # noqa: F401
from tests.conftest import unavailable
from tests.support import ROOT


@pytest.fixture(scope="session")
def library(request, tmp_path_factory):
    """Gives the path of one of building.py's libraries, which all the workers build only once."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("gcc"):
        unavailable(request, "these tests need gcc, on x86-64 Linux")
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if hasattr(request.config, "workerinput") else base
    folder = request.config.getoption("libraries") or shared
    environment = _without_sanitizers()

    def built(kind):
        with (folder / f"{kind}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (path := folder / f"lib{kind}.so").exists():
                arguments = (
                    "tests.export.building",
                    kind,
                    path,
                    request.config.getoption("sanitize"),
                )
                subprocess.run(
                    [sys.executable, "-m", *arguments], cwd=ROOT, env=environment, check=True
                )
        return path

    return built


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """The path of stand_in.c's library. What it does not define is found in the real ones."""
    path, source = tmp_path_factory.mktemp("drivers") / "lib.so", ROOT / "tests/export/stand_in.c"
    real = "-Wl,--no-as-needed", "-l:libOpenCL.so.1", "-l:libEGL.so.1"
    words = "gcc", "-shared", "-fPIC", "-Wall", "-Werror", source, *real, "-o", path
    subprocess.run(words, env=_without_sanitizers(), check=True)
    return path


def _without_sanitizers():
    return {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
