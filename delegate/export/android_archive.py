"""Packs libraries and their Java into an AAR, which an Android app adds with one line of Gradle."""

import io
import os
import shutil
import subprocess
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path

from delegate.errors import BackendUnavailableError

JAVA = Path(__file__).with_name("java")
LIBRARY = "libdelegate_gpu.so"  # as Natives.java loads it
ABIS = {"android-arm64": "arm64-v8a", "android-x86_64": "x86_64"}


def compile_classes() -> bytes:
    """Our classes as a jar. Raises BackendUnavailableError if there is no JDK that will do."""
    home = os.environ.get("JAVA_HOME")
    javac = (home and shutil.which("javac", path=Path(home, "bin"))) or shutil.which("javac")
    if not javac:
        raise BackendUnavailableError(
            "--target android needs a JDK, and there is no javac in JAVA_HOME or on the PATH; "
            "Android Studio has one in its jbr folder"
        )
    with tempfile.TemporaryDirectory() as folder:
        # The declarations of TFLite's types are read, and get no class files.
        flags = "--release", "8", "-implicit:none", "-sourcepath", str(JAVA / "declarations")
        sources = map(str, sorted((JAVA / "delegate").rglob("*.java")))
        command = [javac, *flags, "-classpath", folder, "-d", folder, *sources]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise BackendUnavailableError(
                f"--target android needs a JDK 9 or later, and {javac} said: {done.stderr.strip()}"
            )
        files = Path(folder).rglob("*.class")
        return _zipped({x.relative_to(folder).as_posix(): x.read_bytes() for x in files})


def pack(classes: bytes, libraries: Mapping[str, bytes]) -> bytes:
    """The archive, given a library for each of the targets in ABIS."""
    files = {name: (JAVA / name).read_bytes() for name in ("AndroidManifest.xml", "proguard.txt")}
    files |= {f"jni/{ABIS[target]}/{LIBRARY}": content for target, content in libraries.items()}
    return _zipped({**files, "classes.jar": classes, "R.txt": b""})


def _zipped(files: Mapping[str, bytes]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in sorted(files):  # a bare ZipInfo has a fixed date
            archive.writestr(zipfile.ZipInfo(name), files[name], zipfile.ZIP_DEFLATED)
    return content.getvalue()
