"""The smoke check on the device that DELEGATE_TEST_SERIAL names. See `make test-emulator`."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from android.adb import TERMUX_PYTHON
from android.emulator import confinement
from android.emulator.__main__ import CPUINFO
from delegate.graph import Quantization
from delegate.modelbuilder import ModelBuilder
from models import catalogue
from tests.ops.cases import build
from tests.ops.test_weighted import int8
from tests.support import ROOT, infer, load, mismatch, small_model

SERIAL = os.environ.get("DELEGATE_TEST_SERIAL")
EMULATED = bool(os.environ.get("DELEGATE_TEST_EMULATED"))
emulated_only = pytest.mark.skipif(not EMULATED, reason="it needs the emulated device")
pytestmark = pytest.mark.emulator

# Mesa then offers what a phone or a Raspberry Pi does.
ES_ONLY = "--env=MESA_GL_VERSION_OVERRIDE=3.1", "--env=MESA_GLES_VERSION_OVERRIDE=3.1"
NO_OPENCL = "--env=DELEGATE_OPENCL_LIBRARY=/nonexistent"
NO_OPENGL = "--env=DELEGATE_EGL_LIBRARY=/nonexistent"
BOARD_PYTHON = "/usr/bin/python3"
FETCHED = ("mediapipe_face_detection_short_range",)


def start(*arguments):
    command = [sys.executable, "-m", "android", "--json", *ES_ONLY, *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE)


def rows_of(*arguments):
    report = json.loads(start("--serial", SERIAL, *arguments).communicate()[0])
    assert report.get("passed"), report
    return report["devices"][0]["rows"]


def shell(command):
    done = subprocess.run(["adb", "-s", SERIAL, "shell", command], capture_output=True, text=True)
    return done.stdout


def bindings_of(python):
    code = "import importlib.util as u; print(*filter(u.find_spec, ['pyopencl', 'moderngl']))"
    return shell(f'{python} -c "{code}" && echo ran').split()


@pytest.fixture(scope="module")
def models():
    wanted = [entry for entry in catalogue.entries() if entry.name in FETCHED]
    return catalogue.fetch(wanted, catalogue.default_folder())


@pytest.fixture
def small(tmp_path):
    """Under qemu, a published model takes minutes to compile."""
    (path := tmp_path / "small.tflite").write_bytes(small_model().build())
    return path


@emulated_only
def test_the_device_is_arm64_and_confined():
    assert shell("uname -m").strip() == "aarch64" and not confinement.openings()


def test_the_runner_on_every_backend(models):
    """Some phones have no OpenCL to begin with."""
    opencl, opengl, cpu = rows = rows_of(models[0])
    assert all(x["delegated"] == x["nodes"] for x in rows) and "OpenGL ES" in opengl["driver"]
    assert cpu["status"] == "ok" and (not EMULATED or "Portable Computing" in opencl["driver"])


@pytest.mark.parametrize(
    ("hidden", "backends"),
    [([], ["OPENCL", "OPENGL"]), ([NO_OPENCL], ["OPENGL"]), ([NO_OPENCL, NO_OPENGL], ["CPU"])],
    ids=["with every driver", "without OpenCL", "without either"],
)
def test_unset_falls_back_as_the_drivers_are_taken_away(small, hidden, backends):
    (row,) = rows_of(small, "--backend=unset", *hidden)
    assert row["ran_on"] in (backends[:1] if EMULATED else backends)
    assert row["delegated"] == row["nodes"]
    assert sum("/nonexistent" in reason for reason in row["tried_first"]) == len(hidden)


@emulated_only
@pytest.mark.parametrize(
    ("python", "bindings"), [(BOARD_PYTHON, ["pyopencl", "moderngl"]), (TERMUX_PYTHON, [])]
)
def test_every_backend_in_the_devices_python(small, python, bindings):
    assert bindings_of(python) == [*bindings, "ran"]
    backends = "--backend=opencl", "--backend=opengl", "--backend=cpu"
    opencl, opengl, cpu = rows = rows_of(small, "--python", python, *backends)
    assert all(row["delegated"] == row["nodes"] for row in rows)
    assert "Portable Computing" in opencl["driver"] and "OpenGL ES" in opengl["driver"]
    assert "LLVM" in cpu["driver"]


def test_8_bit_kernels_on_the_processor(tmp_path):
    model, random = ModelBuilder(), np.random.default_rng(0)

    def weights(*shape):
        values = random.integers(-127, 128, shape, np.int8)
        return model.constant(values, Quantization((0.002,), (0,)))

    bias = model.constant(np.arange(24, dtype=np.int32), Quantization((0.0001,), (0,)))
    x = model.input((1, 9, 9, 20), "int8", quantization=Quantization((0.05,), (-3,)))
    x = model.op("CONV_2D", x, weights(24, 3, 3, 20), bias)
    model.output(model.op("DEPTHWISE_CONV_2D", x, weights(1, 3, 3, 24), bias))
    model.output(model.op("FULLY_CONNECTED", model.input((3, 64)), weights(40, 64), None))
    (path := tmp_path / 'it\'s "8 bit".tflite').write_bytes(model.build())
    (row,) = rows_of(path, "--backend=cpu")
    assert (row["model"], row["delegated"]) == (str(path), 3)
    assert "delegate-" not in shell("ls /data/local/tmp")


CONVOLUTION = "CONV_2D", (1, 5, 5, 16), (8, 1, 1, 16)
DETECT = f"""
import json
import llvmlite.binding as llvm
from delegate.backends.cpu.host import host_processor
from delegate.codegen.native.toolchain import machine_for
from delegate.compiler import object_files
from tests.ops.cases import build, run_delegated
from tests.ops.test_weighted import int8

