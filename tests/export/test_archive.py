"""The archive for Android, on glibc and a desktop JVM, which are no test of Android itself."""

import io
import shutil
import subprocess
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

from delegate.backends import libraries
from delegate.export import linking
from delegate.export.android_archive import JAVA, LIBRARY
from tests.conftest import unavailable
from tests.export import models
from tests.export.building import WARNINGS
from tests.export.models import content_of
from tests.export.test_targets import link_androids_names
from tests.support import ROOT, run_python

pytestmark = pytest.mark.usefixtures("library")  # for the machine that it insists on

AAR = "--target", "android", "--output", "model.aar"
THROUGH_JNI = """
    import os
    import numpy as np, pytest
    from tests.export import models
    from tests.export.jvm import JavaDelegate, Jvm
    from tests.support import assert_same, infer, load, noise

    folder = os.environ["FOLDER"]
    jvm = Jvm(
        f"-Djava.class.path={folder}/classes.jar:{folder}/app",
        f"-Djava.library.path={folder}/jni/x86_64",
        "-Xcheck:jni",
    )
    content, inputs = models.content_of(models.overflowing), [noise(64)]
    want = infer(load(content), inputs)

    def run(backend, *more):
        got = infer(load(content, JavaDelegate(jvm, backend, f"{folder}/é", *more)), inputs)
        return got, *jvm("close").splitlines()

    for backend in ("UNSET", "OPENCL", "OPENGL", "CPU", "AUTO"):
        got, ran_on, *report = run(backend)
        assert_same(got, want)
        assert ran_on == {"UNSET": "OPENCL", "AUTO": "CPU"}.get(backend, backend), report
        assert any("3 of 3 nodes on" in line for line in report)
    assert os.listdir(f"{folder}/é")
    assert np.array_equal(run("CPU", "in float16")[0][0], want[0].astype(np.float16))
    assert jvm("supported") == "false" and "IllegalStateException" in jvm("closed")
    assert "Google Play services" in jvm("play")

    os.environ["DELEGATE_OPENCL_LIBRARY"] = "/nonexistent"
    _, ran_on, first, *_ = run("UNSET")
    assert ran_on == "OPENGL" and first.startswith("not using opencl: /nonexistent")
    with pytest.raises((RuntimeError, ValueError), match="opencl backend is not available"):
        run("OPENCL")
    assert jvm("close").startswith("UNSET\\nthe opencl backend is not available")
    os.environ.update(DELEGATE_EGL_LIBRARY=os.environ["STAND_IN"], STAND_IN_OPENGL_NAME="Mali-G52")
    assert jvm("supported") == "true"
"""


@pytest.mark.slow
def test_its_classes_give_each_backend_through_jni(
    command, save, request, tmp_path, stand_in, monkeypatch
):
    if not shutil.which("javac"):
        unavailable(request, "this test needs a JDK")
    monkeypatch.setattr(linking, "C_FLAGS", [*linking.C_FLAGS, *WARNINGS])
    command("export", save(content_of(models.overflowing)), *AAR, "--fp16")
    archive = zipfile.ZipFile("model.aar")
    assert set(archive.namelist()) == {
        *("AndroidManifest.xml", "R.txt", "classes.jar", "proguard.txt"),
        *(f"jni/{abi}/{LIBRARY}" for abi in ("arm64-v8a", "x86_64")),
    }
    classes = zipfile.ZipFile(io.BytesIO(archive.read("classes.jar")))
    assert {Path(name).parent for name in classes.namelist()} == {Path("delegate/gpu")}
    assert {classes.read(name)[7] for name in classes.namelist()} == {52}  # Java 8's
    uses = ElementTree.fromstring(archive.read("AndroidManifest.xml")).iter("uses-native-library")
    vendors = {
        Path(x.removeprefix(libraries.SPHAL)).name for x in libraries.OPENCL if x.endswith(".so")
    }
    assert {tuple(each.attrib.values()) for each in uses} == {(x, "false") for x in vendors}

    archive.extractall()
    sources = ROOT / "tests/export/Probe.java", *(JAVA / "declarations").rglob("*.java")
    subprocess.run(["javac", "-cp", "classes.jar", "-d", "app", *sources], check=True)
    link_androids_names(tmp_path / "names", Path("/usr/lib/x86_64-linux-gnu"))
    monkeypatch.delenv("DELEGATE_BACKEND")
    settings = {"FOLDER": tmp_path, "LD_LIBRARY_PATH": tmp_path / "names", "STAND_IN": stand_in}
    done = run_python(THROUGH_JNI, **{name: str(value) for name, value in settings.items()})
    assert "WARNING in native method" not in done.stdout


def test_without_a_jdk_it_says_so(command, save, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("JAVA_HOME", raising=False)
    assert "needs a JDK" in command("export", save(content_of(models.sparse)), *AAR, code=3)


@pytest.mark.parametrize(
    "flags", [[*AAR, "--standalone"], [*AAR[:3], "lib.so"], ["--target", "android-arm64", *AAR[2:]]]
)
def test_an_archive_is_not_a_library(command, save, flags):
    assert "aar" in command("export", save(content_of(models.sparse)), *flags, code=2).lower()
