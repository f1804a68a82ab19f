"""The adb and ssh commands, against stand-ins. test_emulator.py has the real adb."""

import json
import os
import shutil
import sys
import threading
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from android import __main__ as over_adb
from android import adb, ssh
from delegate.modelbuilder import ModelBuilder
from tests.devices.adb_server import AdbServer
from tests.export import models
from tests.support import noise, small_model

WAYS = {"natively": (), "in Python": ("--python", sys.executable)}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
NO_OPENCL = "--env", "OCL_ICD_VENDORS=/no such folder"


def run(program, *arguments, code):
    arguments = [*map(str, arguments), "--json"]
    result = CliRunner().invoke(program.main, arguments, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout)


def problems(report):
    return {each["name"]: each["rows"][0]["problem"] for each in report["devices"]}


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The devices' folder, in which nothing may be left."""
    (folder := tmp_path / "device").mkdir()
    for remote in (adb.AdbRemote, ssh.SshRemote):
        monkeypatch.setattr(remote, "scratch", str(folder))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    yield folder
    assert not list(folder.iterdir())


@pytest.fixture
def server(monkeypatch, scratch):
    with AdbServer() as made:
        threading.Thread(target=made.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("ANDROID_ADB_SERVER_HOST", "127.0.0.1")
        monkeypatch.setenv("ANDROID_ADB_SERVER_PORT", str(made.server_address[1]))
        monkeypatch.delenv("ANDROID_SERIAL", raising=False)
        yield made
        made.shutdown()


@pytest.fixture
def model(tmp_path):
    path = tmp_path / 'it\'s a "model"; $(exit) é.tflite'
    path.write_bytes(small_model().build())
    return path


@each_way
def test_one_report_from_devices_in_every_state(server, model, tmp_path, way):
    server.states |= {"locked": "unauthorized", "asleep": "offline", "usb": "no permissions (x)"}
    server.states |= dict.fromkeys(("good", "loose", "looser"), "device")
    server.unplugged_at |= {"loose": "trap", "looser": "sync:"}
    flags = "--all", "--serial", "typo", "--junit", tmp_path / "all.xml"
    report = run(over_adb, model, *way, "--backend=cpu", *flags, code=1)
    causes = {"typo": "does not list it", "locked": "Allow USB debugging", "asleep": "offline"}
    causes |= {"usb": "udev", "loose": "vanished", "looser": "vanished"}
    assert all(cause in problems(report)[name] for name, cause in causes.items()), report
    (good,) = [each for each in report["devices"] if each["passed"]]
    assert (good["name"], good["rows"][0]["model"]) == ("good", str(model))
    assert len(ElementTree.parse(tmp_path / "all.xml").findall("*/*/failure")) == len(causes)
    for interrupted in (tmp_path / "device").iterdir():
        shutil.rmtree(interrupted) if interrupted.is_dir() else interrupted.unlink()


def test_choosing_a_device(server, model):
    assert "adb lists no device" in run(over_adb, model, code=3)["error"]
    server.states |= {"a": "device", "b": "device"}
    assert "adb lists a, b; choose" in run(over_adb, model, code=2)["error"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("exit 127", "it has no Python at"),
        ("echo False", "not a 64-bit Python 3.10"),
        (f'exec "{sys.executable}" -S "$@"', "needs numpy"),
    ],
)
def test_a_python_that_will_not_do(server, tmp_path, text, cause):
    server.states["a"] = "device"
    python = script(tmp_path / "a python", text)
    assert cause in problems(run(over_adb, "--python", python, code=1))["a"]