sources, compile_ = [], object_files.compile_module
object_files.compile_module = lambda cpu, source: sources.append(source) or compile_(cpu, source)
(answer,) = run_delegated(*build([int8{CONVOLUTION}])[:2], "cpu")
# Our kernels need no SVE, but LLVM takes it for this division wherever it may.
sources.append("define <4 x i32> @f(<4 x i32> %a, <4 x i32> %b) {{"
    "%c = sdiv <4 x i32> %a, %b  ret <4 x i32> %c }}")
host = host_processor()
code = "".join(machine_for(host).emit_assembly(llvm.parse_assembly(each)) for each in sources)
products = [each for each in ("sdot", "smmla") if each in code]
print(json.dumps([host.name, products, "ptrue" in code, answer.tolist()]))
"""


@emulated_only
@pytest.mark.parametrize(
    ("processor", "part", "name", "products", "sve"),
    [
        ("cortex-a76", "0xd0b", "cortex-a76", ["sdot"], False),
        ("cortex-a53", "0xd0b", "cortex-a76", [], False),
        ("max,sve=off", "0xd48", "cortex-x2", ["smmla"], False),
        ("max,sve128=on", "0xd48", "cortex-x2", ["smmla"], True),
    ],
    ids=["Cortex-A76", "less than its name implies", "SVE turned off", "SVE"],
)
def test_the_processors_features_are_detected(tmp_path, processor, part, name, products, sve):
    """qemu reports the features as the kernel would, and faults on any other instruction."""
    root, folder = Path(os.environ["DELEGATE_TEST_EMULATED"]), tmp_path / "proc"
    folder.mkdir()
    (folder / "cpuinfo").write_text(CPUINFO.format(0).replace("0xd0b", part))
    for each in ("lib", "usr", "etc"):
        (tmp_path / each).symlink_to(root / each)
    paths = ROOT, root / "usr/lib/python3/dist-packages", Path(pytest.__file__).parents[1]
    command = [root / "qemu", "-L", tmp_path, "-cpu", processor, root / BOARD_PYTHON[1:]]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "DELEGATE_NO_CACHE": "1"}
    output = subprocess.check_output([*command, "-B", "-c", DETECT], env=environment)
    *detected, answer = json.loads(output)
    assert detected == [name, products, sve]
    # The stock kernels run here, as they crash on these made-up processors.
    model, inputs, _ = build([int8(*CONVOLUTION)])
    assert not mismatch(np.array(answer, np.int8), infer(load(model), inputs)[0], quantized=True)


@emulated_only
def test_one_of_two_devices_vanishes(small):
    second = SERIAL.replace("127.0.0.1", "127.0.0.2")  # the same adbd
    subprocess.run(["adb", "connect", second], check=True)
    subprocess.run(["adb", "-s", second, "wait-for-device"], check=True, timeout=60)
    running = start(small, "--all", "--backend=opencl")
    while running.poll() is None and shell("ls /data/local/tmp/*/rows.sh").count("\n") < 2:
        time.sleep(0.5)
    subprocess.run(["adb", "disconnect", second], check=True)
    devices = {each["name"]: each for each in json.loads(running.communicate()[0])["devices"]}
    assert devices[SERIAL]["passed"] and "vanished" in devices[second]["rows"][0]["problem"]
