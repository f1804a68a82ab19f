"""The very files for Android, on other processors. They run on glibc, which is not Android's."""

import os
import pickle
import re
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from delegate.export.exporter import export
from delegate.export.linking import Toolchain
from delegate.export.platforms import PLATFORMS
from tests.export import models
from tests.export.building import requests_for
from tests.export.c_api import Raw
from tests.export.calls import CALLS, answers_of
from tests.support import ROOT, mismatch
from tools.targets import arm_cores, roots

pytestmark = pytest.mark.targets

NAMES = {"libc.so": "libc.so.6", "libm.so": "libm.so.6", "libdl.so": "libdl.so.2"}


@cache
def library_for(platform):
    contents, _ = export(requests_for(models.WHOLE), PLATFORMS[platform], False, True, backends=())
    return Toolchain(PLATFORMS[platform]).link(contents, "lib.so")


def link_androids_names(folder, libraries):
    folder.mkdir(parents=True)
    for name, real in NAMES.items():
        (folder / name).symlink_to(libraries / real)


def check(python, platform, level, host, tmp_path, capfd):
    (library := tmp_path / "lib.so").write_bytes(library_for(platform))
    sent, received = (Raw.of, Raw.array) if host == "alone" else (np.asarray, np.asarray)
    jobs = [(models.content_of(x), [[*map(sent, y)] for y in CALLS[x]]) for x in models.WHOLE]
    (file := tmp_path / "calls").write_bytes(pickle.dumps(jobs))
    command = *python, "-X", "faulthandler", "-m", "tests.export.worker", library, file, host
    assert not os.spawnvp(os.P_WAIT, command[0], list(map(str, command)))
    lines = re.findall(r"^delegate: (.*)", capfd.readouterr().err, re.MULTILINE)
    assert len(lines) == len(jobs) and all(x.endswith(f"CPU ({level})") for x in lines), lines
    for make, found in zip(models.WHOLE, pickle.loads(file.read_bytes()), strict=True):
        for got, want in zip(found, answers_of(make), strict=True):
            assert [*map(mismatch, map(received, got), want)] == [None] * len(want), make


@pytest.mark.parametrize(
    ("platform", "core", "level"),
    [
        ("android-arm64", "cortex-a53", "neon"),
        ("android-arm64", "cortex-a76", "dotprod"),
        ("android-arm64", "max,sve=off,sme=off,pauth=off", "i8mm"),
        ("linux-arm64", "cortex-a72", "neon"),
    ],
)
def test_arm64_cores_give_the_cpu_backends_answers(tmp_path, capfd, platform, core, level):
    system, libraries = tmp_path / "system", "usr/lib/aarch64-linux-gnu"
    link_androids_names(system / libraries, roots.root("python-arm") / libraries)
    (system / "lib").symlink_to(roots.root("python-arm") / "lib")
    # The stock kernels crash on this machine's cpuinfo. The library asks qemu, through getauxval.
    (system / "proc").symlink_to(arm_cores.CORES["a72"].system() / "proc")
    for host in ("alone", "stock"):
        check(roots.arm_python(system, core), platform, level, host, tmp_path, capfd)


@pytest.mark.parametrize(("core", "level"), [("Nehalem", "sse2"), ("Haswell", "avx2")])
def test_x86_cores_give_the_cpu_backends_answers(tmp_path, capfd, monkeypatch, core, level):
    monkeypatch.chdir(ROOT)
    link_androids_names(names := tmp_path / "names", Path("/usr/lib/x86_64-linux-gnu"))
    qemu = *roots.within("qemu", "bin/qemu-x86_64"), "-cpu", core, "-E", f"LD_LIBRARY_PATH={names}"
    check([*qemu, sys.executable], "android-x86_64", level, "alone", tmp_path, capfd)