def test_termux_is_entered_with_run_as(server, model, tmp_path):
    server.states["a"] = "device"
    script(tmp_path / "python3", "exit 127")
    script(tmp_path / "run-as", "echo 'run-as: package not debuggable: com.termux' >&2")
    assert "Termux's GitHub build" in problems(run(over_adb, "--in-python", code=1))["a"]
    script(tmp_path / "run-as", f'[ $1 = com.termux ] && shift 2 && exec "{sys.executable}" "$@"')
    assert run(over_adb, model, "--in-python", "--backend", "cpu", code=0)["passed"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.tflite"], "No such"),
        (["--env", "A"], "NAME=VALUE"),
        (["--backend", "$(exit)"], "backend"),
        (["--wheel", __file__], "wheel"),
    ],
)
def test_bad_arguments_reach_no_device(server, arguments, cause):
    assert cause in run(over_adb, *arguments, code=2)["error"]


@each_way
def test_ssh(scratch, model, tmp_path, way):
    stand_in = """while [ "$1" != -- ]; do shift; done
    [ "$2" = up ] || { echo "ssh: connect to host $2: No route to host" >&2; exit 255; }
    echo "Welcome to {the board}"; exec sh -c "$3" """
    script(tmp_path / "ssh", stand_in)
    flags = "--backend", "cpu", "--require", "opencl", *NO_OPENCL
    report = run(ssh, model, *way, *flags, "--host", "up", "--host", "down", code=1)
    assert [row["status"] for row in report["devices"][0]["rows"]] == ["ok", "missing"]
    assert "No route to host" in problems(report)["down"]


def rows_on_one_device(server, *arguments, code):
    server.states["a"] = "device"
    return run(over_adb, *arguments, code=code)["devices"][0]["rows"]


@pytest.mark.slow
def test_the_runner_checks_each_backend_of_a_model_that_is_not_whole(server, tmp_path):
    (path := tmp_path / "divided.tflite").write_bytes(models.content_of(models.steered))
    names = "opencl", "opengl", "cpu", "vulkan", "unset"
    rows = rows_on_one_device(server, path, *(f"--backend={x}" for x in names), code=3)
    assert [row["ran_on"] for row in rows] == ["OPENCL", "OPENGL", "CPU", None, "OPENCL"]
    assert (rows[3]["status"], rows.pop(3)["problem"]) == (
        "missing",
        "the library has no kernels for it",
    )
    assert all((row["status"], row["delegated"], row["nodes"]) == ("ok", 2, 3) for row in rows)
    assert all(row["milliseconds"] > 0 and row["is_software"] for row in rows)
    assert "OpenGL ES" in rows[1]["driver"] and "Portable Computing" in rows[0]["driver"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("crash", "it crashed (Aborted)"),
        ("hang", "no answer in 3 s"),
        ("wrong", "as far"),
    ],
)
def test_a_bad_driver_fails_only_its_own_row(server, model, stand_in, fault, cause):
    model.write_bytes(models.content_of(models.pointwise))
    settings = f"--env=DELEGATE_OPENCL_LIBRARY={stand_in}", f"--env=STAND_IN_OPENCL={fault}"
    flags = "--backend=opencl", "--backend=cpu", "--timeout", 3 if fault == "hang" else 600
    bad, good = rows_on_one_device(server, model, *flags, *settings, code=1)
    assert cause in bad["problem"] and good["status"] == "ok"


def test_wrong_kernels_are_caught_by_the_stock_answer(server, tmp_path, wrong_depthwise):
    model = ModelBuilder()
    model.output(
        model.op("DEPTHWISE_CONV_2D", model.input((1, 6, 6, 4)), noise(1, 3, 3, 4), noise(4))
    )
    (path := tmp_path / "model.tflite").write_bytes(model.build())
    (row,) = rows_on_one_device(server, path, "--backend=cpu", code=1)
    assert "DEPTHWISE_CONV_2D" in row["problem"] and row["difference"] > 0.1


def test_a_32_bit_device_is_refused(server, model, tmp_path):
    script(tmp_path / "uname", "echo armv7l")
    assert "uname -m says: armv7l" in rows_on_one_device(server, model, code=1)[0]["problem"]
